// What all of the driver's units have in common: labels, names, and how pods share them.

package volume

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

// DriverName is the CSI driver's name, and the value of every unit's LabelDriver.
const DriverName = "csi.mountwarden"

// The labels of units. The driver keeps its state in them, so it needs no store of its own.
const (
	LabelDriver    = "driver"
	LabelVolume    = "volume"
	LabelNamespace = "namespace"
	// LabelPod is the pod that started the unit.
	LabelPod      = "pod"
	labelProfile  = "profile"
	labelSecrets  = "secrets"
	labelSize     = "size"
	labelAudience = "audience"
)

// sidecarMemory is what the agent charges to its budget for each sidecar volume.
const sidecarMemory = 8 << 20

// newSpec returns the spec of a unit that stops with its last bind. The driver therefore counts no references.
func newSpec(r *Request) *pb.Spec {
	return &pb.Spec{
		Target: &pb.Target{Location: &pb.Target_ChosenByAgent{ChosenByAgent: true}},
		Stop:   &pb.StopPolicy{WhenUnbound: true},
		Labels: map[string]string{LabelDriver: DriverName, LabelVolume: r.ID, LabelNamespace: r.Pod.Namespace},
	}
}

// unitName hashes the parts, so two pods share a unit only if all parts are equal. The hash must not change
// between releases: new pods find running units by name, and daemons find their caches by name.
func unitName(kind string, parts ...any) string {
	hash := sha256.New()
	if err := json.NewEncoder(hash).Encode(parts); err != nil {
		panic(err) // Strings and specs always encode.
	}
	return fmt.Sprintf("%s-%x", kind, hash.Sum(nil)[:16])
}

// Join adjusts a plan to match the live unit of the same name, which another pod has started.
func Join(start *pb.StartRequest, live *pb.Unit) error {
	liveLabels, labels := live.Spec.GetLabels(), start.Spec.Labels
	labels[LabelPod] = liveLabels[LabelPod]
	if labels[labelSize] != liveLabels[labelSize] {
		return fmt.Errorf("%s is in use on this node with the size %s; ask for the same, or choose another name",
			labels[LabelVolume], liveLabels[labelSize])
	}
	return nil
}

// Memory returns how much of its namespace's share a unit uses. limits are its actual or requested limits.
func Memory(spec *pb.Spec, limits *pb.Resources) config.Bytes {
	if spec.GetProgram() != nil {
		return config.Bytes(limits.GetMemoryRequestBytes())
	}
	if spec.GetSidecar() != nil {
		return sidecarMemory
	}
	// Only a node directory has this label.
	size, _ := config.ParseBytes(spec.GetLabels()[labelSize])
	return size
}
