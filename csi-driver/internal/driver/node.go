package driver

import (
	"cmp"
	"context"
	"log/slog"
	"path"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// nodeService is CSI's node service.
type nodeService struct {
	csi.UnimplementedNodeServer
	nodeName        string
	memoryPerVolume config.Bytes
	memoryCeiling   config.Bytes

	agent    agentClient
	planner  *volume.Planner
	starter  *unitStarter
	receipts receiptStore
	events   *eventReporter
	memory   *claimMemory
	// The last answer of NodeGetInfo.
	lastInfo atomic.Pointer[csi.NodeGetInfoResponse]
	// A call locks its target before the starter locks a unit.
	targetLocks keyedMutex
}

func newNodeService(options Options, starter *unitStarter, receipts receiptStore, events *eventReporter) *nodeService {
	planner := volume.NewPlanner(options.Config, options.Node, options.ClusterResolvConf)
	return &nodeService{
		nodeName:        options.Node,
		memoryPerVolume: options.Config.MemoryPerVolume,
		memoryCeiling:   options.MemoryCeiling,
		agent:           agentClient{options.Agent},
		planner:         planner,
		starter:         starter,
		receipts:        receipts,
		events:          events,
		memory:          &claimMemory{api: options.apiIf(options.ClaimAnnotations), planner: planner, quota: starter.quota, events: events},
	}
}

func (n *nodeService) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_VOLUME_CONDITION,
		// Kubelet then passes on the pod's fsGroup, instead of running chown on every object of a bucket.
		csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP,
	} {
		rpc := &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}}
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{Type: rpc})
	}
	return reply, nil
}

// NodeGetInfo repeats its last answer while the agent is down. An error would make kubelet unregister the driver.
func (n *nodeService) NodeGetInfo(ctx context.Context, _ *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	reply, err := n.nodeInfo(ctx)
	if err == nil {
		n.lastInfo.Store(reply)
	} else if last := n.lastInfo.Load(); last != nil {
		return last, nil
	}
	return reply, err
}

func (n *nodeService) nodeInfo(ctx context.Context) (*csi.NodeGetInfoResponse, error) {
	info, err := n.agent.info(ctx)
	if err != nil {
		return nil, err
	}
	budget := cmp.Or(uint64(n.memoryCeiling), info.MemoryBudgetBytes)
	limit := min(budget/uint64(n.memoryPerVolume), uint64(info.MaxUnits))
	// 0 would mean no limit.
	return &csi.NodeGetInfoResponse{NodeId: n.nodeName, MaxVolumesPerNode: int64(max(limit, 1))}, nil
}

