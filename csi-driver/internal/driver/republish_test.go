// Publishing a live volume again: rotation, changed profiles, and an agent that is down.

package driver

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

func withKey(q request, key string) request {
	q.Secrets["secretAccessKey"] = key
	return q
}

func TestARepublishRotatesTheSecretsListedKeys(t *testing.T) {
	r := newRig(t, "")
	q := with(bucket("a"), "profile", "s3fs")
	q.Secrets["unlisted"] = "other"
	name := r.published(q).Name
	r.equal(r.published(withKey(q, "second\n")).Run, uint32(1))
	r.equal(fmt.Sprint(r.agent.Secrets(name)), "map[accessKeyID:made-up-id secretAccessKey:second]")

	// A Secret that has lost a key does not change the daemon's files.
	r.ok(r.publish(withKey(q, "")))
	r.equal(r.agent.Secrets(name)["secretAccessKey"], "second")

	r.agent.Crash(name)
	r.ok(r.publish(withKey(q, "third")))
	r.equal(r.agent.Secrets(name)["secretAccessKey"], "third")
	r.fails(r.publish(with(bucket("new"), "profile", "s3fs")), codes.Unavailable, "down")
}

func TestThePodsTokenIsASecretAndIsRotated(t *testing.T) {
	r := newRig(t, "  federated: {program: daemon, memory: {default: 8Mi}, tokenAudience: store}")
	withToken := func(tokens string) request {
		return with(persistent("a", stringMap{"profile": "federated"}), "@serviceAccount.tokens", tokens)
	}
	for _, tokens := range []string{"", "{", `{"other":{"token":"x"}}`} {
		r.fails(r.publish(withToken(tokens)), codes.InvalidArgument, `audience "store"; add it to tokenRequests`)
	}
	for _, token := range []string{"first", "second"} {
		unit := r.published(withToken(`{"other":{"token":"x"},"store":{"token":"` + token + `","expirationTimestamp":"2030-01-01T00:00:00Z"}}`))
		r.equal(fmt.Sprint(r.agent.Secrets(unit.Name), unit.Run), "map[token:"+token+"] 1")
	}
	r.rerunWith(shipped("  federated: {program: daemon, memory: {default: 8Mi}, tokenAudience: other}"))
	r.equal(r.agent.Secrets(r.published(withToken(`{"other":{"token":"x"}}`)).Name)["token"], "second")
}

func TestALiveVolumeOutlastsChangesToItsProfile(t *testing.T) {
	r := newRig(t, "")
	old := r.published(bucket("a"))
	changeTo := func(profiles string) {
		r.rerunWith(must(config.Parse([]byte("profiles: {" + profiles + "}"))))
	}
	changeTo("rclone-s3: {program: other, memory: {default: 8Mi}, secrets: {accessKeyID: {}, secretAccessKey: {}}}")
	r.equal(r.published(withKey(bucket("a"), "second")).String(), old.String())
	r.equal(r.agent.Secrets(old.Name)["secretAccessKey"], "second")
	r.equal(r.published(persistent("b", stringMap{"profile": "rclone-s3"})).Spec.GetProgram().Argv[0], "other")

	for _, profiles := range []string{"rclone-s3: {program: other, memory: {default: 8Mi}, secrets: {accessKeyID: {}}}", ""} {
		changeTo(profiles)
		r.equal(r.published(bucket("a")).String(), old.String())
		r.equal(r.agent.Secrets(old.Name)["secretAccessKey"], "second")
	}
}

func TestWhileTheAgentIsDownOnlyWhatWasPublishedSucceeds(t *testing.T) {
	r := newRig(t, "")
	for _, pod := range []string{"live", "leaving", "stopped"} {
		r.published(with(bucket(pod), "bucket", pod))
	}
	// The operator has stopped this unit, and starting it again fails.
	must(r.agent.Client.Unbind(t.Context(), &pb.UnbindRequest{Target: bucket("stopped").TargetPath}))
	r.agent.FailNext("Start", status.Error(codes.Unavailable, "drained"))
	r.fails(r.publish(bucket("stopped")), codes.Unavailable, "drained")

	r.agentIsDown.Store(true)
	r.fails(r.unpublish(bucket("leaving")), codes.Unavailable, "cannot reach")
	for range 2 {
		r.ok(r.publish(bucket("live")))
		readOnly := bucket("live")
		readOnly.Readonly = true
		for _, q := range []request{bucket("new"), bucket("leaving"), bucket("stopped"), readOnly} {
			r.fails(r.publish(q), codes.Unavailable, "cannot reach")
		}
		r.run()
	}

	r.options.BootID = "second"
	r.run()
	r.fails(r.publish(bucket("live")), codes.Unavailable, "cannot reach")
	r.agentIsDown.Store(false)
	for _, pod := range []string{"live", "leaving", "stopped"} {
		r.ok(r.unpublish(bucket(pod)))
	}
	r.isEmpty()
}

