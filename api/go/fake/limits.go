// Limits, their defaults, and the node's budget.

package fake

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const (
	maxUnits      = 4096
	sidecarMemory = 8 << 20
)

func valueOr[T any](value *T, otherwise T) T {
	return *cmp.Or(value, &otherwise)
}

func withDefaults(asked *pb.Resources) *pb.Resources {
	asked = cmp.Or(asked, &pb.Resources{})
	request := cmp.Or(asked.MemoryRequestBytes, asked.MemoryLimitBytes, proto.Uint64(8<<20))
	limits := &pb.Resources{
		MemoryRequestBytes: request,
		MemoryLimitBytes:   proto.Uint64(max(*request, 2<<30)),
		SwapLimitBytes:     proto.Uint64(0),
		CpuRequestMillis:   cmp.Or(asked.CpuLimitMillis, proto.Uint64(100)),
		PidsLimit:          proto.Uint64(4096),
		OpenFilesLimit:     proto.Uint64(65536),
	}
	proto.Merge(limits, asked)
	return limits
}

// share is what a unit takes of the budget.
func share(spec *pb.Spec, limits *pb.Resources) uint64 {
	if spec.GetSidecar() != nil {
		return sidecarMemory
	}
	return limits.GetMemoryRequestBytes()
}

// admitted counts the units that hold a share of the budget, leaving one out.
func (n *node) admitted(except string) (units uint32, requested uint64) {
	for name, u := range n.units {
		if name != except && !u.hasEnded() {
			units, requested = units+1, requested+share(u.Spec, u.Resources)
		}
	}
	return units, requested
}

func (n *node) checkRoom(name string, spec *pb.Spec, limits *pb.Resources) error {
	units, requested := n.admitted(name)
	if units >= maxUnits {
		return status.Errorf(codes.ResourceExhausted, "the node has its limit of %d units", maxUnits)
	}
	if asked, left := share(spec, limits), n.MemoryBudget-requested; asked > left {
		return status.Errorf(codes.ResourceExhausted, "%s requests %d bytes, but %d of the budget are left", name, asked, left)
	}
	return nil
}

func (n *node) SetLimits(_ context.Context, request *pb.SetLimitsRequest) (*pb.SetLimitsResponse, error) {
	u, err := n.find(request.Name)
	switch {
	case err != nil:
		return nil, err
	case u.Spec.GetProgram() == nil:
		return nil, invalid("name", u.Name+" has no program to limit")
	case u.hasEnded():
		return nil, status.Errorf(codes.FailedPrecondition, "%s has ended; start it", u.Name)
	}
	asked, limits := cmp.Or(request.Resources, &pb.Resources{}), proto.CloneOf(u.Resources)
	if limits.GetMemoryRequestBytes() == limits.GetMemoryLimitBytes() {
		limits.MemoryRequestBytes = cmp.Or(asked.MemoryLimitBytes, limits.MemoryRequestBytes)
	}
	if limits.CpuLimitMillis != nil && limits.GetCpuRequestMillis() == *limits.CpuLimitMillis {
		limits.CpuRequestMillis = cmp.Or(asked.CpuLimitMillis, limits.CpuRequestMillis)
	}
	proto.Merge(limits, asked)
	if err := cmp.Or(checkResources("resources", limits), n.checkRoom(u.Name, u.Spec, limits)); err != nil {
		return nil, err
	}
	u.Resources = limits
	return &pb.SetLimitsResponse{Unit: u.shown()}, nil
}

func (n *node) Info(context.Context, *pb.InfoRequest) (*pb.InfoResponse, error) {
	units, requested := n.admitted("")
	return &pb.InfoResponse{
		Version:              "fake",
		Owner:                owner,
		MountRoots:           n.MountRoots,
		MemoryBudgetBytes:    n.MemoryBudget,
		MemoryRequestedBytes: requested,
		Units:                units,
		MaxUnits:             maxUnits,
		MemoryLeftBytes:      n.MemoryBudget - requested,
		UnitsLeft:            maxUnits - units,
		Defaults:             withDefaults(nil),
	}, nil
}
