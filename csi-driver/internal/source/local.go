package source

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
)

// LocalDirectory is an existing directory of the node. The agent checks it against the operator's source roots.
type LocalDirectory struct {
	Path              string
	RequireMountPoint bool
	ApplyFSGroup      bool
}

func (LocalDirectory) isSource() {}

// Disk is a block device of the node. The agent checks it against the operator's source roots.
type Disk struct {
	Device, FSType string
	Options        []string
	ApplyFSGroup   bool
}

func (Disk) isSource() {}

// localAttributes describe a local directory or a disk. Every node reads them, but only the storage node uses them.
type localAttributes struct {
	path, device      string
	requireMountPoint bool
	applyFSGroup      bool
	// Other nodes reach the same data through NFS or a daemon.
	hasRemote bool
}

// takeLocal returns nil for a volume with no local source.
func takeLocal(given attributes, hasRemote bool) (local *localAttributes, err error) {
	local = &localAttributes{path: given.take("localPath"), device: given.take("localDevice"), hasRemote: hasRemote}
	switch {
	case local.path == "" && local.device == "":
		return nil, nil
	case local.path != "" && local.device != "":
		return nil, errors.New("attributes localPath and localDevice conflict; keep one")
	case local.path != "":
		// An unmounted dataset leaves an empty directory. Other nodes would not see what is written there.
		if local.requireMountPoint, err = given.takeBool("requireMountPoint", hasRemote); err != nil {
			return nil, err
		}
	}
	local.applyFSGroup, err = given.takeBool("applyFSGroup", false)
	return local, err
}

func (l *localAttributes) source(volume Parameters) (Source, error) {
	options := volume.MountOptions
	if l.hasRemote {
		// The mount options belong to the remote side.
		options = nil
	}
	if l.device != "" {
		if volume.FSType == "tmpfs" || strings.HasPrefix(volume.FSType, "nfs") {
			return nil, fmt.Errorf("fsType %.64q is not for a disk; give the file system of localDevice", volume.FSType)
		}
		return Disk{Device: l.device, FSType: cmp.Or(volume.FSType, "ext4"), Options: options, ApplyFSGroup: l.applyFSGroup}, nil
	}
	if len(options) > 0 {
		return nil, errors.New("a local directory takes no mountOptions; remove them")
	}
	return LocalDirectory{Path: l.path, RequireMountPoint: l.requireMountPoint, ApplyFSGroup: l.applyFSGroup}, nil
}
