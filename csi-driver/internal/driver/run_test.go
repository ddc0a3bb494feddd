// Tests of start-up and background work: runtimes, registration, the start-up taint, and Events.

package driver

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/kube"
)

func (r *rig) register(accepted bool) *registration.PluginInfo {
	client := registration.NewRegistrationClient(r.dial(filepath.Join(r.options.RegistryDir, registrySocket)))
	info := must(client.GetInfo(r.Context(), &registration.InfoRequest{}))
	must(client.NotifyRegistrationStatus(r.Context(), &registration.RegistrationStatus{PluginRegistered: accepted}))
	return info
}

func (r *rig) probe(path string) int {
	reply := httptest.NewRecorder()
	r.driver.Probes().ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, nil))
	return reply.Code
}

func (r *rig) runtimes() stringMap {
	digests := stringMap{}
	for _, runtime := range must(r.agent.Client.ListRuntimes(r.Context(), &pb.ListRuntimesRequest{})).Runtimes {
		digests[runtime.Name] = runtime.Digest
	}
	return digests
}

func TestItRegistersOnlyOnceTheAgentHasItsRuntimes(t *testing.T) {
	r := newStoppedRig(t, "")
	r.agentIsDown.Store(true)
	r.agent.FailNext("ImportRuntime", status.Error(codes.Aborted, "the upload broke off"))
	r.run()
	r.fails(r.publish(bucket("a")), codes.Unavailable, "cannot reach")
	r.equal(fmt.Sprint(r.offersRegistration(), r.probe("/livez"), r.probe("/readyz")), "false 200 503")
	identity := csi.NewIdentityClient(r.dial(filepath.Join(r.options.PluginDir, pluginSocket)))
	r.equal(must(identity.GetPluginInfo(t.Context(), &csi.GetPluginInfoRequest{})).Name, "csi.mountwarden")
	r.equal(must(identity.Probe(t.Context(), &csi.ProbeRequest{})).Ready.GetValue(), false)

	r.agentIsDown.Store(false)
	r.fails(r.publish(bucket("a")), codes.Unavailable, "still sending its runtimes")
	r.waitUntil("the registration socket", r.offersRegistration)
	r.equal(len(r.runtimes()), 3)
	r.equal(must(identity.Probe(t.Context(), &csi.ProbeRequest{})).Ready.GetValue(), true)
	info := r.register(false)
	r.equal(fmt.Sprintln(info.Type, info.Name, info.Endpoint, r.probe("/readyz")), "CSIPlugin csi.mountwarden /k/plugins/csi.mountwarden/csi.sock 503\n")
	r.register(true)
	r.equal(r.probe("/readyz"), 200)

	r.stop()
	r.equal(len(must(os.ReadDir(r.options.PluginDir)))+len(must(os.ReadDir(r.options.RegistryDir))), 0)
}

func TestWithADrainedAgentTheDriverRegistersOnlyIfItHasVolumes(t *testing.T) {
	r := newRig(t, "")
	r.wrap("Info", func(reply any, proceed func() error) error {
		err := proceed()
		reply.(*pb.InfoResponse).Draining = true
		return err
	})
	r.has([]string{fmt.Sprint(New(r.options).prepareAgent(t.Context()))}, "drain --undo")
	r.published(bucket("a"))
	r.ok(New(r.options).prepareAgent(t.Context()))
}

func TestANewDriverGetsReadyBesideTheOldOneAndTakesOverWithNoAgent(t *testing.T) {
	r := newRig(t, "")
	r.published(bucket("a"))
	before, stopOld := r.runtimes(), r.stop
	socket := filepath.Join(r.options.RegistryDir, registrySocket)
	oldSocket := must(os.Stat(socket))

	r.packRuntime("s3fs", "newer")
	r.agentIsDown.Store(true)
	r.stop = nil
	r.run()
	r.equal(r.probe("/readyz"), 503)
	r.agentIsDown.Store(false)
	r.waitUntil("the new driver to be ready", func() bool { return r.probe("/readyz") == 200 })
	r.equal(r.runtimes()["s3fs"] == before["s3fs"], false)
	r.equal(os.SameFile(oldSocket, must(os.Stat(socket))), true)

	r.agentIsDown.Store(true)
	stopOld()
	r.waitUntil("the registration socket", r.offersRegistration)
	r.equal(r.probe("/readyz"), 503)
	r.equal(must(r.node.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})).NodeId, "node-1")
	r.register(true)
	r.equal(r.probe("/readyz"), 200)
	r.ok(r.publish(bucket("a")))
}

