package source

import (
	"fmt"
	"strings"
	"testing"

	"mountwarden.invalid/csi-driver/internal/config"
)

// valueAfter returns the value that an option gives to an attribute, or else the error.
func valueAfter(t *testing.T, option, attribute string) (string, error) {
	settings, err := config.Parse([]byte(`profiles: {store: {extends: rclone, mountOptions: {prefix: prefix, region: region},
		attributes: {prefix: {kind: prefix, optional: true}, region: {pattern: "[a-z0-9-]+", optional: true}}}}`))
	if err != nil {
		t.Fatal(err)
	}
	from, err := ForNode(settings, Parameters{Attributes: map[string]string{"profile": "store"}, MountOptions: []string{option}}, "")
	if err != nil {
		return "", err
	}
	return fmt.Sprint(from.(Daemon).Values[attribute]), nil
}

func TestAnOptionIsNeverDroppedOrMisread(t *testing.T) {
	for option, want := range map[string]string{
		"allow_other ro":       "takes no value",
		"allow-delete=false":   "takes no value",
		"prefix=":              "has no value",
		`--prefix ""`:          "has no value",
		"prefix":               "has no value",
		"--region --uid 1":     "has no value",
		"prefix=data uid=1000": "put a comma between them",
		"uid=1000 gid=1000":    "put a comma between them",
	} {
		if _, err := valueAfter(t, option, "prefix"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", option, err, want)
		}
	}
}

func TestAnOptionSetsItsAttribute(t *testing.T) {
	for _, test := range []struct{ option, attribute, want string }{
		{"implicit-dirs=true,keep-open-files,ro", "readOnly", "true"},
		{"metadata-ttl minimal", "dirCacheTime", "0s"},
		{"metadata-ttl indefinite", "dirCacheTime", "8760h0m0s"},
		{"prefix links", "prefix", "links"},
		{`--prefix "mes données/"`, "prefix", "mes données"},
	} {
		if got, err := valueAfter(t, test.option, test.attribute); got != test.want {
			t.Errorf("%q: got %q and %v, want %q", test.option, got, err, test.want)
		}
	}
}
