// Telling pods what happened to their daemon: an OOM kill, a failed repair, a forced stop.

package driver

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/kube"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// By then the API server has dropped an Event, and would take the same one for new.
const eventLifetime = time.Hour

type incident struct {
	reason, message string
	time            time.Time
}

func forcedStop(result *pb.StopResult, at time.Time) incident {
	return incident{"VolumeStopForced", "its daemon's stop was forced, so an upload may have been cut short: " + result.Message, at}
}

// incidents reads the unit's state and not the change, so what happened while the driver was away counts too.
func incidents(kind pb.EventKind, unit *pb.Unit) (found []incident) {
	ending, isCurrent := unit.LastEnding, kind == pb.EventKind_EVENT_KIND_CURRENT
	if (isCurrent || kind == pb.EventKind_EVENT_KIND_ENDED) && ending.GetReason() == pb.Reason_REASON_OOM {
		message := fmt.Sprintf("its daemon ran out of memory (OOM) with a limit of %s, and files that were open must be "+
			"opened again; raise the attribute memory", config.Bytes(unit.Resources.GetMemoryLimitBytes()))
		found = append(found, incident{"VolumeDaemonOOMKilled", message, ending.Time.AsTime()})
	}
	if (isCurrent || kind == pb.EventKind_EVENT_KIND_READY) && unit.State == pb.State_STATE_READY && unit.LastRepair.GetFailed() > 0 {
		message := "its daemon was restarted, but not every container got the new mount: " + unit.LastRepair.Message
		found = append(found, incident{"VolumeRepairFailed", message, unit.Since.AsTime()})
	}
	// Of a drain, or of the operator's stop. An unpublish has revoked its receipt, and reports its own.
	if unit.StopResult.GetOutcome() == pb.StopOutcome_STOP_OUTCOME_FORCED {
		found = append(found, forcedStop(unit.StopResult, unit.Since.AsTime()))
	}
	return slices.DeleteFunc(found, func(old incident) bool { return time.Since(old.time) > eventLifetime })
}

// watch returns when the agent has gone.
func (d *Driver) watch(ctx context.Context) error {
	stream, err := d.Agent.Watch(ctx, &pb.WatchRequest{})
	if err != nil {
		return err
	}
	for {
		event, err := stream.Recv()
		if err != nil {
			return err
		}
		if event.Unit.GetSpec().GetLabels()[volume.LabelDriver] != volume.DriverName {
			continue
		}
		for _, incident := range incidents(event.Kind, event.Unit) {
			slog.Warn(incident.message, "unit", event.Unit.Name, "time", incident.time)
			for _, bind := range event.Unit.Binds {
				if receipt, ok := d.receipts.read(bind.Target); ok && receipt.Time.Before(incident.time) {
					d.raise(ctx, receipt, incident)
				}
			}
		}
	}
}

func (d *Driver) raise(ctx context.Context, to receipt, what incident) {
	if !d.Events {
		return
	}
	err := d.API.Warn(ctx, kube.Warning{
		Namespace: to.Pod.Namespace, Pod: to.Pod.Name, PodUID: to.Pod.UID,
		Component: volume.DriverName, Node: d.Planner.Node,
		Reason: what.reason, Message: fmt.Sprintf("Volume %s: %s", to.Volume, what.message), Time: what.time,
	})
	if err != nil {
		slog.Warn("cannot raise an Event", "reason", what.reason, "namespace", to.Pod.Namespace, "pod", to.Pod.Name, "error", err)
	}
}
