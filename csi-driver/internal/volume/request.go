// Package volume turns what kubelet asks for into what the agent is asked for. It does no I/O.
package volume

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// Kubelet adds keys with this prefix, over any that a pod's author wrote.
const kubeletPrefix = "csi.storage.k8s.io/"

var kubeletTarget = regexp.MustCompile(`/kubernetes\.io~csi/([^/]+)/mount$`)

// Pod is who a volume is published for.
type Pod struct {
	Namespace, Name, UID string
}

// Request is a NodePublishVolumeRequest, checked as far as it can be without the operator's file.
type Request struct {
	ID  string
	Pod Pod
	// Bind is where and how the pod gets the volume.
	Bind *pb.Bind

	// Of the PersistentVolume, or of the inline volume in its pod.
	name           string
	serviceAccount string
	// A pod's author wrote it, and not the cluster's operator.
	inline bool
	// The volume's access mode lets no pod write.
	onlyReaders  bool
	attributes   map[string]string
	fsGroup      string
	fsType       string
	mountOptions []string
	secrets      map[string]string
	tokens       string
}

// Parse fails only for what kubelet itself would not send.
func Parse(from *csi.NodePublishVolumeRequest) (*Request, error) {
	context, mount, mode := from.VolumeContext, from.VolumeCapability.GetMount(), from.VolumeCapability.GetAccessMode().GetMode()
	onlyReaders := mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY ||
		mode == csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	r := &Request{
		ID: from.VolumeId,
		Pod: Pod{
			Namespace: context[kubeletPrefix+"pod.namespace"],
			Name:      context[kubeletPrefix+"pod.name"],
			UID:       context[kubeletPrefix+"pod.uid"],
		},
		Bind:           &pb.Bind{Target: path.Clean(from.TargetPath), Create: true, ReadOnly: from.Readonly || onlyReaders},
		onlyReaders:    onlyReaders,
		serviceAccount: context[kubeletPrefix+"serviceAccount.name"],
		inline:         context[kubeletPrefix+"ephemeral"] != "false",
		attributes:     map[string]string{},
		fsGroup:        mount.GetVolumeMountGroup(),
		fsType:         mount.GetFsType(),
		mountOptions:   mount.GetMountFlags(),
		secrets:        from.Secrets,
		tokens:         context[kubeletPrefix+"serviceAccount.tokens"],
	}
	for key, value := range context {
		if !strings.HasPrefix(key, kubeletPrefix) && !strings.HasPrefix(key, "storage.kubernetes.io/") {
			// YAML's block form ends a value with a line break.
			r.attributes[key] = strings.TrimSpace(value)
		}
	}
	if parts := kubeletTarget.FindStringSubmatch(r.Bind.Target); parts != nil {
		r.name = parts[1]
	}

	if err := CheckPlace(r.ID, from.TargetPath); err != nil {
		return nil, err
	}
	if mount == nil {
		return nil, errors.New("the volume capability is not a mount; set volumeMode to Filesystem")
	}
	if r.Pod.Namespace == "" || r.Pod.Name == "" || r.Pod.UID == "" {
		return nil, errors.New("the request does not name its pod; set podInfoOnMount in the CSIDriver")
	}
	if _, err := strconv.ParseUint(r.fsGroup, 10, 32); r.fsGroup != "" && err != nil {
		return nil, fmt.Errorf("fsGroup %.64q is not a group's number", r.fsGroup)
	}
	return r, nil
}

// CheckPlace checks the two fields that every call about a volume has.
func CheckPlace(id, target string) error {
	if id == "" {
		return errors.New("the volume's ID is missing")
	}
	if !path.IsAbs(target) {
		return fmt.Errorf("the volume's path %.256q is not absolute", target)
	}
	return nil
}
