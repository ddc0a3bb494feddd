package driver

import (
	"context"
	"slices"
	"time"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// The agent answers List and Info from memory. If it takes longer than this, it counts as down.
const lookupTimeout = 15 * time.Second

// agentClient adds the driver's lookups to the agent's client.
type agentClient struct {
	*mountwarden.Client
}

func (a agentClient) info(ctx context.Context) (*pb.InfoResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	return a.Info(ctx, &pb.InfoRequest{})
}

// units returns the units that this driver started.
func (a agentClient) units(ctx context.Context) ([]*pb.Unit, error) {
	return a.list(ctx, "")
}

// unitAt returns the unit that has a bind at a target, or nil.
func (a agentClient) unitAt(ctx context.Context, target string) (*pb.Unit, error) {
	units, err := a.list(ctx, target)
	// An agent of release 0.1.0 ignores the target, and returns all units.
	for _, unit := range units {
		if slices.ContainsFunc(unit.Binds, func(bind *pb.Bind) bool { return bind.Target == target }) {
			return unit, nil
		}
	}
	return nil, err
}

func (a agentClient) list(ctx context.Context, target string) ([]*pb.Unit, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	labels := map[string]string{volume.LabelDriver: volume.DriverName}
	reply, err := a.List(ctx, &pb.ListRequest{Labels: labels, Target: target, OmitUsage: true})
	return reply.GetUnits(), err
}

func hasEnded(unit *pb.Unit) bool {
	return unit.GetState() == pb.State_STATE_FAILED || unit.GetState() == pb.State_STATE_EXITED
}