// After a final code, kubelet forgets the volume's driver and can never unpublish the volume.
func TestAPodThatHadItsVolumeBeforeARebootGetsNoFinalCode(t *testing.T) {
	r := newRig(t, "")
	must(r.agent.Client.Stop(t.Context(), &pb.StopRequest{Name: r.published(bucket("a")).Name}))
	for _, boot := range []string{"second", "third"} {
		r.options.BootID = boot
		r.rerunWith(shipped(""))
		r.fails(r.publish(withKey(bucket("a"), "")), codes.Unavailable, "secretAccessKey is missing")
		r.agent.FailNext("Start", status.Error(codes.FailedPrecondition, "no such runtime"))
		r.fails(r.publish(bucket("a")), codes.Unavailable, "no such runtime")
		r.fails(r.publish(withKey(bucket("new"), "")), codes.InvalidArgument, "secretAccessKey is missing")
	}

	// Imitate a pod that was force-deleted long ago.
	for _, file := range must(filepath.Glob(r.options.PluginDir + "/published-*")) {
		r.ok(os.Chtimes(file, time.Time{}, time.Now().Add(-2*revokedLifetime)))
	}
	r.run()
	r.isEmpty()
}

// The agent lists a bind before it has mounted it.
func TestAListedBindIsNoProofOfAMount(t *testing.T) {
	r := newRig(t, "")
	r.wrap("Start", func(_ any, proceed func() error) error {
		r.ok(proceed())
		return status.Error(codes.Unavailable, "lost mountwarden")
	})
	r.fails(r.publish(bucket("a")), codes.Unavailable, "lost")

	r.listAs(func(unit *pb.Unit) { unit.State = pb.State_STATE_STARTING })
	r.agent.FailNext("Start", status.Error(codes.DeadlineExceeded, "not ready in time"))
	r.fails(r.publish(bucket("a")), codes.DeadlineExceeded, "not ready")
	r.around.Store(nil)
	r.agent.FailNext("Bind", status.Error(codes.Unavailable, "unresponsive"))
	r.fails(r.publish(bucket("a")), codes.Unavailable, "unresponsive")
	r.ok(r.publish(bucket("a")))
}

func TestARepublishRevivesAUnitThatGaveUp(t *testing.T) {
	r := newRig(t, "")
	unit := r.published(bucket("a"))
	must(r.agent.Client.Stop(t.Context(), &pb.StopRequest{Name: unit.Name}))
	unit.Spec.Restart = &pb.RestartPolicy{Mode: pb.RestartMode_RESTART_MODE_NO}
	must(r.agent.Client.Start(t.Context(), &pb.StartRequest{Name: "older", Spec: unit.Spec, Binds: unit.Binds}))
	r.agent.Crash("older")

	// The unit's dead mount must stay, or the pod would write to the node's disk.
	r.agent.FailNext("Start", status.Error(codes.Internal, "still no store"))
	r.fails(r.publish(bucket("a")), codes.Unavailable, "still no store")
	r.equal(len(r.agent.Units()), 1)
	unit = r.published(bucket("a"))
	r.equal(fmt.Sprint(unit.Name, unit.State), "olderSTATE_READY")
}

func TestARepublishAndStatisticsFetchOnlyTheirOwnUnit(t *testing.T) {
	r := newRig(t, "")
	q := bucket("a")
	r.published(q)
	r.published(with(bucket("b"), "bucket", "other"))
	var fetched []int
	r.wrap("List", func(reply any, proceed func() error) error {
		err := proceed()
		fetched = append(fetched, len(reply.(*pb.ListResponse).Units))
		return err
	})
	r.ok(r.publish(q))
	must(r.node.NodeGetVolumeStats(t.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: q.VolumeId, VolumePath: q.TargetPath}))
	r.equal(fmt.Sprint(len(r.agent.Units()), fetched), "2 [1 1]")
}