func TestRuntimesAreOfferedToEachAgentAndNotReadIfItHasThem(t *testing.T) {
	r := newRig(t, "")
	before := r.runtimes()
	r.packRuntime("s3fs", "newer")
	archive := filepath.Join(r.options.RuntimeDir, "rclone.tar")
	r.ok(os.WriteFile(archive, []byte("damaged"), 0o644))
	r.ok(os.WriteFile(archive+".sha256", []byte(strings.TrimPrefix(before["rclone"], "sha256:")+"  rclone.tar\n"), 0o644))
	r.changes <- nil
	r.changes <- &pb.WatchResponse{}
	after := r.runtimes()
	r.equal(fmt.Sprint(after["rclone"] == before["rclone"], after["s3fs"] == before["s3fs"]), "true false")
}

func TestKubeletLearnsTheVolumeLimitAndLeavesFSGroupToTheDriver(t *testing.T) {
	r := newRig(t, "")
	r.has([]string{must(r.node.NodeGetCapabilities(t.Context(), &csi.NodeGetCapabilitiesRequest{})).String()},
		"VOLUME_MOUNT_GROUP", "GET_VOLUME_STATS", "VOLUME_CONDITION")
	for each, want := range map[string]int64{"128Mi": 8, "300Mi": 3, "2Gi": 1, "1Ki": 4096} {
		r.rerunWith(shipped("memoryPerVolume: " + each))
		info := must(r.node.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{}))
		r.equal(fmt.Sprint(info.NodeId, " ", info.MaxVolumesPerNode), fmt.Sprint("node-1 ", want))
	}
	r.options.MemoryCeiling = 8 << 30
	r.rerunWith(shipped(""))
	r.equal(fmt.Sprint(must(r.node.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})).MaxVolumesPerNode), "64")
}

// apiServer has one tainted node and the claim data of the volume photos. It rejects an Event whose name it has already seen.
type apiServer struct {
	sync.Mutex
	names, changes []string
	annotations    stringMap
	isDown         bool
}

func (r *rig) withAPI() *apiServer {
	api, account := &apiServer{}, r.TempDir()
	server := httptest.NewTLSServer(api)
	r.Cleanup(server.Close)
	authority := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	r.ok(os.WriteFile(filepath.Join(account, "ca.crt"), authority, 0o600))
	host, port, _ := net.SplitHostPort(server.Listener.Addr().String())
	r.options.API = must(kube.New(host, port, account))
	// Write the token after the client is made, as a rotation does.
	r.ok(os.WriteFile(filepath.Join(account, "token"), []byte("made-up-token"), 0o600))
	return api
}

func (a *apiServer) ServeHTTP(reply http.ResponseWriter, request *http.Request) {
	a.Lock()
	defer a.Unlock()
	body := must(io.ReadAll(request.Body))
	var event struct {
		Metadata, InvolvedObject struct{ Name, UID string }
		Reason, Message          string
	}
	switch call := request.Method + " " + request.URL.Path; {
	case request.Header.Get("Authorization") != "Bearer made-up-token":
		reply.WriteHeader(http.StatusUnauthorized)
	case a.isDown:
		panic(http.ErrAbortHandler)
	case call == "GET /api/v1/persistentvolumes/photos":
		io.WriteString(reply, `{"spec":{"claimRef":{"namespace":"blue","name":"data"}}}`)
	case call == "GET /api/v1/namespaces/blue/persistentvolumeclaims/data":
		fmt.Fprintf(reply, `{"metadata":{"annotations":%s}}`, must(json.Marshal(a.annotations)))
	case call == "GET /api/v1/nodes/node-1":
		io.WriteString(reply, `{"metadata":{"resourceVersion":"7"},"spec":{"taints":[{"key":"ours"},{"key":"other","value":"v"}]}}`)
	case call == "PATCH /api/v1/nodes/node-1":
		a.changes = append(a.changes, request.Header.Get("Content-Type")+" "+string(body))
	case call != "POST /api/v1/namespaces/blue/events" || json.Unmarshal(body, &event) != nil:
		reply.WriteHeader(http.StatusBadRequest)
	case slices.Contains(a.names, event.Metadata.Name):
		reply.WriteHeader(http.StatusConflict)
	default:
		a.names = append(a.names, event.Metadata.Name)
		a.changes = append(a.changes, strings.Join([]string{event.InvolvedObject.Name, event.InvolvedObject.UID, event.Reason, event.Message}, " "))
	}
}

