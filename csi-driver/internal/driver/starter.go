package driver

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// startTimeout is longer than the agent's default, because the agent's error includes the daemon's last output.
// A slower start continues in the agent, and kubelet's next call joins it.
const startTimeout = 2 * time.Minute

// unitStarter starts units, and removes those whose start failed.
type unitStarter struct {
	agent     agentClient
	runtimes  *runtimeImporter
	quota     *namespaceQuota
	unitLocks keyedMutex
}

func newUnitStarter(agent agentClient, runtimes *runtimeImporter, quota *namespaceQuota) *unitStarter {
	return &unitStarter{agent: agent, runtimes: runtimes, quota: quota}
}

// start starts or joins a unit. The plan has exactly one bind.
func (s *unitStarter) start(ctx context.Context, plan *pb.StartRequest, info *pb.InfoResponse) error {
	if !s.runtimes.hasImported() {
		return status.Error(codes.Unavailable, "the driver is still sending its runtimes to the agent; kubelet will retry")
	}
	unlock, err := s.unitLocks.lock(ctx, plan.Name)
	if err != nil {
		return err
	}
	defer unlock()
	release, err := s.quota.reserve(ctx, plan, info)
	if err != nil {
		return err
	}
	defer release()

	// The agent continues when kubelet gives up. So keep the locks, and clean up afterwards.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), startTimeout)
	defer cancel()
	_, err = s.agent.Start(ctx, plan)
	if status.Code(err) == codes.AlreadyExists && plan.Spec.GetProgram() != nil {
		// A daemon's name is a hash of its spec. The specs differ only because an older agent dropped unknown fields, or
		// the claim's annotation has changed.
		_, err = s.agent.Bind(ctx, &pb.BindRequest{Name: plan.Name, Bind: plan.Binds[0]})
	}
	if err != nil {
		s.removeIfAbandoned(ctx, plan.Name)
	}
	return err
}

// removeAbandoned cleans up after failed starts that the driver missed, because it or the agent was restarted.
func (s *unitStarter) removeAbandoned(ctx context.Context) error {
	units, err := s.agent.units(ctx)
	for _, unit := range units {
		if !isAbandoned(unit) {
			continue
		}
		if unlock, _ := s.unitLocks.tryLock(unit.Name); unlock != nil {
			s.removeIfAbandoned(ctx, unit.Name)
			unlock()
		}
	}
	return err
}

// removeIfAbandoned requires the unit's lock.
func (s *unitStarter) removeIfAbandoned(ctx context.Context, name string) {
	reply, err := s.agent.Get(ctx, &pb.GetRequest{Name: name})
	if err == nil && isAbandoned(reply.Unit) {
		_, err = s.agent.Stop(ctx, &pb.StopRequest{Name: name})
	}
	if err != nil && status.Code(err) != codes.NotFound {
		slog.Warn("cannot clean up after a failed start", "unit", name, "error", err)
	}
}

// isAbandoned is false for a failed unit that has binds. Its dead mount keeps pods from writing to the node's disk.
func isAbandoned(unit *pb.Unit) bool {
	return hasEnded(unit) && len(unit.Binds) == 0
}
