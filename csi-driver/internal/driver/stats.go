// A volume's statistics and condition.

package driver

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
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
	problems := slices.DeleteFunc(append([]string{problem}, cacheProblems(unit)...), func(text string) bool { return text == "" })
	message := cmp.Or(strings.Join(problems, "; "), "the mount answers")
	if pending := unit.Uploads.GetPendingFiles(); pending > 0 {
		message += fmt.Sprintf("; uploads pending: %d, with %d bytes", pending, unit.Uploads.PendingBytes)
	}
	reply.VolumeCondition = &csi.VolumeCondition{Abnormal: len(problems) > 0, Message: message}
	return reply, nil
}

// A healthy volume has uploads pending too, but not for this long.
const overdueAfter = 5 * time.Minute

func cacheProblems(unit *pb.Unit) (problems []string) {
	if files := unit.Cache.GetSetAsideFiles(); files > 0 {
		problems = append(problems, fmt.Sprintf("files set aside on the node and not uploaded: %d; see `mountwarden set-aside list %s`", files, unit.Name))
	}
	if waiting := time.Duration(unit.Uploads.GetWaitingSeconds()) * time.Second; waiting >= overdueAfter {
		problems = append(problems, fmt.Sprintf("an upload has been waiting for %s; see `mountwarden logs %s`", waiting, unit.Name))
	}
	if size := unit.Cache.GetSizeBytes(); size > 0 && unit.Cache.UsedBytes >= size/20*19 {
		problems = append(problems, fmt.Sprintf("its cache of %s is full; raise the attribute cacheSize", config.Bytes(size)))
	}
	return problems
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
