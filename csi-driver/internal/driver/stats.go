// A volume's statistics and condition.

package driver

import (
	"cmp"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

func volumeUsage(stats *pb.StatsResponse) []*csi.VolumeUsage {
	return []*csi.VolumeUsage{
		usage(csi.VolumeUsage_BYTES, stats.TotalBytes, stats.UsedBytes, stats.AvailableBytes),
		usage(csi.VolumeUsage_INODES, stats.TotalInodes, stats.UsedInodes, stats.AvailableInodes),
	}
}

// volumeCondition describes a unit's health. statsError says why its mount gave no statistics, or is empty.
func volumeCondition(unit *pb.Unit, statsError string) *csi.VolumeCondition {
	var problems []string
	if problem := cmp.Or(problemOf(unit), statsError); problem != "" {
		problems = append(problems, problem)
	}
	problems = append(problems, cacheProblems(unit)...)
	message := cmp.Or(strings.Join(problems, "; "), "the mount answers")
	if pending := unit.Uploads.GetPendingFiles(); pending > 0 {
		message += fmt.Sprintf("; uploads pending: %d, with %d bytes", pending, unit.Uploads.PendingBytes)
	}
	return &csi.VolumeCondition{Abnormal: len(problems) > 0, Message: message}
}

// overdueAfter is how long an upload may be pending before the volume counts as abnormal.
const overdueAfter = 5 * time.Minute

func cacheProblems(unit *pb.Unit) (problems []string) {
	if files := unit.Cache.GetSetAsideFiles(); files > 0 {
		problems = append(problems, fmt.Sprintf("files set aside on the node and not uploaded: %d; see `mountwarden set-aside list %s`", files, unit.Name))
	}
	if waiting := time.Duration(unit.Uploads.GetWaitingSeconds()) * time.Second; waiting >= overdueAfter {
		problems = append(problems, fmt.Sprintf("an upload has been waiting for %s; see `mountwarden logs %s`", waiting, unit.Name))
	}
	if size := unit.Cache.GetSizeBytes(); size > 0 && unit.Cache.UsedBytes >= size/20*19 {
		problems = append(problems, fmt.Sprintf("the cache of %s is full; see `mountwarden logs %s`, or use a volume with a larger cacheSize", config.Bytes(size), unit.Name))
	}
	return problems
}

// problemOf returns an empty text for a healthy unit.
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

// usage caps each number, because daemons for object stores invent sizes that can overflow CSI's int64.
func usage(unit csi.VolumeUsage_Unit, total, used, available uint64) *csi.VolumeUsage {
	signed := func(number uint64) int64 { return int64(min(number, math.MaxInt64)) }
	return &csi.VolumeUsage{Unit: unit, Total: signed(total), Used: signed(used), Available: signed(available)}
}
