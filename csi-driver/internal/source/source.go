// Package source reads and validates a volume's attributes, and says what is to be mounted.
//
// It needs no pod and no target path, and does no I/O. So the provisioner validates a StorageClass's
// parameters with the code that the node plugin uses.
package source

import (
	"errors"
	"fmt"

	"mountwarden.invalid/csi-driver/internal/config"
)

// Parameters describe a volume, independently of the pods that use it.
type Parameters struct {
	// Attributes are a volume's attributes or a StorageClass's parameters. Keys that Kubernetes adds are ignored.
	Attributes   map[string]string
	FSType       string
	MountOptions []string
	// Inline is true if a pod's author wrote the volume, instead of the cluster's operator.
	Inline bool
}

// Source is a validated [Daemon], [LocalDirectory], [Disk], [NFS], [NodeDirectory] or [Sidecar].
type Source interface {
	isSource()
}

// Validate checks a volume for every node. It covers both sides of a volume that is local on its storage node
// and remote elsewhere.
func Validate(settings *config.Config, volume Parameters) error {
	// No node has an empty name, so the second check is for all other nodes.
	if _, err := ForNode(settings, volume, newAttributes(volume.Attributes).take("storageNode")); err != nil {
		return err
	}
	if _, err := ForNode(settings, volume, ""); !errors.As(err, new(wrongNodeError)) {
		return err
	}
	return nil
}

// ForNode returns the source that one node mounts. It does not check the side that only other nodes use, so a
// changed profile cannot fail the volume on its storage node.
func ForNode(settings *config.Config, volume Parameters, node string) (Source, error) {
	given := newAttributes(volume.Attributes)
	if name := given.take("nodeDirectory"); name != "" {
		return parseNodeDirectory(settings, volume, name, given)
	}
	if emptyDir := given.take("sidecar"); emptyDir != "" {
		return parseSidecar(settings, volume, emptyDir, given)
	}
	for _, name := range []string{"localPath", "localDevice", "requireMountPoint", "storageNode", "nfs"} {
		if volume.Inline && given.has(name) {
			return nil, fmt.Errorf("attribute %s is not allowed in an inline volume; ask the operator for a PersistentVolume", name)
		}
	}

	profile := given.take("profile")
	nfs := given.take("nfs")
	storageNode := given.take("storageNode")
	hasRemote := profile != "" || nfs != ""
	local, err := takeLocal(given, hasRemote)
	switch {
	case err != nil:
		return nil, err
	case local == nil && !hasRemote:
		return nil, errors.New("the volume has no source; set the attribute profile, localPath, localDevice, nfs, nodeDirectory or sidecar")
	case profile != "" && nfs != "":
		return nil, errors.New("attributes profile and nfs conflict; keep one")
	case local == nil && storageNode != "":
		return nil, errors.New("attribute storageNode needs localPath or localDevice, to be used on that node")
	case local != nil && hasRemote && storageNode == "":
		return nil, errors.New("attribute storageNode is missing; name the node that has the local source")
	}
	if profile == "" {
		if err := given.rejectRemaining("a volume without a profile"); err != nil {
			return nil, err
		}
	}

	switch {
	case local != nil && (storageNode == "" || storageNode == node):
		return local.source(volume)
	case profile != "":
		return parseDaemon(settings, volume, profile, given)
	case nfs != "":
		return parseNFS(volume, nfs)
	}
	return nil, wrongNodeError{storageNode}
}

// wrongNodeError means that a volume is valid, but exists only on another node.
type wrongNodeError struct {
	storageNode string
}

func (e wrongNodeError) Error() string {
	return fmt.Sprintf("the volume is on the node %q; give it a nodeAffinity, or add nfs or profile for other nodes", e.storageNode)
}
