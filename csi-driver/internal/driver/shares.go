// The cap on each namespace's share of the node's budget.

package driver

import (
	"context"
	"maps"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/volume"
)

type shares struct {
	sync.Mutex
	// By unit: the starts that were admitted, and that the agent may not list yet.
	inFlight map[string]claim
}

type claim struct {
	namespace string
	memory    config.Bytes
}

func claimOf(spec *pb.Spec, limits *pb.Resources) claim {
	return claim{spec.GetLabels()[volume.LabelNamespace], volume.Memory(spec, limits)}
}

// admit holds room for a start until release is called. Joining a live unit takes no more room.
func (d *Driver) admit(ctx context.Context, start *pb.StartRequest) (release func(), err error) {
	info, err := d.info(ctx)
	if err != nil {
		return nil, err
	}
	// Held from before the list, so that a start which ends meanwhile is still counted as in flight.
	d.shares.Lock()
	defer d.shares.Unlock()
	units, err := d.list(ctx)
	if err != nil {
		return nil, err
	}
	claims := map[string]claim{}
	maps.Copy(claims, d.shares.inFlight)
	for _, unit := range units {
		if hasEnded(unit) {
			continue
		}
		claims[unit.Name] = claimOf(unit.Spec, unit.Resources)
		if unit.Name == start.Name {
			if err := volume.Join(start, unit); err != nil {
				return nil, status.Error(codes.FailedPrecondition, err.Error())
			}
		}
	}

	asked, used := claimOf(start.Spec, start.Spec.Resources), config.Bytes(0)
	for _, other := range claims {
		if other.namespace == asked.namespace {
			used += other.memory
		}
	}
	percent := d.Planner.Config.NamespaceSharePercent
	share := config.Bytes(info.MemoryBudgetBytes * percent / 100)
	if _, joins := claims[start.Name]; !joins && asked.memory > 0 && used+asked.memory > share {
		return nil, status.Errorf(codes.ResourceExhausted, "the volume needs %s, but the namespace %s has %s of its %s on "+
			"this node, which is %d%% of the budget; ask for less, or have the operator raise the budget or the share",
			asked.memory, asked.namespace, used, share, percent)
	}

	if d.shares.inFlight == nil {
		d.shares.inFlight = map[string]claim{}
	}
	d.shares.inFlight[start.Name] = asked
	return func() {
		d.shares.Lock()
		defer d.shares.Unlock()
		delete(d.shares.inFlight, start.Name)
	}, nil
}
