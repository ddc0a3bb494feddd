package fake

import (
	"cmp"
	"path"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "mountwarden.invalid/api/mountwardenv1"
)

type unit struct {
	*pb.Unit
	// The spec as it was sent. A Restart may have changed the one that replies show.
	sent    *pb.Spec
	secrets map[string][]byte
	stats   *pb.StatsResponse
}

func (u *unit) run() {
	u.State, u.Health = pb.State_STATE_READY, pb.Health_HEALTH_OK
	u.Run++
}

func (u *unit) crash() {
	u.State, u.Health = pb.State_STATE_FAILED, pb.Health_HEALTH_UNSPECIFIED
	if u.restarts() {
		u.State = pb.State_STATE_RESTARTING
	}
	u.LastEnding = &pb.Ending{Run: u.Run, Reason: pb.Reason_REASON_SIGNALLED, Signal: proto.Int32(9), Message: "was killed"}
}

func (u *unit) restarts() bool {
	// Kubelet decides how often a sidecar comes back.
	if u.Spec.GetSidecar() != nil {
		return true
	}
	policy := cmp.Or(u.Spec.Restart, &pb.RestartPolicy{})
	if valueOr(policy.MaxRestarts, 100) == 0 {
		return false
	}
	if policy.Mode == pb.RestartMode_RESTART_MODE_UNSPECIFIED {
		return u.Spec.GetProgram() != nil && u.Spec.Target != nil
	}
	return policy.Mode == pb.RestartMode_RESTART_MODE_ON_FAILURE
}

// isRevivedBy reports whether a start with this spec continues the failed unit, instead of replacing it.
func (u *unit) isRevivedBy(spec *pb.Spec) bool {
	hasPrograms := u.Spec.GetProgram() != nil && spec.GetProgram() != nil
	return hasPrograms && spec.Target != nil && proto.Equal(u.Spec.Target, spec.Target)
}

func (u *unit) hasEnded() bool {
	return u.State == pb.State_STATE_FAILED
}

func (u *unit) checkAnswers() error {
	if u.State != pb.State_STATE_READY {
		return status.Errorf(codes.Unavailable, "the mount of %s is down", u.Name)
	}
	return nil
}

// redacted returns the unit as replies show it, without the values of its environment variables.
func (u *unit) redacted() *pb.Unit {
	redacted := proto.CloneOf(u.Unit)
	for name := range redacted.Spec.GetProgram().GetEnv() {
		redacted.Spec.GetProgram().Env[name] = ""
	}
	return redacted
}

func (u *unit) bindIndex(target string) int {
	return slices.IndexFunc(u.Binds, func(bind *pb.Bind) bool { return path.Clean(bind.Target) == path.Clean(target) })
}

// targets returns the paths that the unit occupies. A unit that has ended keeps only its binds.
func (u *unit) targets() (targets []string) {
	if u.Target != "" && !u.hasEnded() {
		targets = append(targets, u.Target)
	}
	for _, bind := range u.Binds {
		targets = append(targets, bind.Target)
	}
	return targets
}
