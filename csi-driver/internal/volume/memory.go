// The annotation on a claim that changes its daemon's memory. Kubernetes makes a volume's attributes immutable.

package volume

import (
	"cmp"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

// MemoryAnnotation on a claim overrides the attribute memory of its volume.
const MemoryAnnotation = DriverName + "/memory"

// IsInline reports whether the volume is written in its pod, and so has no claim.
func (r *Request) IsInline() bool {
	return r.parameters.Inline
}

// PersistentVolume returns the name of the volume's PersistentVolume, if it has one.
func (r *Request) PersistentVolume() string {
	if r.IsInline() {
		return ""
	}
	return r.volumeName
}

// MemoryChoices returns the profile's bounds, with the volume's attribute as the default. ok is false if no daemon
// serves the volume on this node, or if its profile no longer accepts it.
func (p *Planner) MemoryChoices(r *Request) (choices config.Sizes, ok bool) {
	from, _ := source.ForNode(p.config, r.parameters, p.node)
	daemon, ok := from.(source.Daemon)
	choices.Default = daemon.Limits.Memory
	choices.Min, choices.Max = daemon.Profile.Memory.Bounds()
	return choices, ok
}

// MaxMemory returns the most memory that a unit's profile allows, or its present limit if the profile is gone.
func (p *Planner) MaxMemory(unit *pb.Unit) config.Bytes {
	_, most := p.config.Profiles[unit.Spec.GetLabels()[labelProfile]].Memory.Bounds()
	return cmp.Or(most, config.Bytes(unit.Resources.GetMemoryLimitBytes()))
}

// startWithClaimMemory keeps the names that follow from the attributes. So pods share a daemon, and a daemon finds
// its cache, whatever the annotation says.
func (p daemonPlan) startWithClaimMemory() (*pb.StartRequest, error) {
	named, err := p.start()
	if err != nil || p.request.ClaimMemory == 0 {
		return named, err
	}
	p.daemon.Limits.Memory = p.request.ClaimMemory
	sized, err := p.start()
	if err != nil {
		return nil, err
	}
	sized.Name, sized.Spec.GetProgram().Cache = named.Name, named.Spec.GetProgram().Cache
	return sized, nil
}
