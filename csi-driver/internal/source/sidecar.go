package source

import (
	"errors"
	"regexp"

	"mountwarden.invalid/csi-driver/internal/config"
)

var volumeName = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,62}$`)

// Sidecar is a volume whose daemon is a container of the pod itself.
type Sidecar struct {
	// EmptyDir names the pod's volume in which the agent puts its socket.
	EmptyDir string
	// Options are FUSE mount options. The agent validates them.
	Options []string
}

func (Sidecar) isSource() {}

func parseSidecar(settings *config.Config, volume Parameters, emptyDir string, given attributes) (Source, error) {
	if !settings.Sidecars {
		return nil, errors.New("attribute sidecar is not allowed on this cluster; ask the operator to set csi.sidecars")
	}
	if !volumeName.MatchString(emptyDir) {
		return nil, errors.New("attribute sidecar: give the name of an emptyDir volume of the pod")
	}
	if given.has("keepOpenFiles") {
		return nil, errors.New("attribute keepOpenFiles is not allowed in a sidecar's volume, " +
			"because a sidecar's daemon cannot keep open files; remove it")
	}
	options := append([]string{given.take("options")}, volume.MountOptions...)
	if err := given.rejectRemaining("a sidecar's volume"); err != nil {
		return nil, err
	}
	return Sidecar{EmptyDir: emptyDir, Options: options}, nil
}
