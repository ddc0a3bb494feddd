// Cases for binds.

package conformance

import (
	"strings"

	"google.golang.org/grpc/codes"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func sharedAt(bind *pb.Bind) change {
	return func(q *pb.StartRequest) { q.Spec.Stop, q.Binds = &pb.StopPolicy{WhenUnbound: true}, []*pb.Bind{bind} }
}

func binds(r rig) {
	r.ok(r.start("a"))
	r.ok(r.start("b"))
	r.ok(r.bind("a", r.at("1")))
	r.ok(r.bind("a", r.at("1")))
	r.equal("1", len(r.get("a").Binds))

	// An upgrade of a driver adds the pod's name, and a downgrade leaves it out.
	named := r.at("1")
	named.Pod = "web"
	r.ok(r.bind("a", named))
	r.ok(r.bind("a", r.at("1")))
	r.equal("1 web", len(r.get("a").Binds), r.get("a").Binds[0].Pod)
	named.Pod = strings.Repeat("n", 254)
	r.wantCode(codes.InvalidArgument, "a pod's name that is too long", r.bind("a", named))

	readOnly, escaping := r.at("1"), r.at("2")
	readOnly.ReadOnly, escaping.Subpath = true, "../up"
	r.wantCode(codes.AlreadyExists, "other flags", r.bind("a", readOnly))
	r.wantCode(codes.AlreadyExists, "another unit", r.bind("b", r.at("1")))
	r.wantCode(codes.InvalidArgument, "no bind", r.bind("a", nil))
	r.wantCode(codes.InvalidArgument, "a relative target", r.bind("a", &pb.Bind{Target: "relative"}))
	r.wantCode(codes.InvalidArgument, "a subpath that leads out", r.bind("a", escaping))
	r.wantCode(codes.PermissionDenied, "outside the roots", r.bind("a", &pb.Bind{Target: "/var/outside", Create: true}))
	r.wantCode(codes.InvalidArgument, "Unbind", errorOf(r.Client.Unbind(r.Context(), &pb.UnbindRequest{Target: "relative"})))

	r.equal("<nil> <nil>", r.unbind("1"), r.unbind("1"))
	r.equal("0", len(r.get("a").Binds))
	r.ok(r.bind("b", r.at("1")))
	r.stop("b")
	r.ok(r.bind("a", r.at("1")))
}

func nestedTargets(r rig) {
	r.ok(r.start("a", on(r.at("own").Target)))
	r.ok(r.bind("a", r.at("1")))
	r.ok(r.start("b"))
	for _, target := range []string{"own", "own/inner", "1/inner", "."} {
		r.wantCode(codes.InvalidArgument, "a bind at "+target, r.bind("b", r.at(target)))
		r.wantCode(codes.InvalidArgument, "a unit on "+target, r.start("c", on(r.at(target).Target)))
		r.wantCode(codes.InvalidArgument, "a first bind at "+target, r.start("d", sharedAt(r.at(target))))
	}
	r.wantCode(codes.InvalidArgument, "a bind in the unit's own bind", r.bind("a", r.at("1/inner")))
	r.wantCode(codes.InvalidArgument, "a bind on the request's own target", r.start("e", on(r.at("2").Target), sharedAt(r.at("2"))))
	r.equal("[a b]", r.list(nil))
	// A common prefix is not an overlap.
	r.ok(r.bind("b", r.at("10")))
}

// bindOfRestartingSidecar covers kubelet's repeated publish. If that failed, the sidecar would never start again.
func bindOfRestartingSidecar(r rig) {
	r.ok(r.start("a", sharedAt(r.at("1")), func(q *pb.StartRequest) {
		q.Spec.Source = &pb.Spec_Sidecar{Sidecar: &pb.Sidecar{Folder: r.SidecarFolder}}
	}))
	r.Crash("a")
	// The agent first cleans up the dead run.
	r.eventually(func() error { return r.bind("a", r.at("1")) })
	r.equal("STATE_RESTARTING", r.get("a").State)
	r.wantCode(codes.Unavailable, "a new bind", r.bind("a", r.at("2")))
}

func sharedUnit(r rig) {
	r.ok(r.start("a", sharedAt(r.at("1"))))
	r.ok(r.start("a", sharedAt(r.at("2"))))
	unit := r.get("a")
	r.equal("1 2", unit.Run, len(unit.Binds))
	r.equal("<nil> [a]", r.unbind("1"), r.list(nil))
	r.equal("STOP_OUTCOME_CLEAN []", r.unbind("2").GetOutcome(), r.list(nil))
}

// firstBindFails checks that no unit remains. No unbind would ever stop it.
func firstBindFails(r rig) {
	r.ok(r.start("a", sharedAt(r.at("1"))))
	r.wantCode(codes.AlreadyExists, "a target in use", r.start("b", sharedAt(r.at("1"))))
	r.wantCode(codes.PermissionDenied, "outside the roots", r.start("c", sharedAt(&pb.Bind{Target: "/var/outside", Create: true})))
	r.equal("[a]", r.list(nil))
}

func badPods(r rig) {
	chargedTo := func(uid string, targets ...string) change {
		return func(q *pb.StartRequest) {
			q.Spec.PodUid = uid
			for _, target := range targets {
				q.Binds = append(q.Binds, r.at(target))
			}
		}
	}
	r.wantCode(codes.InvalidArgument, "no UID", r.start("a", chargedTo("../a")))
	r.wantCode(codes.InvalidArgument, "two pods' places", r.start("a", chargedTo("a", "pods/a/1", "pods/b/1")))
	r.wantCode(codes.InvalidArgument, "a target and a bind", r.start("a", on(r.at("own").Target), chargedTo("a", "1")))
	r.wantCode(codes.FailedPrecondition, "no cgroup", r.start("a", chargedTo("a", "1")))
	r.equal("[]", r.list(nil))
}
