package fake

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const (
	maxUnits = 4096
	maxBinds = 4096
)

// unitTable holds the units by name, and checks the rules that involve more than one unit.
type unitTable map[string]*unit

func (t unitTable) find(name string) (*unit, error) {
	if err := checkName("name", name); err != nil {
		return nil, err
	}
	if u, ok := t[name]; ok {
		return u, nil
	}
	return nil, status.Errorf(codes.NotFound, "there is no unit %s", name)
}

// admitted counts the units that use the budget, except the named one.
func (t unitTable) admitted(except string) (units uint32, requested uint64) {
	for name, u := range t {
		if name != except && !u.hasEnded() {
			units, requested = units+1, requested+budgetUse(u.Spec, u.Resources)
		}
	}
	return units, requested
}

func (t unitTable) checkRoom(name string, spec *pb.Spec, limits *pb.Resources, budget uint64) error {
	units, requested := t.admitted(name)
	if units >= maxUnits {
		return status.Errorf(codes.ResourceExhausted, "the node has its limit of %d units", maxUnits)
	}
	if needed, left := budgetUse(spec, limits), budget-requested; needed > left {
		return status.Errorf(codes.ResourceExhausted, "%s requests %d bytes, but %d of the budget are left", name, needed, left)
	}
	return nil
}

// checkTargetIsFree also rejects nested targets, because remounting the outer one would detach the inner one.
func (t unitTable) checkTargetIsFree(field, target string) error {
	for _, u := range t {
		for _, used := range u.targets() {
			if overlaps(used, target) {
				return invalid(field, fmt.Sprintf("%q overlaps the mount of %s on %q", target, u.Name, used))
			}
		}
	}
	return nil
}

func (t unitTable) checkBindIsFree(field, target string) error {
	for _, u := range t {
		if u.bindIndex(target) >= 0 {
			return status.Errorf(codes.AlreadyExists, "%s is bound otherwise, to %s", target, u.Name)
		}
	}
	return t.checkTargetIsFree(field, target)
}

// checkFirstBinds checks a new unit's binds against the other units, its own target, and each other.
func (t unitTable) checkFirstBinds(ownTarget string, binds []*pb.Bind) error {
	targets := []string{ownTarget}
	for _, bind := range binds {
		if err := t.checkBindIsFree("binds.target", bind.Target); err != nil {
			return err
		}
		if slices.ContainsFunc(targets, func(other string) bool { return overlaps(other, bind.Target) }) {
			return invalid("binds.target", fmt.Sprintf("%q overlaps another target of this request", bind.Target))
		}
		targets = append(targets, bind.Target)
	}
	return nil
}

func overlaps(a, b string) bool {
	a, b = path.Clean(a)+"/", path.Clean(b)+"/"
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}

func (t unitTable) bind(u *unit, field string, bind *pb.Bind) error {
	if u.hasEnded() {
		return status.Errorf(codes.FailedPrecondition, "%s has ended; start it", u.Name)
	}
	i := u.bindIndex(bind.Target)
	isRepeat := i >= 0 && proto.Equal(withPod(u.Binds[i], bind.Pod), bind)
	// The pod must get its volume while the sidecar is down, or the sidecar could never start again.
	if isRepeat && u.Spec.GetSidecar() != nil {
		return nil
	}
	if err := cmp.Or(checkMounts(u.Spec), u.checkAnswers()); err != nil {
		return err
	}
	if isRepeat {
		u.Binds[i] = withPod(bind, cmp.Or(bind.Pod, u.Binds[i].Pod))
		return nil
	}
	if len(u.Binds) == maxBinds {
		return status.Errorf(codes.ResourceExhausted, "%s has %d binds", u.Name, maxBinds)
	}
	binds := append(slices.Clone(u.Binds), bind)
	if err := cmp.Or(checkSharing(field, u.Spec, binds), t.checkBindIsFree(field, bind.Target)); err != nil {
		return err
	}
	u.Binds = binds
	return nil
}

func withPod(bind *pb.Bind, pod string) *pb.Bind {
	bind = proto.CloneOf(bind)
	bind.Pod = pod
	return bind
}

func (t unitTable) stopIfUnbound(u *unit) *pb.StopResult {
	if len(u.Binds) > 0 || !u.Spec.Stop.GetWhenUnbound() {
		return nil
	}
	return t.stop(u.Name)
}

func (t unitTable) stop(name string) *pb.StopResult {
	defer delete(t, name)
	if u, ok := t[name]; ok && u.State != pb.State_STATE_READY && len(u.Spec.Stop.GetFlushArgv()) > 0 {
		return &pb.StopResult{Outcome: pb.StopOutcome_STOP_OUTCOME_FORCED, Message: "the daemon was down, so it could not flush"}
	}
	return &pb.StopResult{Outcome: pb.StopOutcome_STOP_OUTCOME_CLEAN}
}
