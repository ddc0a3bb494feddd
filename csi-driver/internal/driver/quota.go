package driver

import (
	"context"
	"maps"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// resizeTimeout is longer than the agent waits for its sizer, so that a refusal arrives with its cause.
const resizeTimeout = 30 * time.Second

// namespaceQuota limits each namespace to a share of the node's memory budget.
type namespaceQuota struct {
	agent   agentClient
	percent uint64

	mutex sync.Mutex
	// The admitted starts and resizes that the agent may not list yet, by unit name.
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
func (q *namespaceQuota) reserve(ctx context.Context, plan *pb.StartRequest, info *pb.InfoResponse) (release func(), err error) {
	// Lock before listing. Otherwise a start that finishes meanwhile would be neither listed nor in flight.
	q.mutex.Lock()
	defer q.mutex.Unlock()
	live, err := q.liveUnits(ctx)
	if err != nil {
		return nil, err
	}
	requested := reservationOf(plan.Spec, plan.Spec.Resources)
	if unit := live[plan.Name]; unit != nil {
		if err := volume.Join(plan, unit); err != nil {
			return nil, status.Error(codes.FailedPrecondition, err.Error())
		}
	} else if err := q.checkShare(info, live, plan.Name, requested); err != nil {
		return nil, err
	}

	return q.hold(plan.Name, requested), nil
}

// resize changes a unit's limits, if its namespace has room for what they add.
func (q *namespaceQuota) resize(ctx context.Context, unit *pb.Unit, limits *pb.Resources) error {
	ctx, cancel := context.WithTimeout(ctx, resizeTimeout)
	defer cancel()
	if requested := reservationOf(unit.Spec, limits); requested.memory > volume.Memory(unit.Spec, unit.Resources) {
		release, err := q.reserveGrowth(ctx, unit.Name, requested)
		if err != nil {
			return err
		}
		defer release()
	}
	_, err := q.agent.SetLimits(ctx, &pb.SetLimitsRequest{Name: unit.Name, Resources: limits})
	return err
}

func (q *namespaceQuota) reserveGrowth(ctx context.Context, name string, requested reservation) (release func(), err error) {
	info, err := q.agent.info(ctx)
	if err != nil {
		return nil, err
	}
	q.mutex.Lock()
	defer q.mutex.Unlock()
	live, err := q.liveUnits(ctx)
	if err == nil {
		err = q.checkShare(info, live, name, requested)
	}
	if err != nil {
		return nil, err
	}
	return q.hold(name, requested), nil
}

// hold requires the mutex, which release takes by itself.
func (q *namespaceQuota) hold(name string, requested reservation) (release func()) {
	q.inFlight[name] = requested
	return func() {
		q.mutex.Lock()
		defer q.mutex.Unlock()
		delete(q.inFlight, name)
	}
}

func (q *namespaceQuota) liveUnits(ctx context.Context) (map[string]*pb.Unit, error) {
	units, err := q.agent.units(ctx)
	live := map[string]*pb.Unit{}
	for _, unit := range units {
		if !hasEnded(unit) {
			live[unit.Name] = unit
		}
	}
	return live, err
}

// checkShare checks that the named unit fits beside the other units of its namespace. It requires the mutex.
func (q *namespaceQuota) checkShare(info *pb.InfoResponse, live map[string]*pb.Unit, name string, requested reservation) error {
	reserved := maps.Clone(q.inFlight)
	for _, unit := range live {
		if listed := reservationOf(unit.Spec, unit.Resources); listed.memory >= reserved[unit.Name].memory {
			reserved[unit.Name] = listed
		}
	}
	delete(reserved, name)
	var used config.Bytes
	for _, other := range reserved {
		if other.namespace == requested.namespace {
			used += other.memory
		}
	}
	share := config.Bytes(info.MemoryBudgetBytes * q.percent / 100)
	if requested.memory > 0 && used+requested.memory > share {
		return status.Errorf(codes.ResourceExhausted, "the volume needs %s, but the namespace %s has %s of its %s on "+
			"this node, which is %d%% of the budget; ask for less, or have the operator raise the budget or the share",
			requested.memory, requested.namespace, used, share, q.percent)
	}
	return nil
}
