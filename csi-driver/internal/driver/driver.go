// Package driver is the CSI node plugin. It mounts nothing and counts nothing: the agent does both.
package driver

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/kube"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// Options are a driver's surroundings.
type Options struct {
	Agent   *mountwarden.Client
	Planner *volume.Planner
	Version string
	// BootID changes when the node restarts, and so loses its mounts.
	BootID string
	// RuntimeDir has the archives that profiles name as their runtime.
	RuntimeDir string
	// PluginDir and RegistryDir are kubelet's folders as the driver sees them.
	PluginDir, RegistryDir string
	// HostPluginDir is PluginDir as kubelet sees it.
	HostPluginDir string

	// API is needed only for the two settings after it.
	API          *kube.Client
	Events       bool
	StartupTaint string
}

// Driver serves CSI's identity and node services.
type Driver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedNodeServer
	Options

	// The agent has answered, and has the runtimes.
	prepared   atomic.Bool
	registered atomic.Bool
	receipts   receipts
	shares     shares
	// A target is locked before a unit.
	targets, units locks
}

// The agent answers List and Info from memory, so one that takes longer counts as down.
const lookupTimeout = 15 * time.Second

// New returns a driver that does nothing before [Driver.Run].
func New(options Options) *Driver {
	return &Driver{Options: options, receipts: newReceipts(options.PluginDir, options.BootID)}
}

// Probes serves /livez and /readyz. Neither asks the agent: restarting the driver would not bring that back.
func (d *Driver) Probes() http.Handler {
	probes := http.NewServeMux()
	probes.HandleFunc("GET /livez", func(http.ResponseWriter, *http.Request) {})
	probes.HandleFunc("GET /readyz", func(reply http.ResponseWriter, _ *http.Request) {
		if !d.registered.Load() {
			http.Error(reply, "not registered with kubelet; see the log", http.StatusServiceUnavailable)
		}
	})
	return probes
}

func (d *Driver) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: volume.DriverName, VendorVersion: d.Version}, nil
}

func (d *Driver) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

func (d *Driver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(d.prepared.Load())}, nil
}

func (d *Driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_VOLUME_CONDITION,
		// With it kubelet hands over the pod's fsGroup, and does not chown every object of a bucket.
		csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP,
	} {
		rpc := &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}}
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{Type: rpc})
	}
	return reply, nil
}

func (d *Driver) NodeGetInfo(ctx context.Context, _ *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	info, err := d.info(ctx)
	if err != nil {
		return nil, err
	}
	fit := min(info.MemoryBudgetBytes/uint64(d.Planner.Config.MemoryPerVolume), uint64(info.MaxUnits))
	// 0 would mean no limit.
	return &csi.NodeGetInfoResponse{NodeId: d.Planner.Node, MaxVolumesPerNode: int64(max(fit, 1))}, nil
}

func (d *Driver) info(ctx context.Context) (*pb.InfoResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	return d.Agent.Info(ctx, &pb.InfoRequest{})
}

// list returns the driver's own units.
func (d *Driver) list(ctx context.Context) ([]*pb.Unit, error) {
	return d.listAt(ctx, "")
}

// listAt returns those at one target. An agent of release 0.1.0 returns them all.
func (d *Driver) listAt(ctx context.Context, target string) ([]*pb.Unit, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	ours := map[string]string{volume.LabelDriver: volume.DriverName}
	reply, err := d.Agent.List(ctx, &pb.ListRequest{Labels: ours, Target: target, OmitUsage: true})
	return reply.GetUnits(), err
}

// unitAt returns the unit that has a bind at a target, or nil.
func (d *Driver) unitAt(ctx context.Context, target string) (*pb.Unit, error) {
	units, err := d.listAt(ctx, target)
	for _, unit := range units {
		if slices.ContainsFunc(unit.Binds, func(bind *pb.Bind) bool { return bind.Target == target }) {
			return unit, nil
		}
	}
	return nil, err
}

func hasEnded(unit *pb.Unit) bool {
	return unit.GetState() == pb.State_STATE_FAILED || unit.GetState() == pb.State_STATE_EXITED
}
