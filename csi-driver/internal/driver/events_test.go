package driver

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func TestAPauseIsReportedOnceAndItsOOMKillDoesNotSayThatFilesBroke(t *testing.T) {
	unit := &pb.Unit{
		Spec:       &pb.Spec{Restart: &pb.RestartPolicy{KeepOpenFiles: &durationpb.Duration{Seconds: 30}}},
		State:      pb.State_STATE_READY,
		LastEnding: &pb.Ending{Reason: pb.Reason_REASON_OOM, Time: timestamppb.Now()},
		LastPause:  &pb.Pause{Message: "paused for 0.50 s; open files: 2 kept, 1 broken", Time: timestamppb.Now()},
	}
	for kind, want := range map[pb.EventKind]string{
		pb.EventKind_EVENT_KIND_ENDED:       "VolumeDaemonOOMKilled: the daemon ran out of memory (OOM) with a limit of 0",
		pb.EventKind_EVENT_KIND_PAUSE_ENDED: "VolumePaused: the daemon crashed, and the volume paused for 0.50 s; open files: 2 kept, 1 broken",
		pb.EventKind_EVENT_KIND_READY:       "",
	} {
		var got []string
		for _, incident := range incidents(kind, unit) {
			got = append(got, incident.reason+": "+incident.message)
		}
		if strings.Join(got, "\n") != want {
			t.Errorf("%v: got %q, want %q", kind, got, want)
		}
	}
}
