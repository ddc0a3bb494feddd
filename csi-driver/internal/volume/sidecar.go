// The volumes whose daemon is a container of the pod itself.

package volume

import (
	"errors"
	"path"
	"regexp"
	"strings"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// What the agent takes from its budget for each of these volumes.
const sidecarMemory = 8 << 20

var volumeName = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,62}$`)

// sidecar has the agent put its socket in one of the pod's emptyDir volumes. The agent checks the options.
func (p *Planner) sidecar(r *Request, emptyDir string, given attributes) (*pb.StartRequest, error) {
	options := append([]string{given.take("options")}, r.mountOptions...)
	switch {
	case !p.Config.Sidecars:
		return nil, errors.New("attribute sidecar is not allowed on this cluster; ask the operator to set csi.sidecars")
	case !volumeName.MatchString(emptyDir):
		return nil, errors.New("attribute sidecar: give the name of an emptyDir volume of the pod")
	case r.name == "":
		return nil, errors.New("the volume's path is not in a pod's folder, so its emptyDir cannot be found")
	case len(given) > 0:
		return nil, given.refuseRest("a sidecar's volume")
	}
	if r.Bind.ReadOnly {
		options = append(options, "ro")
	}
	spec := newSpec(r)
	spec.Source = &pb.Spec_Sidecar{Sidecar: &pb.Sidecar{
		Folder:  path.Join(r.Bind.Target, "../../../kubernetes.io~empty-dir", emptyDir),
		Options: strings.Trim(strings.Join(options, ","), ","),
	}}
	return &pb.StartRequest{Name: unitName("sidecar", r.Bind.Target), Spec: spec}, nil
}
