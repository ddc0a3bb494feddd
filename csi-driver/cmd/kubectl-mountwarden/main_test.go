package main

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// mount is a unit of the namespace blue that serves a volume to a pod, whose UID is its name.
func mount(name, volume, pod, more string) string {
	return fmt.Sprintf(`{"owner": "root", "name": %q, "namespace": "blue", "volumes": [%q], "pods": [%q], "state": "ready",
		"health": "ok", "run": 1, "created": %q, "uploads_later": false, "uploads": null,
		"binds": [{"target": "/k/pods/%[3]s/volumes/kubernetes.io~csi/%[2]s/mount", "volume": %[2]q}] %[5]s}`,
		name, volume, pod, time.Now().Add(-3*time.Hour).Format(time.RFC3339), more)
}

func array(objects ...string) string {
	return "[" + strings.Join(objects, ",") + "]"
}

func TestANodeThatHangsOrFailsIsReportedAndHidesNoOther(t *testing.T) {
	c := newCluster(t, "a", "b", "c", "d")
	c.script("agent-a*list", "exec sleep 1000")
	c.answer("agent-b*list", array(mount("s3-1", "photos", "web", `, "usage": {"memory_bytes": 1572864}, "resources": {"memory_limit_bytes": 67108864}`)))
	c.script("agent-c*list", "echo 'mountwarden: UNAVAILABLE: down' >&2; echo command terminated with exit code 14 >&2; exit 14")
	c.answer("agent-d*list", "garbage")
	c.has(c.run(1, "list --timeout 2s"), "\nblue photos web b ready 1 1.5Mi/64Mi - 3h s3-1\n", "error: node a: no answer within 2s\n",
		"error: node c: mountwarden: UNAVAILABLE: down\n", `error: node d: cannot read the answer "garbage`)
	c.has(c.run(0, "list --node b -n blue -o json"), `"name":"s3-1"`, `"node":"b"`, `"uploads":null`)
	c.equal(c.run(0, "list --node b -n red -o json"), "[]\n")
}

func TestACallersTextStaysInItsCell(t *testing.T) {
	c := newCluster(t, "a")
	c.answer("mountwarden list", array(mount("u", "v", "p", `, "namespace": "x\n\ty\u001b", "pods": ["1", "2", "3", "4"], "health": "degraded"`)))
	c.has(c.run(0, "list"), `x\n\ty\x1b v 1,2,3,+1 a degraded`)
}

func TestEachNodeIsAskedThroughItsBestPod(t *testing.T) {
	c := newCluster(t)
	waiting := `{"metadata": {"namespace": "storage", "name": "waiting"}, "spec": {"containers": [{"name": "agent"}], "affinity": {"nodeAffinity":
		{"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchFields": [{"values": ["full"]}]}]}}}}}`
	pods := []string{
		ourPod("storage", "driver", "both", "True"), ourPod("storage", "agent", "both", "True"), ourPod("storage", "driver", "host", "True"),
		ourPod("storage", "agent", "spare", "False"), ourPod("storage", "driver", "spare", "True"), waiting,
	}
	c.answer("--all-namespaces", items(pods...))
	c.script("waiting", "echo 'error: no host assigned' >&2; exit 1")
	c.has(c.run(1, "--context=x list --kubeconfig y"), "error: node full: no host assigned")
	c.has(c.calls(), "--context=x --kubeconfig=y exec --namespace=storage agent-both --container=agent -- mountwarden list",
		"driver-host --container=driver", "driver-spare")
	c.equal(fmt.Sprint(strings.Count(c.calls(), " exec ")), "4")

	c.answer("--all-namespaces", items(pods[0], ourPod("tenant", "agent", "both", "True")))
	c.has(c.run(1, "list"), "both storage and tenant", "--agent-namespace")
	c.has(c.run(1, "list --agent-namespace kube-system"), "no node has a pod")
}

func TestAPodAClaimAndAVolumeLeadToTheirUnits(t *testing.T) {
	c := newCluster(t, "a", "b")
	user := func(name, node, volumes string) string {
		return fmt.Sprintf(`{"metadata": {"name": %q, "uid": %[1]q}, "spec": {"nodeName": %q, "volumes": [%s]}}`, name, node, volumes)
	}
	web := user("web", "a", `{"name": "one", "persistentVolumeClaim": {"claimName": "photos"}}, {"name": "scratch", "csi": {}}`)
	db := user("db", "b", `{"name": "one", "persistentVolumeClaim": {"claimName": "tables"}}, {"name": "two", "ephemeral": {}}`)
	c.answer("get pod web --namespace=blue", web)
	c.answer("get pod new", user("new", "", ""))
	c.answer("get pods --namespace=blue", items(web, db))
	c.answer("agent-a*list", array(mount("u1", "pv-1", "web", ""), mount("u2", "scratch", "web", ""), mount("u3", "scratch", "web-2", "")))
	c.answer("agent-b*list", array(mount("u4", "pv-4", "db", ""), mount("u5", "pv-5", "db", `, "owner": "s3"`)))
	for _, verb := range []string{"status", "logs"} {
		c.script("mountwarden "+verb, `shift 6; echo "$*"`)
	}

	c.equal(c.run(0, "status web -n blue"), "==> pv-1 on node a, unit u1 <==\nstatus -- u1\n\n==> scratch on node a, unit u2 <==\nstatus -- u2\n")
	c.equal(c.run(0, "-n blue logs pod/web --volume scratch -f --tail 0"), "logs --tail=0 --follow -- u2\n")
	c.has(c.run(1, "logs web -n blue -f"), "--follow takes one mount", "u1", "u2")
	c.equal(c.run(0, "logs pvc/photos -n blue"), "logs -- u1\n")
	c.equal(c.run(0, "logs pv/pv-4"), "logs -- u4\n")

	c.has(c.run(1, "logs pvc/db-two -n blue"), "name the pod instead")
	c.answer("get pvc db-two --namespace=blue", `{"spec": {"volumeName": "pv-5"}}`)
	c.equal(c.run(0, "logs pvc/db-two -n blue"), "logs -- s3/u5\n")

	c.has(c.run(1, "status pvc/other -n blue"), "no pod on a node uses the claim other")
	c.has(c.run(1, "status new"), "has no node yet")
	c.has(c.run(1, "status pv/other"), "no such mount")
}