func (n *nodeService) NodePublishVolume(ctx context.Context, from *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	r, err := volume.Parse(from)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	unlock, err := n.targetLocks.lock(ctx, r.Bind.Target)
	if err != nil {
		return nil, err
	}
	defer unlock()

	old, wasPublished := n.receipts.read(r.Bind.Target)
	next := receipt{Volume: r.ID, Pod: r.Pod, ReadOnly: r.Bind.ReadOnly, Inline: r.IsInline(), Claim: old.Claim}
	unit, err := n.agent.unitAt(ctx, r.Bind.Target)
	switch {
	case err != nil:
	case unit == nil:
		wasPublished = false
		revoked, _ := n.receipts.revoke(r.Bind.Target)
		next.Claim = revoked.Claim
		err = n.start(ctx, r, &next, nil)
	case hasEnded(unit) || unit.State == pb.State_STATE_STARTING:
		wasPublished = false
		err = n.start(ctx, r, &next, unit)
	default:
		// Resize first, because the daemon may be down for lack of memory.
		n.memory.follow(ctx, r, &next, unit)
		if wasPublished && (next.Claim != old.Claim || next.Inline != old.Inline) {
			old.Claim, old.Inline = next.Claim, next.Inline
			n.receipts.write(r.Bind.Target, old)
		}
		err = n.republish(ctx, r, unit)
	}

	isTemporary := status.Code(err) == codes.Unavailable || status.Code(err) == codes.DeadlineExceeded
	if isTemporary && wasPublished && old.ReadOnly == r.Bind.ReadOnly {
		// If the agent is down, the mount still works. If the daemon is down, the agent is restarting it.
		slog.Warn("a published volume could not be checked", "volume", r.ID, "error", err)
		return &csi.NodePublishVolumeResponse{}, nil
	}
	if err != nil {
		slog.Warn("cannot publish", "volume", r.ID, "namespace", r.Pod.Namespace, "pod", r.Pod.Name, "error", err)
		return nil, n.publishError(err, r.Bind.Target)
	}
	if !wasPublished {
		next.Time = time.Now()
		n.receipts.write(r.Bind.Target, next)
		slog.Info("published", "volume", r.ID, "namespace", r.Pod.Namespace, "pod", r.Pod.Name)
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

// start plans a volume and starts its unit. existing is the unit that has the target but is not running, or nil.
func (n *nodeService) start(ctx context.Context, r *volume.Request, known *receipt, existing *pb.Unit) error {
	info, err := n.agent.info(ctx)
	if err != nil {
		return err
	}
	n.memory.follow(ctx, r, known, nil)
	r.ClaimMemory = known.Claim.Memory
	plan, err := n.planner.Plan(r, info)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	if existing != nil {
		// Only a new run of the same unit repairs the pods that hold its dead mount.
		plan.Name = existing.Name
	}
	return n.starter.start(ctx, plan, info)
}

// republish does not plan the volume again, so a changed profile cannot fail a live volume.
func (n *nodeService) republish(ctx context.Context, r *volume.Request, unit *pb.Unit) error {
	// Rotate first, because the daemon may be down due to expired credentials.
	secrets, err := n.planner.Rotation(r, unit)
	if len(secrets) > 0 {
		_, err = n.agent.SetSecrets(ctx, &pb.SetSecretsRequest{Name: unit.Name, Secrets: secrets})
	}
	if err != nil {
		slog.Warn("the daemon keeps its old credentials", "volume", r.ID, "unit", unit.Name, "error", err)
	}
	// The agent lists a bind before it is mounted. Only a successful Bind proves the mount.
	_, err = n.agent.Bind(ctx, &pb.BindRequest{Name: unit.Name, Bind: r.Bind})
	return err
}

// publishError chooses the code of a failed publish. After most codes, kubelet deletes its record of the volume.
// A volume that was published earlier, such as before a reboot, could then never be unpublished.
func (n *nodeService) publishError(err error, target string) error {
	switch code := status.Code(err); code {
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted:
		return err
	case codes.AlreadyExists:
		// CSI requires this code. The target is mounted, so kubelet keeps its record.
		return err
	default:
		// INTERNAL means that the daemon exited at its start, most likely because its store is down.
		if code == codes.Internal || n.receipts.wasEverPublished(target) {
			return status.Error(codes.Unavailable, status.Convert(err).Message())
		}
		return err
	}
}

// NodeUnpublishVolume waits for the last pod's flush, because the node may be shut down as soon as it returns.
func (n *nodeService) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if err := volume.CheckIDAndPath(r.VolumeId, r.TargetPath); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	target := path.Clean(r.TargetPath)
	unlock, err := n.targetLocks.lock(ctx, target)
	if err != nil {
		return nil, err
	}
	defer unlock()

	receipt, hasReceipt := n.receipts.revoke(target)
	reply, err := n.agent.Unbind(ctx, &pb.UnbindRequest{Target: target})
	if err != nil {
		slog.Warn("cannot unpublish yet", "volume", r.VolumeId, "error", err)
		return nil, err
	}
	// A retry cannot undo a forced stop, so it is reported but not returned as an error.
	if result := reply.StopResult; result.GetOutcome() == pb.StopOutcome_STOP_OUTCOME_FORCED {
		slog.Error("the stop was forced, so an upload may have been cut short", "volume", r.VolumeId, "why", result.Message)
		if hasReceipt {
			n.events.report(context.WithoutCancel(ctx), receipt, forcedStop(result, time.Now()))
		}
	}
	n.receipts.remove(target)
	if !hasReceipt {
		// The publish may have failed and left a unit. An error here does not affect this volume.
		_ = n.starter.removeAbandoned(ctx)
	}
	slog.Info("unpublished", "volume", r.VolumeId, "target", target)
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

func (n *nodeService) NodeGetVolumeStats(ctx context.Context, r *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	if r.VolumeId != "" && r.VolumePath != "" && !path.IsAbs(r.VolumePath) {
		// CSI counts this as a path at which the volume does not exist.
		return nil, status.Errorf(codes.NotFound, "%.256q is not published at %.256q, which is not absolute", r.VolumeId, r.VolumePath)
	}
	if err := volume.CheckIDAndPath(r.VolumeId, r.VolumePath); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	unit, err := n.agent.unitAt(ctx, path.Clean(r.VolumePath))
	if err != nil {
		return nil, err
	}
	if unit == nil {
		return nil, status.Errorf(codes.NotFound, "%s is not published at %s", r.VolumeId, r.VolumePath)
	}
	switch stats, err := n.agent.Stats(ctx, &pb.StatsRequest{Name: unit.Name}); status.Code(err) {
	case codes.OK:
		return &csi.NodeGetVolumeStatsResponse{Usage: volumeUsage(stats), VolumeCondition: volumeCondition(unit, "")}, nil
	case codes.Unavailable:
		return &csi.NodeGetVolumeStatsResponse{
			// Older kubelets discard a reply that has no usage, including its condition.
			Usage:           []*csi.VolumeUsage{usage(csi.VolumeUsage_BYTES, 0, 0, 0)},
			VolumeCondition: volumeCondition(unit, status.Convert(err).Message()),
		}, nil
	default:
		return nil, err
	}
}
