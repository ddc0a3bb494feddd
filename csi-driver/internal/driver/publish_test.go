// Publishing and unpublishing: sharing, failures, and the namespace's share.

package driver

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func TestPodsShareAUnitThatStopsWithTheLastPod(t *testing.T) {
	r := newRig(t, "")
	writer, reader, readOnlyMode := bucket("writer"), bucket("reader"), bucket("mode")
	reader.Readonly = true
	readOnlyMode.VolumeCapability.AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	r.published(writer)
	r.published(writer)
	r.published(reader)
	unit := r.published(readOnlyMode)
	r.equal(len(r.agent.Units()), 1)
	r.equal(fmt.Sprint(unit.Run, len(unit.Binds), unit.Binds[0].ReadOnly, unit.Binds[1].ReadOnly, unit.Binds[2].ReadOnly), "1 3 false true true")
	labels := unit.Spec.Labels
	r.equal(fmt.Sprint([]string{labels["volume"], labels["namespace"], labels["pod"]}), "[photos blue writer]")
	r.equal(fmt.Sprint([]string{unit.Binds[0].Pod, unit.Binds[1].Pod, unit.Binds[2].Pod}), "[writer reader mode]")
	r.equal(unit.Binds[0].Create && unit.Spec.PodUid == "", true)

	reader.Readonly = false
	r.fails(r.publish(reader), codes.AlreadyExists, "bound otherwise")
	for _, q := range []request{writer, writer, reader} {
		r.ok(r.unpublish(q))
		r.equal(len(r.agent.Units()), 1)
	}
	r.ok(r.unpublish(readOnlyMode))
	r.isEmpty()
}

func TestAnyDifferenceGivesADaemonOfItsOwn(t *testing.T) {
	r := newRig(t, "  plain: {program: daemon, memory: {default: 8Mi, max: 16Mi}, attributes: {depth: {max: 9, optional: true}}, args: ['{{.depth}}']}")
	base := r.published(persistent("base", stringMap{"profile": "plain"})).Name
	for what, change := range map[string]func(request){
		"volume":    func(q request) { q.VolumeId = "other" },
		"pv":        func(q request) { q.TargetPath = "/var/lib/kubelet/pods/x/volumes/kubernetes.io~csi/other/mount" },
		"namespace": func(q request) { with(q, "@pod.namespace", "green") },
		"account":   func(q request) { with(q, "@serviceAccount.name", "other") },
		"group":     func(q request) { q.VolumeCapability.GetMount().VolumeMountGroup = "2000" },
		"option":    func(q request) { with(q, "depth", "2") },
		"memory":    func(q request) { with(q, "memory", "16Mi") },
	} {
		q := persistent(what, stringMap{"profile": "plain"})
		if change(q); r.published(q).Name == base {
			t.Errorf("a pod with another %s joined the daemon", what)
		}
	}
}

func TestADaemonIsChargedToItsPodOnlyOnRequest(t *testing.T) {
	r := newRig(t, "")
	for _, pod := range []string{"a", "b"} {
		unit := r.published(with(bucket(pod), "chargeToPod", "true"))
		r.equal(fmt.Sprint(unit.Spec.PodUid, " ", len(unit.Binds)), "uid-"+pod+" 1")
	}
}

// failStarts imitates a daemon that exits at once. It leaves a failed unit with no binds.
func (r *rig) failStarts(answer error) {
	r.wrap("Start", func(reply any, proceed func() error) error {
		if err := proceed(); err != nil {
			return err
		}
		unit := reply.(*pb.StartResponse).Unit
		must(r.agent.Client.Stop(r.Context(), &pb.StopRequest{Name: unit.Name}))
		unit.Spec.Restart = &pb.RestartPolicy{Mode: pb.RestartMode_RESTART_MODE_NO}
		must(r.agent.Client.Start(r.Context(), &pb.StartRequest{Name: unit.Name, Spec: unit.Spec}))
		r.agent.Crash(unit.Name)
		r.agentIsDown.Store(status.Code(answer) == codes.Unavailable)
		return answer
	})
}

func TestAFailedStartReturnsTheDaemonsOutputAndLeavesNothing(t *testing.T) {
	r := newRig(t, "")
	r.failStarts(status.Error(codes.Internal, "exited with code 1; its last lines: SignatureDoesNotMatch"))
	r.fails(r.publish(bucket("a")), codes.Unavailable, "SignatureDoesNotMatch")
	r.isEmpty()

	r.failStarts(status.Error(codes.Unavailable, "lost mountwarden"))
	r.fails(r.publish(bucket("a")), codes.Unavailable, "lost")
	r.equal(len(r.agent.Units()), 1)
	r.agentIsDown.Store(false)
	r.ok(r.unpublish(bucket("a")))
	r.isEmpty()
}

