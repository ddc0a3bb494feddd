// Tests of validation as a controller uses it: with no pod, no target path and no node.

package source

import (
	"strings"
	"testing"

	"mountwarden.invalid/csi-driver/internal/config"
)

func testConfig(t *testing.T) *config.Config {
	settings, err := config.Parse([]byte(`{sidecars: true, profiles: {store: {program: daemon,
		memory: {default: 8Mi, max: 16Mi}, secrets: {key: {}}, attributes: {bucket: {kind: bucket}}}}}`))
	if err != nil {
		t.Fatal(err)
	}
	return settings
}

// parameters parses "KEY=VALUE KEY=VALUE".
func parameters(text string) Parameters {
	attributes := map[string]string{}
	for pair := range strings.FieldsSeq(text) {
		key, value, _ := strings.Cut(pair, "=")
		attributes[key] = value
	}
	return Parameters{Attributes: attributes}
}

func TestValidParametersNeedNoPodOrSecret(t *testing.T) {
	for _, text := range []string{
		"profile=store bucket=photos memory=16Mi chargeToPod=true",
		"profile=store bucket=photos csi.storage.k8s.io/node-publish-secret-name=keys",
		"profile=store bucket=photos localPath=/data storageNode=a",
		"localPath=/data",
		"localDevice=/dev/disk storageNode=a",
		"nfs=nfs://files.test/export",
		"nodeDirectory=scratch size=8Mi",
		"sidecar=fuse options=noexec",
	} {
		if err := Validate(testConfig(t), parameters(text)); err != nil {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestInvalidParametersNameTheirCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                                       "has no source",
		"profile=other":                          `unknown profile "other"`,
		"profile=store":                          "attribute bucket is missing",
		"profile=store bucket=a memory=1Gi":      "attribute memory: 1Gi is out of bounds",
		"profile=store bucket=a colour=red":      `attribute "colour" is not allowed`,
		"localPath=/data storageNode=a size=8Mi": `attribute "size" is not allowed`,
	} {
		if err := Validate(testConfig(t), parameters(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestValidateChecksBothSidesAndANodeOnlyItsOwn(t *testing.T) {
	badDisk := parameters("storageNode=a localDevice=/dev/disk nfs=files.test:/export")
	badDisk.FSType = "tmpfs"
	for _, test := range []struct {
		volume         Parameters
		unaffectedNode string
		want           string
	}{
		{parameters("storageNode=a localPath=/data profile=store"), "a", "attribute bucket is missing"},
		{parameters("storageNode=a localPath=/data nfs=files.test"), "a", "write it as HOST:/PATH"},
		{badDisk, "b", "is not for a disk"},
	} {
		if err := Validate(testConfig(t), test.volume); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%v: got %v, want %q", test.volume, err, test.want)
		}
		if _, err := ForNode(testConfig(t), test.volume, test.unaffectedNode); err != nil {
			t.Errorf("%v on node %s: %v", test.volume, test.unaffectedNode, err)
		}
	}
}
