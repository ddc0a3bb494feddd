// A volume's statistics and condition.

package driver

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"path"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/volume"
)

func (d *Driver) NodeGetVolumeStats(ctx context.Context, r *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	if err := volume.CheckPlace(r.VolumeId, r.VolumePath); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	unit, err := d.unitAt(ctx, path.Clean(r.VolumePath))
	if err != nil {
		return nil, err
	}
	if unit == nil {
		return nil, status.Errorf(codes.NotFound, "%s is not published at %s", r.VolumeId, r.VolumePath)
	}
	problem := problemOf(unit)
	reply := &csi.NodeGetVolumeStatsResponse{}
	switch stats, err := d.Agent.Stats(ctx, &pb.StatsRequest{Name: unit.Name}); status.Code(err) {
	case codes.OK:
		reply.Usage = []*csi.VolumeUsage{
			usage(csi.VolumeUsage_BYTES, stats.TotalBytes, stats.UsedBytes, stats.AvailableBytes),
			usage(csi.VolumeUsage_INODES, stats.TotalInodes, stats.UsedInodes, stats.AvailableInodes),
		}
	case codes.Unavailable:
		problem = cmp.Or(problem, status.Convert(err).Message())
		// Older kubelets discard a reply that has no usage, and the condition with it.
		reply.Usage = []*csi.VolumeUsage{usage(csi.VolumeUsage_BYTES, 0, 0, 0)}
	default:
		return nil, err
	}
	reply.VolumeCondition = &csi.VolumeCondition{Abnormal: problem != "", Message: cmp.Or(problem, "the mount answers")}
	return reply, nil
}

// problemOf is empty for a healthy unit.
func problemOf(unit *pb.Unit) string {
	switch {
	case unit.State != pb.State_STATE_READY:
		state := strings.ToLower(strings.TrimPrefix(unit.State.String(), "STATE_"))
		return fmt.Sprintf("%s is %s: %s", unit.Name, state, cmp.Or(unit.Problem, unit.LastEnding.GetMessage(), "see its status"))
	case unit.Health != pb.Health_HEALTH_OK:
		return fmt.Sprintf("%s is not healthy: %s", unit.Name, unit.Problem)
	case unit.LastRepair.GetFailed() > 0:
		return fmt.Sprintf("%s was restarted: %s", unit.Name, unit.LastRepair.Message)
	}
	return ""
}

// Daemons for object stores make their sizes up, and some pass what CSI can hold.
func usage(unit csi.VolumeUsage_Unit, total, used, available uint64) *csi.VolumeUsage {
	signed := func(number uint64) int64 { return int64(min(number, math.MaxInt64)) }
	return &csi.VolumeUsage{Unit: unit, Total: signed(total), Used: signed(used), Available: signed(available)}
}