func (a *apiServer) take() (changes []string) {
	a.Lock()
	defer a.Unlock()
	changes, a.changes = a.changes, nil
	return changes
}

// tell sends an event of the agent's, and returns the Events that the driver raises for it.
func (r *rig) tell(api *apiServer, kind pb.EventKind, unit *pb.Unit) []string {
	r.changes <- &pb.WatchResponse{Kind: kind, Unit: unit}
	r.changes <- &pb.WatchResponse{Kind: pb.EventKind_EVENT_KIND_SYNCED}
	return api.take()
}

func TestTheStartUpTaintGoesOnceKubeletHasAccepted(t *testing.T) {
	r := newStoppedRig(t, "")
	api := r.withAPI()
	r.options.StartupTaint = "ours"
	r.run()
	r.waitUntil("the registration socket", r.offersRegistration)
	r.register(false)
	time.Sleep(200 * time.Millisecond)
	r.equal(len(api.take()), 0)

	r.register(true)
	var patches []string
	r.waitUntil("the patch", func() bool { patches = api.take(); return len(patches) > 0 })
	r.equal(patches[0], `application/strategic-merge-patch+json {"metadata":{"resourceVersion":"7"},"spec":{"taints":[{"key":"other","value":"v"}]}}`)
}

func TestPodsGetOneEventForEachIncident(t *testing.T) {
	r := newStoppedRig(t, "")
	api := r.withAPI()
	r.options.Events = true
	r.run()
	r.waitUntil("the registration socket", r.offersRegistration)
	r.published(bucket("a"))
	r.published(bucket("b"))
	oom := &pb.Ending{Reason: pb.Reason_REASON_OOM, Time: timestamppb.Now()}
	unit := r.published(bucket("later"))
	r.equal(len(r.tell(api, pb.EventKind_EVENT_KIND_CURRENT, unit)), 0)

	unit.LastEnding = &pb.Ending{Reason: pb.Reason_REASON_OOM, Time: timestamppb.New(time.Now().Add(-2 * time.Hour))}
	r.equal(len(incidents(pb.EventKind_EVENT_KIND_CURRENT, unit)), 0)
	unit.LastEnding = oom
	events := r.tell(api, pb.EventKind_EVENT_KIND_ENDED, unit)
	r.equal(len(events), 2)
	r.has(events, "a uid-a VolumeDaemonOOMKilled Volume photos: ", "b uid-b VolumeDaemonOOMKilled", "limit of 128Mi", "set csi.claimAnnotations")
	r.equal(len(r.tell(api, pb.EventKind_EVENT_KIND_CURRENT, unit)), 0)

	unit.Since, unit.LastRepair = timestamppb.Now(), &pb.Repair{Failed: 1, Message: "restart pid 7"}
	r.has(r.tell(api, pb.EventKind_EVENT_KIND_CURRENT, unit), "later uid-later VolumeRepairFailed", "restart pid 7")
	unit.StopResult = &pb.StopResult{Outcome: pb.StopOutcome_STOP_OUTCOME_FORCED, Message: "the drain ran out"}
	r.has(r.tell(api, pb.EventKind_EVENT_KIND_SETTLED, unit), "a uid-a VolumeStopForced", "the drain ran out")

	r.agent.Crash(unit.Name)
	r.ok(r.unpublish(bucket("a")))
	r.ok(r.unpublish(bucket("b")))
	r.equal(len(api.take()), 0)
	r.agent.FailNext("Unbind", status.Error(codes.DeadlineExceeded, "still flushing"))
	r.fails(r.unpublish(bucket("later")), codes.DeadlineExceeded, "")
	r.ok(r.unpublish(bucket("later")))
	r.has(api.take(), "later uid-later VolumeStopForced", "could not flush")
	r.isEmpty()
}
