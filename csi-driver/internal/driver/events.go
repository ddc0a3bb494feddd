// Kubernetes Events about a volume's daemon: an OOM kill, a pause, a failed repair, or a forced stop.

package driver

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/kube"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const reasonOOM = "VolumeDaemonOOMKilled"

// The API server deletes an Event after this time. It would then accept a duplicate as new.
const eventLifetime = time.Hour

type incident struct {
	reason, message string
	time            time.Time
}

func forcedStop(result *pb.StopResult, at time.Time) incident {
	return incident{"VolumeStopForced", "the daemon's stop was forced, so an upload may have been cut short: " + result.Message, at}
}

func paused(pause *pb.Pause) incident {
	cause := "the daemon crashed"
	if pause.Planned {
		cause = "the daemon was restarted on request"
	}
	return incident{"VolumePaused", cause + ", and the volume " + pause.Message, pause.Time.AsTime()}
}

// incidents looks at the unit's state, so it also finds what happened while the driver was down.
func incidents(kind pb.EventKind, unit *pb.Unit) (found []incident) {
	ending := unit.LastEnding
	isCurrent := kind == pb.EventKind_EVENT_KIND_CURRENT
	if (isCurrent || kind == pb.EventKind_EVENT_KIND_ENDED) && ending.GetReason() == pb.Reason_REASON_OOM {
		message := fmt.Sprintf("the daemon ran out of memory (OOM) with a limit of %s", config.Bytes(unit.Resources.GetMemoryLimitBytes()))
		if unit.Spec.GetRestart().GetKeepOpenFiles() == nil {
			message += ", and files that were open must be opened again"
		}
		found = append(found, incident{reasonOOM, message, ending.Time.AsTime()})
	}
	if pause := unit.LastPause; pause != nil && (isCurrent || kind == pb.EventKind_EVENT_KIND_PAUSE_ENDED) {
		found = append(found, paused(pause))
	}
	if (isCurrent || kind == pb.EventKind_EVENT_KIND_READY) && unit.State == pb.State_STATE_READY && unit.LastRepair.GetFailed() > 0 {
		message := "the daemon was restarted, but not every container got the new mount: " + unit.LastRepair.Message
		found = append(found, incident{"VolumeRepairFailed", message, unit.Since.AsTime()})
	}
	// This covers a drain and an operator's stop. An unpublish revokes its receipt first, and reports by itself.
	if unit.StopResult.GetOutcome() == pb.StopOutcome_STOP_OUTCOME_FORCED {
		found = append(found, forcedStop(unit.StopResult, unit.Since.AsTime()))
	}
	return slices.DeleteFunc(found, func(old incident) bool { return time.Since(old.time) > eventLifetime })
}

// eventReporter logs incidents, and reports them to the affected pods as Events.
type eventReporter struct {
	agent    *mountwarden.Client
	receipts receiptStore
	// nil if Events are turned off.
	api  *kube.Client
	node string
}

func newEventReporter(agent *mountwarden.Client, receipts receiptStore, api *kube.Client, node string) *eventReporter {
	return &eventReporter{agent: agent, receipts: receipts, api: api, node: node}
}

// watch returns when the connection to the agent is lost. oomRemedy ends the Event of an OOM kill.
func (e *eventReporter) watch(ctx context.Context, oomRemedy func(receipt, *pb.Unit) string) error {
	stream, err := e.agent.Watch(ctx, &pb.WatchRequest{})
	if err != nil {
		return err
	}
	for {
		event, err := stream.Recv()
		if err != nil {
			return err
		}
		labels := event.Unit.GetSpec().GetLabels()
		if labels[volume.LabelDriver] != volume.DriverName {
			continue
		}
		for _, incident := range incidents(event.Kind, event.Unit) {
			slog.Warn(incident.message, "volume", labels[volume.LabelVolume], "namespace", labels[volume.LabelNamespace],
				"unit", event.Unit.Name, "time", incident.time)
			for _, bind := range event.Unit.Binds {
				if receipt, ok := e.receipts.read(bind.Target); ok && receipt.Time.Before(incident.time) {
					told := incident
					if told.reason == reasonOOM {
						told.message += "; " + oomRemedy(receipt, event.Unit)
					}
					e.report(ctx, receipt, told)
				}
			}
		}
	}
}

func (e *eventReporter) report(ctx context.Context, to receipt, what incident) {
	if e.api == nil {
		return
	}
	err := e.api.Warn(ctx, kube.Warning{
		Namespace: to.Pod.Namespace, Pod: to.Pod.Name, PodUID: to.Pod.UID, Volume: to.Volume,
		Component: volume.DriverName, Node: e.node,
		Reason: what.reason, Message: what.message, Time: what.time,
	})
	if err != nil {
		slog.Warn("cannot raise an Event", "reason", what.reason, "namespace", to.Pod.Namespace, "pod", to.Pod.Name, "error", err)
	}
}
