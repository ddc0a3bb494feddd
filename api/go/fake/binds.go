// The calls that show a unit's mount at further targets.

package fake

import (
	"cmp"
	"context"
	"path"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const maxBinds = 4096

func (u *unit) bindIndex(target string) int {
	return slices.IndexFunc(u.Binds, func(bind *pb.Bind) bool { return path.Clean(bind.Target) == path.Clean(target) })
}

// holder returns the unit whose mount shows at a target, or nil.
func (n *node) holder(target string) *unit {
	for _, u := range n.units {
		if u.Target == path.Clean(target) || u.bindIndex(target) >= 0 {
			return u
		}
	}
	return nil
}

func (n *node) Bind(_ context.Context, request *pb.BindRequest) (*pb.BindResponse, error) {
	if err := n.checkBind("bind", request.Bind); err != nil {
		return nil, err
	}
	u, err := n.find(request.Name)
	if err != nil {
		return nil, err
	}
	return &pb.BindResponse{}, n.bind(u, request.Bind)
}

func (n *node) bind(u *unit, bind *pb.Bind) error {
	if u.hasEnded() {
		return status.Errorf(codes.FailedPrecondition, "%s has ended; start it", u.Name)
	}
	if err := cmp.Or(checkMounts(u.Spec), u.checkAnswers()); err != nil {
		return err
	}
	if i := u.bindIndex(bind.Target); i >= 0 && proto.Equal(u.Binds[i], bind) {
		return nil
	}
	if err := checkSharing("bind.target", u.Spec, append(slices.Clone(u.Binds), bind)); err != nil {
		return err
	}
	if other := n.holder(bind.Target); other != nil {
		return status.Errorf(codes.AlreadyExists, "%s is bound otherwise, to %s", bind.Target, other.Name)
	}
	if len(u.Binds) == maxBinds {
		return status.Errorf(codes.ResourceExhausted, "%s has %d binds", u.Name, maxBinds)
	}
	u.Binds = append(u.Binds, bind)
	return nil
}

func (n *node) Unbind(_ context.Context, request *pb.UnbindRequest) (*pb.UnbindResponse, error) {
	if err := checkAbsolute("target", request.Target); err != nil {
		return nil, err
	}
	for _, u := range n.units {
		if i := u.bindIndex(request.Target); i >= 0 {
			u.Binds = slices.Delete(u.Binds, i, i+1)
			return &pb.UnbindResponse{StopResult: n.stopIfUnbound(u)}, nil
		}
	}
	return &pb.UnbindResponse{}, nil
}

func (n *node) stopIfUnbound(u *unit) *pb.StopResult {
	if len(u.Binds) > 0 || !u.Spec.Stop.GetWhenUnbound() {
		return nil
	}
	return n.stop(u.Name)
}
