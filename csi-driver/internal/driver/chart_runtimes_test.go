// Tests of the chart's value csi.runtimes.

package driver

import (
	"os/exec"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	mountwarden "mountwarden.invalid/api"
)

type runtimePod struct {
	NodeSelector   stringMap   `yaml:"nodeSelector"`
	InitContainers []container `yaml:"initContainers"`
	Containers     []container
}

type container struct {
	Image   string
	Command []string
	Mounts  []struct{ Name string } `yaml:"volumeMounts"`
}

func TestAVendorsImageRunsOnlyOurProgramAndNeverHasTheAgentsSocket(t *testing.T) {
	r := &rig{T: t}
	value := `{"geesefs": {"image": " example.com/geesefs:1\n", "program": "/opt/my $(app)/geesefs", "extraPrograms": ["ssh"],
		"extraFiles": ["/etc/a: b"], "nodeSelector": {"kubernetes.io/arch": "amd64"}}, "removed": null}`
	text := render(t, "--set-json", "csi.runtimes="+value, "--show-only", "templates/csi-runtimes.yaml")
	r.equal(len(manifests([]byte(text))), 1)
	var daemonSet struct {
		Spec struct{ Template struct{ Spec runtimePod } }
	}
	r.equal(yaml.Unmarshal([]byte(text), &daemonSet), nil)
	pod := daemonSet.Spec.Template.Spec
	vendors := pod.InitContainers[1]
	r.equal(vendors.Image, "example.com/geesefs:1")
	r.equal(strings.Join(vendors.Command, "|"),
		"/.mountwarden/mountwarden-runtime|pack|--file=/etc/a: b|/.mountwarden/runtime.tar|/opt/my $$(app)/geesefs|ssh")
	r.equal(len(vendors.Mounts), 1)
	r.equal(vendors.Mounts[0].Name, "work")
	r.has(pod.Containers[0].Command, "provide --probe-address=:9808 geesefs /.mountwarden/runtime.tar")
	r.equal(pod.NodeSelector["kubernetes.io/os"]+" "+pod.NodeSelector["kubernetes.io/arch"], "linux amd64")
	r.equal(strings.Contains(render(t, "--set-json", "csi.runtimes="+value, "--set", "uninstall.enabled=true"), "geesefs"), false)
}

func TestTheChartRefusesARuntimeThatCannotWork(t *testing.T) {
	r := &rig{T: t}
	for value, words := range map[string]string{
		`{"rclone": {"image": "a", "program": "b"}}`:   "choose another name",
		`{"Gee_seFS": {"image": "a", "program": "b"}}`: "lower-case letters",
		`{"a": {"image": "a"}}`:                        "program",
		`{"a": {"image": " ", "program": "b"}}`:        "image",
	} {
		script := `. scripts/lib.sh && need_tool helm && ! helm template images/chart --set-json "csi.runtimes=$1"`
		helm := exec.Command("bash", "-c", script, "helm", value)
		helm.Dir = repo
		r.has([]string{string(must(helm.CombinedOutput()))}, words)
	}
}

func TestTheExampleProfilesNameTheirOwnRuntimes(t *testing.T) {
	r := newRig(t, "")
	for name, argv := range map[string]string{"geesefs": "photos:a b $(MOUNTWARDEN_TARGET)", "mount-s3": "--force-path-style --prefix=a b/"} {
		values := []string{"-f", "examples/values/" + name + ".yaml"}
		r.has([]string{render(t, values...)}, `"provide","--probe-address=:9808","`+name+`"`)
		must(r.agent.Client.ImportProgram(t.Context(), name, mountwarden.Contents{Programs: []string{"true"}}))
		r.rerunWith(renderedConfig(t, values...))
		attributes := stringMap{"profile": name, "endpoint": "http://127.0.0.1", "region": "eu-west-1", "bucket": "photos", "prefix": "/a b/"}
		program := r.published(persistent(name, attributes)).Spec.GetProgram()
		r.has(program.Argv, "=http://127.0.0.1", argv)
		r.equal(program.Runtime, name)
	}
}
