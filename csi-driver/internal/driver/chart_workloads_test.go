// Tests of what all of the chart's workloads have: labels, images, scheduling and a way to be upgraded.

package driver

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// object is a rendered manifest.
type object map[string]any

// at returns the value at a dotted path, as JSON.
func (o object) at(path string) string {
	var value any = o
	for key := range strings.SplitSeq(path, ".") {
		if list, isList := value.([]any); isList {
			value = list[0]
		}
		parent, _ := value.(object)
		value = parent[key]
	}
	return string(must(json.Marshal(value)))
}

// renderAll renders every workload, and returns the objects by KIND/NAME.
func renderAll(t *testing.T, flags ...string) map[string]object {
	all := map[string]object{}
	text := render(t, append([]string{"--set", "agent.enabled=true,csi.runtimes.own.image=own:1,csi.runtimes.own.program=own"}, flags...)...)
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var next object
		err := decoder.Decode(&next)
		if err == io.EOF {
			return all
		}
		all[strings.ReplaceAll(must(next, err).at("kind")+"/"+next.at("metadata.name"), `"`, "")] = next
	}
}

const (
	agentSet    = "DaemonSet/mountwarden"
	driverSet   = "DaemonSet/mountwarden-csi"
	runtimeSet  = "DaemonSet/mountwarden-runtime-own"
	provisioner = "Deployment/mountwarden-provisioner"
	podSpec     = "spec.template.spec."
)

func TestEveryObjectHasTheStandardLabelsAndSelectorsStayAsReleased(t *testing.T) {
	r := &rig{T: t}
	all := renderAll(t, "--set", "metrics.enabled=true,metrics.podMonitor.enabled=true,metrics.alerts.enabled=true,metrics.dashboard.enabled=true")
	for _, each := range all {
		r.has([]string{each.at("metadata.labels")}, "/name", "/instance", "/component", "/part-of", "/version", "/managed-by", "helm.sh/chart")
	}
	selector := `{"app.kubernetes.io/instance":"mountwarden","app.kubernetes.io/name":"mountwarden%s}`
	for name, rest := range map[string]string{
		agentSet: `","mountwarden/pool":"default"`, driverSet: `-csi"`, provisioner: `-provisioner"`,
		"PodMonitor/mountwarden": `"`, "PodMonitor/mountwarden-csi": `-csi"`,
	} {
		r.equal(all[name].at("spec.selector.matchLabels"), fmt.Sprintf(selector, rest))
	}
	r.has([]string{all[driverSet].at(podSpec + "containers")}, "--metrics-address=:9809", `{"containerPort":9809,"name":"metrics"}`)
}

func TestEachWorkloadTakesADigestAndItsOwnScheduling(t *testing.T) {
	r := &rig{T: t}
	digest := "sha256:" + strings.Repeat("a", 64)
	flags := []string{"--set", "agent.image.digest=" + digest + ",csi.image.digest=" + digest}
	workloads := map[string]string{agentSet: "agent", driverSet: "csi", runtimeSet: "csi.runtimes.own", provisioner: "csi.provisioner"}
	for _, key := range workloads {
		flags = append(flags, "--set", strings.ReplaceAll("@.priorityClassName=@,@.tolerations[0].key=@,"+
			"@.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms[0].matchExpressions[0].key=@", "@", key))
	}
	all := renderAll(t, append(flags, "--set", "csi.runtimes.own.resources.limits.memory=1Gi")...)
	for name, key := range workloads {
		r.has([]string{all[name].at(podSpec + "containers.image")}, "@"+digest)
		r.equal(all[name].at(podSpec+"priorityClassName")+all[name].at(podSpec+"tolerations"), fmt.Sprintf(`%q[{"key":%[1]q}]`, key))
		r.has([]string{all[name].at(podSpec + "affinity")}, fmt.Sprintf(`[{"key":%q}`, key))
		r.equal(strings.Contains(all[name].at(podSpec+"affinity"), "control-plane"), name != provisioner)
	}
	r.equal(all[runtimeSet].at(podSpec+"initContainers.resources"), `{"limits":{"memory":"1Gi"}}`)
	r.equal(renderAll(t, "--set", "controlPlanes=always")[agentSet].at(podSpec+"affinity"), "null")
}

// `helm upgrade --reuse-values` brings no defaults for keys that the release lacked.
func TestWithoutTheNewValuesTheDaemonSetsStillTolerateAllAndAreCritical(t *testing.T) {
	r := &rig{T: t}
	all := renderAll(t, "--set", "controlPlanes=null,csi.maxSurge=null,agent.tolerations=null,agent.priorityClassName=null,csi.tolerations=null,csi.priorityClassName=null")
	for _, name := range []string{agentSet, driverSet, runtimeSet} {
		r.equal(all[name].at(podSpec+"priorityClassName")+all[name].at(podSpec+"tolerations"), `"system-node-critical"[{"operator":"Exists"}]`)
	}
}

func TestTheDriverSurgesUnlessItsRequestCouldEvictAPod(t *testing.T) {
	r := &rig{T: t}
	for values, want := range map[string]string{
		"csi.enabled=true":                             `{"maxSurge":"10%","maxUnavailable":0}`,
		"csi.maxSurge=0":                               `{"maxSurge":0,"maxUnavailable":"10%"}`,
		"csi.maxUnavailable=3":                         `{"maxSurge":0,"maxUnavailable":3}`,
		"csi.resources.requests.cpu=1m":                `{"maxSurge":0,"maxUnavailable":"10%"}`,
		"csi.resources.requests.cpu=1m,csi.maxSurge=2": `{"maxSurge":2,"maxUnavailable":0}`,
	} {
		r.equal(renderAll(t, "--set", values)[driverSet].at("spec.updateStrategy.rollingUpdate"), want)
	}
}
