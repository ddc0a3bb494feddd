// Follows the annotation that sets a daemon's memory. Each publish reads the claim, and kubelet republishes about
// once a minute, so the driver needs no right to list or watch.

package driver

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/kube"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// claimTimeout is the longest that a silent API server delays a publish.
const claimTimeout = 5 * time.Second

// claimState is what a receipt remembers of a volume's claim.
type claimState struct {
	Name string
	// Memory is the annotation's last value that was applied, or 0.
	Memory config.Bytes
	// Problem is what was last reported, so that a republish does not repeat it.
	Problem string
}

// claimMemory never fails a publish. If it cannot follow a claim, the daemon keeps the memory that it has.
type claimMemory struct {
	// nil if annotations are turned off.
	api     *kube.Client
	planner *volume.Planner
	quota   *namespaceQuota
	events  *eventReporter
}

// follow updates known.Claim. It resizes unit, which is nil if the volume's daemon is yet to be started or joined.
func (m *claimMemory) follow(ctx context.Context, r *volume.Request, known *receipt, unit *pb.Unit) {
	if m.api == nil || r.PersistentVolume() == "" {
		return
	}
	choices, hasDaemon := m.planner.MemoryChoices(r)
	if !hasDaemon {
		return
	}
	claim := &known.Claim
	isNews := func(problem string) bool {
		defer func() { claim.Problem = problem }()
		return claim.Problem != problem
	}

	text, err := m.read(ctx, r, claim)
	if err != nil {
		if isNews("unread") {
			slog.Warn("cannot read the volume's claim, so its memory stays as it is", "volume", r.ID, "error", err)
		}
		return
	}
	// Without an annotation, leave alone a limit that the operator gave to the agent.
	if text == "" && claim.Memory == 0 {
		claim.Problem = ""
		return
	}
	size, err := choices.Choose(text)
	if err == nil && unit != nil {
		err = m.resize(ctx, r, unit, size)
	}
	switch code := status.Code(err); {
	case err == nil && text == "":
		claim.Memory, claim.Problem = 0, ""
	case err == nil:
		claim.Memory, claim.Problem = size, ""
	case code == codes.Unavailable || code == codes.Canceled || code == codes.DeadlineExceeded:
		// The next republish tries again.
	case isNews(fmt.Sprintf("%s %.64q", code, text)):
		refusal := incident{"VolumeMemoryNotChanged", fmt.Sprintf("cannot follow the annotation %s of the claim %s: %s",
			volume.MemoryAnnotation, claim.Name, status.Convert(err).Message()), time.Now()}
		slog.Warn("the daemon keeps its memory", "volume", r.ID, "namespace", r.Pod.Namespace, "why", refusal.message)
		m.events.report(ctx, *known, refusal)
	}
}

// read returns the annotation's text, and fills in the claim's name.
func (m *claimMemory) read(ctx context.Context, r *volume.Request, claim *claimState) (text string, err error) {
	ctx, cancel := context.WithTimeout(ctx, claimTimeout)
	defer cancel()
	if claim.Name == "" {
		if claim.Name, err = m.api.ClaimOf(ctx, r.PersistentVolume(), r.Pod.Namespace); err != nil {
			return "", err
		}
	}
	annotations, err := m.api.ClaimAnnotations(ctx, r.Pod.Namespace, claim.Name)
	return strings.TrimSpace(annotations[volume.MemoryAnnotation]), err
}

func (m *claimMemory) resize(ctx context.Context, r *volume.Request, unit *pb.Unit, size config.Bytes) error {
	old := config.Bytes(unit.Resources.GetMemoryLimitBytes())
	if size == old || unit.Spec.GetProgram() == nil {
		return nil
	}
	limits := &pb.Resources{MemoryRequestBytes: new(uint64(size)), MemoryLimitBytes: new(uint64(size))}
	err := m.quota.resize(ctx, unit, limits)
	if err == nil {
		slog.Info("changed a daemon's memory", "volume", r.ID, "namespace", r.Pod.Namespace, "from", old, "to", size)
	}
	return err
}

// remedy says how the user of a pod can give more memory to a daemon that ran out of it.
func (m *claimMemory) remedy(pod receipt, unit *pb.Unit) string {
	limit, most := config.Bytes(unit.Resources.GetMemoryLimitBytes()), m.planner.MaxMemory(unit)
	annotate := fmt.Sprintf("run `kubectl annotate --overwrite -n %s pvc %s %s=%s`",
		pod.Pod.Namespace, cmp.Or(pod.Claim.Name, "CLAIM"), volume.MemoryAnnotation, min(2*limit, most))
	switch {
	case limit >= most:
		return "its profile allows no more, so ask the operator to raise the profile's memory.max"
	case pod.Inline:
		return fmt.Sprintf("raise the attribute memory, up to %s, in the pod's manifest or template, and replace the pod", most)
	case m.api == nil:
		return "ask the operator to set csi.claimAnnotations, and then " + annotate
	}
	return fmt.Sprintf("to give it more with no restart, up to %s, %s", most, annotate)
}
