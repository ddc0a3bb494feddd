package source

import (
	"errors"
	"regexp"

	"mountwarden.invalid/csi-driver/internal/config"
)

var directoryName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,62}$`)

// NodeDirectory is a tmpfs that the pods of one namespace share on a node.
type NodeDirectory struct {
	Name string
	Size config.Bytes
}

func (NodeDirectory) isSource() {}

func parseNodeDirectory(settings *config.Config, volume Parameters, name string, given attributes) (Source, error) {
	if !directoryName.MatchString(name) {
		return nil, errors.New("attribute nodeDirectory: use up to 63 lower-case letters, digits, dots and dashes")
	}
	size, err := given.takeSize("size", settings.NodeDirectorySize)
	if err != nil {
		return nil, err
	}
	if err := given.rejectRemaining("a node directory"); err != nil {
		return nil, err
	}
	if len(volume.MountOptions) > 0 {
		return nil, errors.New("a node directory takes no mountOptions; remove them")
	}
	return NodeDirectory{Name: name, Size: size}, nil
}
