// Tests of the annotation that sets a daemon's memory.

package driver

import (
	"fmt"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

func newClaimRig(t *testing.T, settings string) (*rig, *apiServer) {
	r := newStoppedRig(t, settings)
	api := r.withAPI()
	r.options.Events, r.options.ClaimAnnotations = true, true
	r.run()
	r.waitUntil("the registration socket", r.offersRegistration)
	return r, api
}

func (a *apiServer) annotate(memory string) {
	a.Lock()
	defer a.Unlock()
	a.annotations = stringMap{"csi.mountwarden/memory": memory}
}

func (a *apiServer) setDown(isDown bool) {
	a.Lock()
	defer a.Unlock()
	a.isDown = isDown
}

// hasMemory publishes a volume, and checks its daemon's request and limit.
func (r *rig) hasMemory(q request, want string) *pb.Unit {
	r.Helper()
	unit := r.published(q)
	r.equal(fmt.Sprint(config.Bytes(unit.Resources.GetMemoryRequestBytes()), config.Bytes(unit.Resources.GetMemoryLimitBytes())), want+" "+want)
	return unit
}

func TestAClaimsAnnotationResizesItsDaemonAndLasts(t *testing.T) {
	r, api := newClaimRig(t, "")
	first := r.hasMemory(bucket("a"), "128Mi")
	api.annotate(" 0.5Gi\n")
	r.equal(r.hasMemory(bucket("a"), "512Mi").Run, first.Run)
	r.rerunWith(shipped(""))
	r.hasMemory(bucket("a"), "512Mi")
	r.equal(r.hasMemory(bucket("b"), "512Mi").Name, first.Name)
	r.ok(r.unpublish(bucket("a")))
	r.ok(r.unpublish(bucket("b")))
	r.isEmpty()

	// A new daemon sizes its buffers from the annotation, and still has the old one's name and cache.
	later := r.hasMemory(bucket("c"), "512Mi")
	r.has(later.Spec.GetProgram().Argv, "--transfers=64")
	r.equal(later.Name+later.Spec.GetProgram().Cache.String(), first.Name+first.Spec.GetProgram().Cache.String())
	api.annotate("")
	r.hasMemory(bucket("c"), "128Mi")
	r.equal(len(api.take()), 0)

	must(r.agent.Client.SetLimits(t.Context(), &pb.SetLimitsRequest{Name: later.Name, Resources: &pb.Resources{MemoryLimitBytes: new(uint64(200 << 20))}}))
	r.hasMemory(bucket("c"), "200Mi")
}

func TestADaemonThatIsDownIsResizedToo(t *testing.T) {
	r, api := newClaimRig(t, "")
	r.agent.Crash(r.published(bucket("a")).Name)
	api.annotate("256Mi")
	r.hasMemory(bucket("a"), "256Mi")
}

func TestAnAnnotationThatCannotBeFollowedGivesOneEventAndChangesNothing(t *testing.T) {
	r, api := newClaimRig(t, "namespaceSharePercent: 50")
	api.annotate("lots")
	r.hasMemory(bucket("a"), "128Mi")
	r.has(api.take(), `a uid-a VolumeMemoryNotChanged Volume photos: cannot follow the annotation csi.mountwarden/memory of the claim data: "lots" is not a size`)
	api.annotate("512Mi")
	r.hasMemory(bucket("a"), "512Mi")
	for value, words := range map[string]string{
		"64m":       "write it like 256Mi",
		"0":         "give 32Mi to 2Gi",
		"3Gi":       "give 32Mi to 2Gi",
		"1Gi\nfake": `"1Gi\nfake" is not a size`,
		"513Mi":     "raise the budget or the share",
	} {
		api.annotate(value)
		r.hasMemory(bucket("a"), "512Mi")
		r.has(api.take(), words)
		r.rerunWith(r.options.Config)
		r.hasMemory(bucket("a"), "512Mi")
		r.equal(len(api.take()), 0)
	}

	api.annotate("64Mi")
	r.agent.FailNext("SetLimits", status.Error(codes.FailedPrecondition, "it uses more; ask for more"))
	r.hasMemory(bucket("a"), "512Mi")
	r.has(api.take(), "it uses more; ask for more")
	r.hasMemory(bucket("a"), "64Mi")
}

func TestWithTheAPIDownVolumesArePublishedAndKeepTheirMemory(t *testing.T) {
	r, api := newClaimRig(t, "")
	api.annotate("256Mi")
	api.setDown(true)
	r.hasMemory(bucket("a"), "128Mi")
	api.setDown(false)
	r.hasMemory(bucket("a"), "256Mi")
	api.setDown(true)
	unit := r.hasMemory(bucket("a"), "256Mi")

	must(r.agent.Client.Stop(t.Context(), &pb.StopRequest{Name: unit.Name}))
	r.options.BootID = "second"
	r.rerunWith(shipped(""))
	r.hasMemory(bucket("a"), "256Mi")
}

func TestOnlyAVolumesOwnClaimCounts(t *testing.T) {
	r, api := newClaimRig(t, "inlineEndpoints: ["+store+"]")
	api.annotate("256Mi")
	r.hasMemory(inline(bucket("a")), "128Mi")
	r.hasMemory(with(bucket("b"), "@pod.namespace", "red"), "128Mi")
}

func TestTheEventOfAnOOMKillNamesTheWayToMoreMemory(t *testing.T) {
	r, api := newClaimRig(t, "  fixed: {program: daemon, memory: {default: 8Mi}}\ninlineEndpoints: ["+store+"]")
	for q, words := range map[request]string{
		bucket("a"):         "up to 2Gi, run `kubectl annotate --overwrite -n blue pvc data csi.mountwarden/memory=256Mi`",
		inline(bucket("b")): "raise the attribute memory, up to 2Gi, in the pod's manifest",
		persistent("c", stringMap{"profile": "fixed"}): "raise the profile's memory.max",
	} {
		unit := r.published(q)
		unit.LastEnding = &pb.Ending{Reason: pb.Reason_REASON_OOM, Time: timestamppb.Now()}
		r.has(r.tell(api, pb.EventKind_EVENT_KIND_ENDED, unit), words)
		// A driver that starts after the remedy was applied does not report the kill again.
		*unit.Resources.MemoryLimitBytes *= 2
		r.equal(len(r.tell(api, pb.EventKind_EVENT_KIND_CURRENT, unit)), 0)
	}
}
