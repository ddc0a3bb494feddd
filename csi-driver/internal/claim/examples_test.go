package claim

import (
	"os"
	"testing"

	"go.yaml.in/yaml/v3"

	"mountwarden.invalid/csi-driver/internal/config"
)

func TestTheExampleProfilesOfOtherDaemonsServeClaims(t *testing.T) {
	for _, name := range []string{"geesefs", "mount-s3"} {
		var values struct {
			CSI struct{ Profiles map[string]any }
		}
		if err := yaml.Unmarshal(must(os.ReadFile("../../../examples/values/"+name+".yaml")), &values); err != nil {
			t.Fatal(err)
		}
		settings := must(config.Parse(must(yaml.Marshal(values.CSI))))
		class := pairs("profile=" + name + ",endpoint=http://127.0.0.1,region=local,bucket=b," +
			"@node-publish-secret-name=keys,@node-publish-secret-namespace=blue")
		volume, err := Plan(settings, class, nil, data)
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		daemon := must(volume.OwnPlace(settings)).Daemon
		if argv := must(daemon.Profile.Render(daemon.Values, daemon.Limits, "")).Delete; argv[len(argv)-1] != "store:b/blue/data-pvc-1" {
			t.Errorf("%s deletes with %q", name, argv)
		}
	}
}
