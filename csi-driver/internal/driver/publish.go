// Publishing a volume, for the first time and again, and unpublishing it.

package driver

import (
	"context"
	"log/slog"
	"path"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// Longer than the agent's default start timeout, whose error has the daemon's last lines. A start that
// takes longer goes on, and kubelet's next call joins it.
const startTimeout = 2 * time.Minute

func (d *Driver) NodePublishVolume(ctx context.Context, from *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	r, err := volume.Parse(from)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	unlock, err := d.targets.lock(ctx, r.Bind.Target)
	if err != nil {
		return nil, err
	}
	defer unlock()

	receipt, wasPublished := d.receipts.read(r.Bind.Target)
	unit, err := d.unitAt(ctx, r.Bind.Target)
	switch {
	case err != nil:
	case unit == nil || hasEnded(unit) || unit.State == pb.State_STATE_STARTING:
		if wasPublished = false; unit == nil {
			d.receipts.revoke(r.Bind.Target)
		}
		err = d.start(ctx, r, unit)
	default:
		err = d.republish(ctx, r, unit)
	}

	if code := status.Code(err); wasPublished && receipt.ReadOnly == r.Bind.ReadOnly &&
		(code == codes.Unavailable || code == codes.DeadlineExceeded) {
		// The mount needs no agent, and a daemon that is down is being restarted.
		slog.Warn("a published volume could not be checked", "volume", r.ID, "error", err)
		return &csi.NodePublishVolumeResponse{}, nil
	}
	if err != nil {
		slog.Warn("cannot publish", "volume", r.ID, "namespace", r.Pod.Namespace, "pod", r.Pod.Name, "error", err)
		return nil, d.forKubelet(err, r.Bind.Target)
	}
	if !wasPublished {
		d.receipts.write(r)
		slog.Info("published", "volume", r.ID, "namespace", r.Pod.Namespace, "pod", r.Pod.Name)
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

// forKubelet chooses the code of a failed publish. After most codes kubelet deletes its own record of
// the volume. If the pod has had the volume, as before a reboot, it can then never be unpublished.
func (d *Driver) forKubelet(err error, target string) error {
	switch code := status.Code(err); code {
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted:
		return err
	case codes.AlreadyExists:
		// CSI requires it. The target is mounted, and so kubelet keeps its record.
		return err
	default:
		// A daemon that ends at its start has most likely found its store down.
		if code == codes.Internal || d.receipts.wasEverPublished(target) {
			return status.Error(codes.Unavailable, status.Convert(err).Message())
		}
		return err
	}
}

// republish leaves the unit's spec alone, so that no change of its profile can fail a live volume.
func (d *Driver) republish(ctx context.Context, r *volume.Request, unit *pb.Unit) error {
	// First, because a daemon may be down for want of them.
	secrets, err := d.Planner.Rotation(r, unit)
	if len(secrets) > 0 {
		_, err = d.Agent.SetSecrets(ctx, &pb.SetSecretsRequest{Name: unit.Name, Secrets: secrets})
	}
	if err != nil {
		slog.Warn("the daemon keeps its old credentials", "volume", r.ID, "unit", unit.Name, "error", err)
	}
	// A bind is listed before it is made, so only this proves it.
	_, err = d.Agent.Bind(ctx, &pb.BindRequest{Name: unit.Name, Bind: r.Bind})
	return err
}

// start makes or joins a unit. known is one that has the target already, but is not running.
func (d *Driver) start(ctx context.Context, r *volume.Request, known *pb.Unit) error {
	start, err := d.Planner.Plan(r)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	if !d.prepared.Load() {
		return status.Error(codes.Unavailable, "the driver is still sending its runtimes to the agent; kubelet will retry")
	}
	if known != nil {
		// Only a new run of that very unit repairs the pods that hold its dead mount.
		start.Name = known.Name
	}
	unlock, err := d.units.lock(ctx, start.Name)
	if err != nil {
		return err
	}
	defer unlock()
	release, err := d.admit(ctx, start)
	if err != nil {
		return err
	}
	defer release()

	// The agent goes on when kubelet gives up, so the locks and the clean-up must too.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), startTimeout)
	defer cancel()
	_, err = d.Agent.Start(ctx, start)
	if status.Code(err) == codes.AlreadyExists && start.Spec.GetProgram() != nil {
		// A daemon's name stands for its spec, so an older agent has stored that without the fields it did not know.
		_, err = d.Agent.Bind(ctx, &pb.BindRequest{Name: start.Name, Bind: r.Bind})
	}
	if err != nil {
		d.removeIfAbandoned(ctx, start.Name)
	}
	return err
}

// removeIfAbandoned drops the record of a start that failed. A failed unit that still has binds
// stays: its dead mount keeps pods' writes off the node's disk. The caller holds the unit's lock.
func (d *Driver) removeIfAbandoned(ctx context.Context, name string) {
	reply, err := d.Agent.Get(ctx, &pb.GetRequest{Name: name})
	if err == nil && isAbandoned(reply.Unit) {
		_, err = d.Agent.Stop(ctx, &pb.StopRequest{Name: name})
	}
	if err != nil && status.Code(err) != codes.NotFound {
		slog.Warn("cannot clean up after a failed start", "unit", name, "error", err)
	}
}

func isAbandoned(unit *pb.Unit) bool {
	return hasEnded(unit) && len(unit.Binds) == 0
}

// sweep is for the starts whose failure the driver did not see, because it or the agent was replaced.
func (d *Driver) sweep(ctx context.Context) error {
	units, err := d.list(ctx)
	for _, unit := range units {
		if !isAbandoned(unit) {
			continue
		}
		if unlock, _ := d.units.tryLock(unit.Name); unlock != nil {
			d.removeIfAbandoned(ctx, unit.Name)
			unlock()
		}
	}
	return err
}

// NodeUnpublishVolume returns only when the last pod's flush is over: nothing waits for a node after that.
func (d *Driver) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if err := volume.CheckPlace(r.VolumeId, r.TargetPath); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	target := path.Clean(r.TargetPath)
	unlock, err := d.targets.lock(ctx, target)
	if err != nil {
		return nil, err
	}
	defer unlock()

	receipt, hasReceipt := d.receipts.revoke(target)
	reply, err := d.Agent.Unbind(ctx, &pb.UnbindRequest{Target: target})
	if err != nil {
		slog.Warn("cannot unpublish yet", "volume", r.VolumeId, "error", err)
		return nil, err
	}
	// A retry could not mend it, so it is no error.
	if result := reply.StopResult; result.GetOutcome() == pb.StopOutcome_STOP_OUTCOME_FORCED {
		slog.Error("the stop was forced, so an upload may have been cut short", "volume", r.VolumeId, "why", result.Message)
		if hasReceipt {
			d.raise(context.WithoutCancel(ctx), receipt, forcedStop(result, time.Now()))
		}
	}
	d.receipts.remove(target)
	if !hasReceipt {
		// Its failure changes nothing about this volume, and the next sweep catches up.
		_ = d.sweep(ctx)
	}
	slog.Info("unpublished", "volume", r.VolumeId, "target", target)
	return &csi.NodeUnpublishVolumeResponse{}, nil
}
