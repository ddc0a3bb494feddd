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

// namespaceQuota limits each namespace to a share of the node's memory budget.
type namespaceQuota struct {
	agent   agentClient
	percent uint64

	mutex sync.Mutex
	// The admitted starts that the agent may not list yet, by unit name.
	inFlight map[string]reservation
}

type reservation struct {
	namespace string
	memory    config.Bytes
}

func newNamespaceQuota(agent agentClient, percent uint64) *namespaceQuota {
	return &namespaceQuota{agent: agent, percent: percent, inFlight: map[string]reservation{}}
}

func reservationOf(spec *pb.Spec, limits *pb.Resources) reservation {
	return reservation{spec.GetLabels()[volume.LabelNamespace], volume.Memory(spec, limits)}
}

// reserve holds memory for a start until release is called. A plan that joins a live unit needs no memory, and is
// adjusted to match that unit.
func (q *namespaceQuota) reserve(ctx context.Context, plan *pb.StartRequest) (release func(), err error) {
	info, err := q.agent.info(ctx)
	if err != nil {
		return nil, err
	}
	// Lock before listing. Otherwise a start that finishes meanwhile would be neither listed nor in flight.
	q.mutex.Lock()
	defer q.mutex.Unlock()
	units, err := q.agent.units(ctx)
	if err != nil {
		return nil, err
	}
	reserved := maps.Clone(q.inFlight)
	for _, unit := range units {
		if hasEnded(unit) {
			continue
		}
		reserved[unit.Name] = reservationOf(unit.Spec, unit.Resources)
		if unit.Name == plan.Name {
			if err := volume.Join(plan, unit); err != nil {
				return nil, status.Error(codes.FailedPrecondition, err.Error())
			}
		}
	}

	requested := reservationOf(plan.Spec, plan.Spec.Resources)
	var used config.Bytes
	for _, other := range reserved {
		if other.namespace == requested.namespace {
			used += other.memory
		}
	}
	share := config.Bytes(info.MemoryBudgetBytes * q.percent / 100)
	if _, joins := reserved[plan.Name]; !joins && requested.memory > 0 && used+requested.memory > share {
		return nil, status.Errorf(codes.ResourceExhausted, "the volume needs %s, but the namespace %s has %s of its %s on "+
			"this node, which is %d%% of the budget; ask for less, or have the operator raise the budget or the share",
			requested.memory, requested.namespace, used, share, q.percent)
	}

	q.inFlight[plan.Name] = requested
	return func() {
		q.mutex.Lock()
		defer q.mutex.Unlock()
		delete(q.inFlight, plan.Name)
	}, nil
}