func TestUploadsSucceedsOnlyIfNothingCanBeLost(t *testing.T) {
	for _, test := range []struct {
		unit, cache string
		code        int
		want        string
	}{
		{``, ``, 0, "No uploads are pending."},
		{`, "uploads": {"pending_files": 2, "pending_bytes": 2048}`, ``, 3, "a blue v u pending 2 files, 2Ki"},
		{`, "uploads": {"problem": "it hangs"}`, ``, 1, "unknown it hangs"},
		{`, "uploads_later": true`, ``, 1, "unknown it has no report command"},
		{`, "uploads_later": null`, ``, 1, "too old"},
		{`, "uploads_later": true, "state": "drained"`, ``, 0, "No uploads"},
		{`, "uploads_later": true, "state": "drained"`, `{"owner": "root", "name": "u"}`, 1, "unknown"},
		{``, `{"owner": "root", "name": "old", "left_over": true, "labels": {"volume": "w"}}`, 3, "a - w old left-over"},
		{``, `{"owner": "root", "name": "u", "set_aside_files": 1}`, 3, "set-aside 1 file will"},
		{``, `{"owner": "root", "name": "u", "problem": "unreadable"}`, 1, "unknown unreadable"},
	} {
		c := newCluster(t, "a")
		c.answer("mountwarden list", array(mount("u", "v", "p", test.unit)))
		c.answer("cache list", array(test.cache))
		c.has(c.run(test.code, "uploads a"), test.want)
	}
	c := newCluster(t, "a")
	c.equal(c.run(0, "uploads -o json"), "[]\n")
	c.equal(c.run(1, "uploads typo"), "error: node typo: it has no pod of mountwarden's agent or driver; check its name\n")
	c.script("cache list", "exit 1")
	c.equal(c.run(1, "uploads"), "error: node a: exit status 1\n")
}

func TestUploadsDoesNotTrustACountFromBeforeIt(t *testing.T) {
	for files, code := range []int{0, 3} {
		c := newCluster(t, "a")
		counted := func(files, second int) string {
			return array(mount("u", "v", "p", fmt.Sprintf(`, "uploads": {"pending_files": %d, "time": "2026-01-01T00:00:0%dZ"}`, files, second)))
		}
		c.script("mountwarden list", fmt.Sprintf(`if [ "$(grep -c 'mountwarden list' calls)" -lt 3 ]; then echo '%s'; else echo '%s'; fi`, counted(0, 1), counted(files, 2)))
		c.run(code, "uploads")
	}
}

func TestDoctorRunsInTheAgentsPodOrElseOnTheHost(t *testing.T) {
	c := newCluster(t)
	c.answer("get pods", items(ourPod("ours", "agent", "a", "True"), ourPod("ours", "agent", "b", "False"), ourPod("ours", "driver", "c", "True")))
	c.answer("mountwarden info", `{"mount_roots": ["/k"]}`)
	c.answer("mountwarden doctor", `[{"check": "root", "result": "ok", "message": null}]`)
	c.script("agent-b*info", "echo down >&2; exit 14")
	c.answer("driver-c*info", `{"mount_roots": ["/k"], "warnings": ["a record is set aside"]}`)
	c.answer("driver-c*run doctor-*/proc/self/exe doctor --output=json --mount-root=/k", "started")
	c.answer("driver-c*logs --follow doctor-", `[{"check": "/dev/fuse", "result": "failed", "message": "load it"}]`+"\nmountwarden: 1 of the checks failed")
	c.equal(c.run(1, "doctor"), `NODE RESULT CHECK MESSAGE
a ok all 2 checks -
b failed agent down
c failed /dev/fuse load it
c warning agent a record is set aside
error: node b: a check failed
error: node c: a check failed
`)
	c.has(c.calls(), "mountwarden stop doctor-")
	c.has(c.run(0, "doctor a -o json"), `{"node":"a","result":"ok","check":"root","message":""}`)
}

func TestAMistakeIsNamedAndCallsNothing(t *testing.T) {
	c := newCluster(t, "a")
	for words, want := range map[string]string{
		"lst": `no command "lst"`, "status": "needs a pod", "list a": `argument "a"`, "list --nod a": "-nod", "list -o yaml": "text or json",
		"list -f": "does not take --follow", "status blue/web": "with -n", "status pvc/": "names nothing", "list --timeout 0s": "more than 0",
	} {
		c.has(c.run(2, words), want)
	}
	c.equal(fmt.Sprint(run(t.Context(), []string{"uploads", ""}, t.Output(), t.Output())), "2")
	c.has(c.run(0, "status --help"), "Usage:")
	c.equal(c.calls(), "")
}
