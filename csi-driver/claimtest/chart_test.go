//go:build guest

// The chart against a real API server: what it looks up, and the driver's rights. No pod runs here.

package claimtest

import (
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"mountwarden.invalid/csi-driver/internal/kube"
)

func TestTheChartKeepsOffControlPlanesUnlessTheyMayHaveMounts(t *testing.T) {
	const key = "node-role.kubernetes.io/control-plane"
	nodes := api.CoreV1().Nodes()
	must(nodes.Create(t.Context(), &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "control", Labels: stringMap{key: ""}},
		Spec:       v1.NodeSpec{Taints: []v1.Taint{{Key: key, Effect: v1.TaintEffectNoSchedule}}},
	}, metav1.CreateOptions{}))
	helm := func(words string) string { return shell("helm --kubeconfig admin.conf " + words) }
	expect := func(words, note string) {
		t.Helper()
		notes := helm(words)
		affinity := must(api.AppsV1().DaemonSets("default").Get(t.Context(), "other", metav1.GetOptions{})).Spec.Template.Spec.Affinity
		if !strings.Contains(notes, note) || strings.Contains(affinity.String(), key) != (note == "keep off") {
			t.Errorf("helm %s: want %q, got the affinity %v and:\n%s", words, note, affinity, notes)
		}
	}
	// Helm refuses to take it over, and the other tests do not need it.
	shell("kubectl --kubeconfig admin.conf delete csidriver csi.mountwarden")

	expect("install other ./chart", "keep off")
	expect("upgrade other ./chart", "keep off")
	helm("uninstall other")

	helm("install other ./released")
	expect("upgrade other ./chart --reuse-values", "they did before this upgrade")
	expect("upgrade other ./chart --reset-values", "they did before this upgrade")
	expect("upgrade other ./chart --set controlPlanes=never", "keep off")

	shell("kubectl --kubeconfig admin.conf taint node control " + key + "-")
	expect("upgrade other ./chart --reset-values", "control takes workloads")
}

func TestTheDriversRightsLetItReadAClaimsAnnotationAndRaiseAnEvent(t *testing.T) {
	t.Parallel()
	team := newTeam(t, "annotated", inBucket(), keys, "")
	team.request("data", func(claim *v1.PersistentVolumeClaim) { claim.Annotations = stringMap{"key": "value"} })
	volume := team.awaitBound("data")
	shell(`mkdir driver; cp tls.crt driver/ca.crt
		kubectl --kubeconfig admin.conf -n kube-system create token mountwarden-csi >driver/token`)
	driver := must(kube.New("127.0.0.1", "6443", "driver"))

	claim := must(driver.ClaimOf(t.Context(), volume.Name, team.name))
	if annotations := must(driver.ClaimAnnotations(t.Context(), team.name, claim)); annotations["key"] != "value" {
		t.Errorf("the claim %s has %v", claim, annotations)
	}
	check(driver.Warn(t.Context(), kube.Warning{
		Namespace: team.name, Pod: "pod", Volume: "photos", Component: "driver", Reason: "Test", Message: "hello", Time: time.Now(),
	}))
	team.awaitWarning("pod", "Volume photos: hello")
}
