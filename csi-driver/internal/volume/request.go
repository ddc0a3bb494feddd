// Package volume plans the agent call that publishes a volume for one pod. It does no I/O.
package volume

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"strconv"

	"github.com/container-storage-interface/spec/lib/go/csi"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

var kubeletTarget = regexp.MustCompile(`/kubernetes\.io~csi/([^/]+)/mount$`)

// Pod identifies the pod that a volume is published for. Receipts store it as JSON.
type Pod struct {
	Namespace, Name, UID string
}

// Request is a parsed NodePublishVolumeRequest. Its attributes are validated only when it is planned.
type Request struct {
	ID  string
	Pod Pod
	// Bind is where and how the pod gets the volume.
	Bind *pb.Bind
	// ClaimMemory is the value of the claim's [MemoryAnnotation], or 0. The driver checks it and fills it in.
	ClaimMemory config.Bytes

	parameters source.Parameters
	// The name of the PersistentVolume, or of the inline volume in its pod.
	volumeName     string
	serviceAccount string
	// The volume's access mode allows no pod to write.
	readOnlyAccess bool
	fsGroup        string
	secrets        map[string]string
	tokens         string
}

// Parse fails only for a request that kubelet would not send.
func Parse(from *csi.NodePublishVolumeRequest) (*Request, error) {
	fromKubelet := func(key string) string { return from.VolumeContext[source.KubernetesPrefix+key] }
	mount := from.VolumeCapability.GetMount()
	mode := from.VolumeCapability.GetAccessMode().GetMode()
	readOnlyAccess := mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY ||
		mode == csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	r := &Request{
		ID:   from.VolumeId,
		Pod:  Pod{Namespace: fromKubelet("pod.namespace"), Name: fromKubelet("pod.name"), UID: fromKubelet("pod.uid")},
		Bind: &pb.Bind{Target: path.Clean(from.TargetPath), Create: true, ReadOnly: from.Readonly || readOnlyAccess},
		parameters: source.Parameters{
			Attributes:   from.VolumeContext,
			FSType:       mount.GetFsType(),
			MountOptions: mount.GetMountFlags(),
			Inline:       fromKubelet("ephemeral") != "false",
		},
		serviceAccount: fromKubelet("serviceAccount.name"),
		readOnlyAccess: readOnlyAccess,
		fsGroup:        mount.GetVolumeMountGroup(),
		secrets:        from.Secrets,
		tokens:         fromKubelet("serviceAccount.tokens"),
	}
	r.Bind.Pod = r.Pod.Name
	if parts := kubeletTarget.FindStringSubmatch(r.Bind.Target); parts != nil {
		r.volumeName = parts[1]
	}

	if err := CheckIDAndPath(r.ID, from.TargetPath); err != nil {
		return nil, err
	}
	if mount == nil {
		return nil, errors.New("the volume capability is not a mount; set volumeMode to Filesystem")
	}
	if r.Pod.Namespace == "" || r.Pod.Name == "" || r.Pod.UID == "" {
		return nil, errors.New("the request does not name its pod; set podInfoOnMount in the CSIDriver")
	}
	if _, err := strconv.ParseUint(r.fsGroup, 10, 32); r.fsGroup != "" && err != nil {
		return nil, fmt.Errorf("fsGroup %.64q is not a numeric group ID", r.fsGroup)
	}
	return r, nil
}

// CheckIDAndPath checks the two fields that every node call about a volume has.
func CheckIDAndPath(id, target string) error {
	if id == "" {
		return errors.New("the volume's ID is missing")
	}
	if !path.IsAbs(target) {
		return fmt.Errorf("the volume's path %.256q is not absolute", target)
	}
	return nil
}
