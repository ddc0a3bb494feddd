// Resource limits and their defaults.

package fake

import (
	"cmp"

	"google.golang.org/protobuf/proto"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const sidecarMemory = 8 << 20

func valueOr[T any](value *T, fallback T) T {
	return *cmp.Or(value, &fallback)
}

func withDefaults(requested *pb.Resources) *pb.Resources {
	requested = cmp.Or(requested, &pb.Resources{})
	request := cmp.Or(requested.MemoryRequestBytes, requested.MemoryLimitBytes, proto.Uint64(8<<20))
	limits := &pb.Resources{
		MemoryRequestBytes: request,
		MemoryLimitBytes:   proto.Uint64(max(*request, 2<<30)),
		SwapLimitBytes:     proto.Uint64(0),
		CpuRequestMillis:   cmp.Or(requested.CpuLimitMillis, proto.Uint64(100)),
		PidsLimit:          proto.Uint64(4096),
		OpenFilesLimit:     proto.Uint64(65536),
	}
	proto.Merge(limits, requested)
	return limits
}

// budgetUse returns how much of the memory budget a unit uses.
func budgetUse(spec *pb.Spec, limits *pb.Resources) uint64 {
	if spec.GetSidecar() != nil {
		return sidecarMemory
	}
	return limits.GetMemoryRequestBytes()
}
