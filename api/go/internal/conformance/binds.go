// The cases about one mount at many targets.

package conformance

import (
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
	r.shows("1", len(r.get("a").Binds))

	readOnly, escaping := r.at("1"), r.at("2")
	readOnly.ReadOnly, escaping.Subpath = true, "../up"
	r.is(codes.AlreadyExists, "other flags", r.bind("a", readOnly))
	r.is(codes.AlreadyExists, "another unit", r.bind("b", r.at("1")))
	r.is(codes.InvalidArgument, "no bind", r.bind("a", nil))
	r.is(codes.InvalidArgument, "a relative target", r.bind("a", &pb.Bind{Target: "relative"}))
	r.is(codes.InvalidArgument, "a subpath that leads out", r.bind("a", escaping))
	r.is(codes.PermissionDenied, "outside the roots", r.bind("a", &pb.Bind{Target: "/var/outside", Create: true}))
	r.is(codes.InvalidArgument, "Unbind", errorOf(r.Client.Unbind(r.Context(), &pb.UnbindRequest{Target: "relative"})))

	r.shows("<nil> <nil>", r.unbind("1"), r.unbind("1"))
	r.shows("0", len(r.get("a").Binds))
	r.ok(r.bind("b", r.at("1")))
	r.stop("b")
	r.ok(r.bind("a", r.at("1")))
}

func sharedUnit(r rig) {
	r.ok(r.start("a", sharedAt(r.at("1"))))
	r.ok(r.start("a", sharedAt(r.at("2"))))
	unit := r.get("a")
	r.shows("1 2", unit.Run, len(unit.Binds))
	r.shows("<nil> [a]", r.unbind("1"), r.list(nil))
	r.shows("STOP_OUTCOME_CLEAN []", r.unbind("2").GetOutcome(), r.list(nil))
}

// Otherwise no unbind would ever stop the unit.
func firstBindFails(r rig) {
	r.ok(r.start("a", sharedAt(r.at("1"))))
	r.is(codes.AlreadyExists, "a target in use", r.start("b", sharedAt(r.at("1"))))
	r.is(codes.PermissionDenied, "outside the roots", r.start("c", sharedAt(&pb.Bind{Target: "/var/outside", Create: true})))
	r.shows("[a]", r.list(nil))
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
	r.is(codes.InvalidArgument, "no UID", r.start("a", chargedTo("../a")))
	r.is(codes.InvalidArgument, "two pods' places", r.start("a", chargedTo("a", "pods/a/1", "pods/b/1")))
	r.is(codes.InvalidArgument, "a target and a bind", r.start("a", on(r.at("own").Target), chargedTo("a", "1")))
	r.is(codes.FailedPrecondition, "no cgroup", r.start("a", chargedTo("a", "1")))
	r.shows("[]", r.list(nil))
}
