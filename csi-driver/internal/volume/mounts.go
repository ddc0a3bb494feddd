// Plans for the volumes whose mount the agent makes itself.

package volume

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/source"
)

func planLocalDirectory(r *Request, directory source.LocalDirectory) *pb.StartRequest {
	spec := newSpec(r)
	spec.OwningGroup = owningGroup(r, directory.ApplyFSGroup)
	spec.Source = &pb.Spec_LocalDirectory{
		LocalDirectory: &pb.LocalDirectory{Path: directory.Path, RequireMountPoint: directory.RequireMountPoint},
	}
	return &pb.StartRequest{Name: unitName("local", spec), Spec: spec}
}

func planDisk(r *Request, disk source.Disk) *pb.StartRequest {
	spec := newSpec(r)
	spec.OwningGroup = owningGroup(r, disk.ApplyFSGroup)
	options := disk.Options
	// With only a read-only bind, the file system could still write to the disk.
	if r.readOnlyAccess {
		options = slices.Concat(options, []string{"ro"})
	}
	return kernelMount(spec, disk.FSType, disk.Device, options)
}

// owningGroup returns nil for a read-only pod, because applying a group changes the files.
func owningGroup(r *Request, applyFSGroup bool) *uint32 {
	gid, err := strconv.ParseUint(r.fsGroup, 10, 32)
	if !applyFSGroup || r.Bind.ReadOnly || err != nil {
		return nil
	}
	return new(uint32(gid))
}

// planNodeDirectory names the unit after the namespace and the directory only, so different volumes share it.
func planNodeDirectory(r *Request, directory source.NodeDirectory) *pb.StartRequest {
	// Limit the inodes too: empty files use memory that `size` does not count.
	options := fmt.Sprintf("size=%d,nr_inodes=%d,mode=0777", directory.Size, directory.Size/4096+1)
	start := kernelMount(newSpec(r), "tmpfs", "tmpfs", []string{options})
	start.Name = unitName("directory", r.Pod.Namespace, directory.Name)
	start.Spec.Labels[LabelVolume] = "nodeDirectory/" + directory.Name
	start.Spec.Labels[labelSize] = directory.Size.String()
	return start
}

func kernelMount(spec *pb.Spec, fsType, device string, options []string) *pb.StartRequest {
	spec.Source = &pb.Spec_KernelMount{
		KernelMount: &pb.KernelMount{Type: fsType, Source: device, Options: strings.Join(options, ",")},
	}
	return &pb.StartRequest{Name: unitName("mount", spec), Spec: spec}
}

func planSidecar(r *Request, sidecar source.Sidecar) (*pb.StartRequest, error) {
	if r.volumeName == "" {
		return nil, errors.New("the volume's path is not in a pod's folder, so its emptyDir cannot be found")
	}
	options := sidecar.Options
	if r.Bind.ReadOnly {
		options = slices.Concat(options, []string{"ro"})
	}
	spec := newSpec(r)
	spec.Source = &pb.Spec_Sidecar{Sidecar: &pb.Sidecar{
		Folder:  path.Join(r.Bind.Target, "../../../kubernetes.io~empty-dir", sidecar.EmptyDir),
		Options: strings.Trim(strings.Join(options, ","), ","),
	}}
	return &pb.StartRequest{Name: unitName("sidecar", r.Bind.Target), Spec: spec}, nil
}