func TestTheLastUnpublishWaitsForTheStop(t *testing.T) {
	r := newRig(t, "")
	stop := r.published(bucket("a")).Spec.Stop
	r.has(stop.FlushArgv, "rclone-helper flush $(MOUNTWARDEN_CACHE)")
	r.equal(stop.Grace.AsDuration(), 10*time.Minute)

	flushed := make(chan struct{})
	r.wrap("Unbind", func(any, func() error) error { <-flushed; return status.Error(codes.Canceled, "") })
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := r.node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: "photos", TargetPath: bucket("a").TargetPath})
	r.fails(err, codes.DeadlineExceeded, "")
	// Other volumes do not wait for it.
	r.published(bucket("b"))
	close(flushed)

	r.agent.FailNext("Unbind", status.Error(codes.FailedPrecondition, "it is stuck"))
	r.around.Store(nil)
	r.fails(r.unpublish(bucket("b")), codes.FailedPrecondition, "stuck")
	r.ok(r.unpublish(bucket("a")))
	r.ok(r.unpublish(bucket("b")))
	r.isEmpty()
}

func TestANamespaceGetsOnlyItsShareHoweverManyAskAtOnce(t *testing.T) {
	r := newRig(t, "namespaceSharePercent: 25")
	own := func(pod string) request { return with(bucket(pod), "bucket", pod) }
	// The agent lists none of them until all the others have been refused.
	results, begin := make(chan error), make(chan struct{})
	r.wrap("Start", func(_ any, proceed func() error) error { <-begin; return proceed() })
	for i := range 8 {
		go func() { results <- r.publish(own(fmt.Sprint("p", i))) }()
	}
	for range 6 {
		select {
		case err := <-results:
			r.fails(err, codes.ResourceExhausted, "the namespace blue has 256Mi of its 256Mi")
		case <-time.After(10 * time.Second):
			t.Fatal("more than two starts were admitted")
		}
	}
	close(begin)
	r.ok(<-results)
	r.ok(<-results)

	winner := r.agent.Units()[0].Spec.Labels["pod"]
	joiner := with(bucket("joiner"), "bucket", winner)
	r.ok(r.publish(joiner))
	r.ok(r.publish(with(own("other"), "@pod.namespace", "green")))
	r.ok(r.publish(persistent("local", stringMap{"localPath": "/var/mnt/data"})))
	directory := persistent("directory", stringMap{"nodeDirectory": "scratch", "size": "100Mi"})
	r.fails(r.publish(directory), codes.ResourceExhausted, "needs 100Mi")

	r.ok(r.unpublish(joiner))
	r.ok(r.unpublish(own(winner)))
	r.ok(r.publish(directory))
	r.fails(r.publish(own("late")), codes.ResourceExhausted, "has 228Mi")
}

func TestPodsThatStartTogetherGetOneDaemon(t *testing.T) {
	r := newRig(t, "")
	r.wrap("Start", func(_ any, proceed func() error) error { time.Sleep(20 * time.Millisecond); return proceed() })
	results := make(chan error, 8)
	for i := range 8 {
		go func() { results <- r.publish(bucket(fmt.Sprint("p", i))) }()
	}
	for range 8 {
		r.ok(<-results)
	}
	r.equal(len(r.agent.Units()[0].Binds), 8)
}

func TestStatisticsAndCondition(t *testing.T) {
	r := newRig(t, "")
	q := bucket("a")
	stats := func() (*csi.NodeGetVolumeStatsResponse, error) {
		return r.node.NodeGetVolumeStats(t.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: q.VolumeId, VolumePath: q.TargetPath})
	}
	isAbnormal := func(text string) {
		t.Helper()
		condition := must(stats()).VolumeCondition
		r.equal(condition.Abnormal, true)
		r.has([]string{condition.Message}, text)
	}
	_, err := stats()
	r.fails(err, codes.NotFound, "not published")

	name := r.published(q).Name
	r.agent.SetStats(name, &pb.StatsResponse{TotalBytes: 1 << 63, UsedBytes: 2, AvailableBytes: 3, TotalInodes: 4, UsedInodes: 5, AvailableInodes: 6})
	reply := must(stats())
	bytes, inodes := reply.Usage[0], reply.Usage[1]
	r.equal(fmt.Sprint(bytes.Unit, bytes.Total, bytes.Used, bytes.Available), "BYTES 9223372036854775807 2 3")
	r.equal(fmt.Sprint(inodes.Unit, inodes.Total, inodes.Used, inodes.Available, reply.VolumeCondition.Abnormal), "INODES 4 5 6 false")

	r.agent.FailNext("Stats", status.Error(codes.Unavailable, "does not answer"))
	isAbnormal("does not answer")
	r.agent.Crash(name)
	isAbnormal("is restarting: was killed")
	r.agent.Recover(name)
	r.listAs(func(unit *pb.Unit) { unit.Health, unit.Problem = pb.Health_HEALTH_DEGRADED, "throttled" })
	isAbnormal("throttled")
	r.listAs(func(unit *pb.Unit) { unit.LastRepair = &pb.Repair{Failed: 1, Message: "restart pid 7"} })
	isAbnormal("restart pid 7")
}

// listAs changes the units that List returns, to show states that the fake cannot reach.
func (r *rig) listAs(change func(*pb.Unit)) {
	r.wrap("List", func(reply any, proceed func() error) error {
		err := proceed()
		for _, unit := range reply.(*pb.ListResponse).Units {
			change(unit)
		}
		return err
	})
}
