// Tests that the driver accepts the chart's output and the examples. They install Helm if it is missing.

package driver

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/claim"
	"mountwarden.invalid/csi-driver/internal/config"
)

const repo = "../../.."

type csiSource struct {
	Driver     string
	Attributes stringMap `yaml:"volumeAttributes"`
}

type manifest struct {
	Kind       string
	Data       stringMap
	StringData stringMap `yaml:"stringData"`
	// These two are a StorageClass's.
	Parameters   stringMap
	MountOptions []string `yaml:"mountOptions"`
	Spec         struct {
		CSI          *csiSource
		MountOptions []string `yaml:"mountOptions"`
		Volumes      []struct{ CSI *csiSource }
		// This is a CSIDriver's.
		TokenRequests []struct {
			Audience string
			Seconds  int `yaml:"expirationSeconds"`
		} `yaml:"tokenRequests"`
	}
}

func manifests(text []byte) (all []manifest) {
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var next manifest
		err := decoder.Decode(&next)
		if err == io.EOF {
			return all
		}
		all = append(all, must(next, err))
	}
}

func render(t *testing.T, flags ...string) string {
	script := `. scripts/lib.sh && need_tool helm && helm template mountwarden images/chart --set agent.enabled=false "$@"`
	helm := exec.Command("bash", append([]string{"-c", script, "helm"}, flags...)...)
	helm.Dir, helm.Stderr = repo, t.Output()
	text, err := helm.Output()
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func renderedConfig(t *testing.T, flags ...string) *config.Config {
	for _, object := range manifests([]byte(render(t, flags...))) {
		if object.Kind == "ConfigMap" {
			return must(config.Parse([]byte(object.Data["config.yaml"])))
		}
	}
	t.Fatal("the chart has no ConfigMap")
	return nil
}

func tokenRequests(t *testing.T, flags ...string) string {
	all := manifests([]byte(render(t, flags...)))
	return fmt.Sprint(all[slices.IndexFunc(all, func(object manifest) bool { return object.Kind == "CSIDriver" })].Spec.TokenRequests)
}

func TestKubeletIsAskedOnceForEachAudienceThatAProfileNeeds(t *testing.T) {
	r := &rig{T: t}
	r.equal(tokenRequests(t), "[{sts.amazonaws.com 0}]")
	for values, want := range (stringMap{
		"csi.shippedProfiles={rclone-s3}":                  "[]",
		"csi.profiles.s3.tokenAudience=":                   "[]",
		"csi.profiles.s3.tokenAudience=a":                  "[{a 0}]",
		"csi.tokenRequests[0].audience=a":                  "[{a 0} {sts.amazonaws.com 0}]",
		"csi.profiles.gcs.tokenAudience=sts.amazonaws.com": "[{sts.amazonaws.com 0}]",
	}) {
		r.equal(values+tokenRequests(t, "--set", values), values+want)
	}
}

func TestEachExampleIsPublished(t *testing.T) {
	// The StatefulSet only claims from the class of bucket.yaml.
	files := slices.DeleteFunc(must(filepath.Glob(repo+"/examples/*.yaml")), func(file string) bool { return filepath.Base(file) == "stateful-set.yaml" })
	r := newRig(t, "")
	r.rerunWith(renderedConfig(t, "-f", "examples/values/private-store.yaml", "--set", "csi.sidecars=true"))
	for _, file := range files {
		var secrets stringMap
		publish := func(source *csiSource, as func(request) request) {
			if source != nil {
				r.equal(source.Driver, "csi.mountwarden")
				q := as(persistent(strings.TrimSuffix(filepath.Base(file), ".yaml"), source.Attributes))
				q.Secrets = secrets
				r.published(q)
			}
		}
		for _, object := range manifests(must(os.ReadFile(file))) {
			if object.Kind == "Secret" {
				secrets = object.StringData
			}
			if object.Kind == "StorageClass" {
				own := claim.Claim{Namespace: "blue", Name: "data", VolumeName: "pvc-1", Node: r.options.Node}
				planned := must(claim.Plan(r.options.Config, object.Parameters, object.MountOptions, own))
				object.Spec.CSI, object.Spec.MountOptions = &csiSource{"csi.mountwarden", planned.Attributes}, planned.MountOptions
			}
			publish(object.Spec.CSI, func(q request) request { return withOptions(q, object.Spec.MountOptions...) })
			for _, volume := range object.Spec.Volumes {
				publish(volume.CSI, inline)
			}
		}
	}
	r.equal(len(r.agent.Units()), max(1, len(files)))
}

func TestTheExampleProfilesAreAddedToTheShippedOnes(t *testing.T) {
	r := newRig(t, "")
	flags := []string{"-f", "examples/values/mount-s3.yaml", "-f", "examples/values/web-identity.yaml", "--set", "csi.shippedProfiles={s3fs,s3}"}
	r.equal(tokenRequests(t, flags...), "[{sts.amazonaws.com 3600}]")
	r.rerunWith(renderedConfig(t, flags...))
	r.equal(len(r.options.Config.Profiles), 3)
	unit := r.published(persistent("a", stringMap{"profile": "mount-s3", "bucket": "photos", "region": "eu-west-1"}))
	r.has(unit.Spec.GetProgram().Argv, "mount-s3 photos $(MOUNTWARDEN_TARGET) --foreground --region=eu-west-1")
	q := persistent("b", stringMap{"profile": "s3", "bucket": "photos", "role": "arn:aws:iam::1:role/photos"})
	unit = r.published(with(q, "@serviceAccount.tokens", `{"sts.amazonaws.com":{"token":"made-up"}}`))
	r.equal(r.agent.Secrets(unit.Name)["token"], "made-up")
}

func TestShippedDaemonsAreNotRootUnlessTheOperatorChangesTheirCommand(t *testing.T) {
	r := newRig(t, "")
	bucket := func(profile string) *pb.Program {
		q := persistent(profile, stringMap{"profile": profile, "endpoint": "http://127.0.0.1", "bucket": "photos"})
		q.Secrets = stringMap{"accessKeyID": "made-up", "secretAccessKey": "made-up"}
		return r.published(q).Spec.GetProgram()
	}
	for _, profile := range renderedConfig(t).Profiles {
		r.equal(profile.User.UID, uint32(60917))
	}
	r.rerunWith(renderedConfig(t, "--set", "csi.profiles.rclone-s3.grace=1m,csi.profiles.s3fs.capabilities={sys_admin,CAP_CHOWN}"))
	r.equal(bucket("rclone-s3").User.GetGid(), uint32(60917))
	asRoot := bucket("s3fs")
	r.equal(asRoot.User.GetUid(), uint32(0))
	r.equal(strings.Join(asRoot.Capabilities.GetKeep(), " "), "CAP_CHOWN CAP_SYS_ADMIN")
	changed := renderedConfig(t, "--set", "csi.profiles.s3fs.args={-f},csi.profiles.sshfs.user.uid=0,csi.profiles.rclone-s3.user.uid=7")
	r.equal([3]uint32{changed.Profiles["s3fs"].User.UID, changed.Profiles["sshfs"].User.UID, changed.Profiles["rclone-s3"].User.UID}, [3]uint32{0, 0, 7})
}

func TestAnOperatorCanChangeTheDefaultOfAShippedAttribute(t *testing.T) {
	changed := renderedConfig(t, "--set-string", "csi.profiles.sshfs.attributes.asyncWrites.default=true")
	attribute := changed.Profiles["sshfs"].Attributes["asyncWrites"]
	(&rig{T: t}).equal(fmt.Sprintf("%s %s", attribute.Kind, attribute.Default), "switch true")
}

func TestTheDriversPodIsUnprivilegedAndHasOnlyTheAPIAccessThatItsValuesNeed(t *testing.T) {
	r := &rig{T: t}
	// The provisioner has pods and rights of its own.
	render := func(t *testing.T, flags ...string) string {
		return render(t, append(flags, "--set", "csi.provisioner.enabled=false")...)
	}
	plain := render(t, "--set", "csi.events=false")
	r.has([]string{plain}, "app.kubernetes.io/name: mountwarden-csi", "drop: [ALL]", "readOnlyRootFilesystem: true", "automountServiceAccountToken: false")
	for _, word := range []string{"privileged", "mountPropagation", "hostPID", "hostNetwork", "kubelet/pods", "ClusterRole"} {
		r.equal(word+strings.Repeat("!", strings.Count(plain, word)), word)
	}
	r.equal(strings.Count(plain, " image: "), 1)

	byDefault := render(t)
	r.has([]string{byDefault}, "- --events", "- --claim-annotations", "serviceAccountName: mountwarden-csi",
		"resources: [events], verbs: [create]", "resources: [persistentvolumes, persistentvolumeclaims], verbs: [get]")
	r.equal(strings.Count(byDefault, "verbs:"), 2)
	for _, off := range []string{"csi.claimAnnotations=false", "csi.claimAnnotations=true,csi.events=false"} {
		r.equal(strings.Count(render(t, "--set", off), "verbs:"), 1)
	}
	r.has([]string{render(t, "--set", "csi.startupTaint=a/b,kubeletDir=/k")},
		"--startup-taint=a/b", "resources: [nodes]", "--kubelet-dir=/k", `"/k/plugins/csi.mountwarden"`, `"/k/plugins_registry"`)
}

func TestTheProvisionerGivesNodesNoAccessAndMakesPodsOnlyForSourceRoots(t *testing.T) {
	r := &rig{T: t}
	r.has([]string{render(t, "--show-only", "templates/csi-driver.yaml", "--set", "csi.events=false")}, "automountServiceAccountToken: false")
	plain := render(t, "--show-only", "templates/csi-provisioner.yaml", "--set", "agent.enabled=true")
	r.has([]string{plain}, "kind: Deployment", "drop: [ALL]", `mountPath: "/scratch/rclone/run"`)
	for _, word := range []string{"privileged", "hostPath", "[pods]"} {
		r.equal(word+strings.Repeat("!", strings.Count(plain, word)), word)
	}
	r.has([]string{render(t, "--set", "agent.enabled=true,agent.sourceRoots={/data}")}, "kind: PodTemplate", "[pods]")
	r.equal(len(manifests([]byte(strings.TrimSpace(render(t, "--set", "uninstall.enabled=true"))))), 0)
}
