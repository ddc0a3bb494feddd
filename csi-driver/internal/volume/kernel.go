// The volumes that need no daemon: local directories and disks, NFS, and node directories.

package volume

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	pb "mountwarden.invalid/api/mountwardenv1"
)

var directoryName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,62}$`)

// The agent checks a local source against the operator's source roots, and never makes one.
type local struct {
	path, device      string
	requireMountPoint bool
	applyFSGroup      bool
}

// takeLocal returns nil for a volume with no local source.
func takeLocal(given attributes, isExported bool) (source *local, err error) {
	source = &local{path: given.take("localPath"), device: given.take("localDevice")}
	switch {
	case source.path == "" && source.device == "":
		return nil, nil
	case source.path != "" && source.device != "":
		return nil, errors.New("attributes localPath and localDevice clash; keep one")
	case source.path != "":
		// A dataset that is not mounted leaves an empty directory, which other nodes would not see.
		source.requireMountPoint, err = given.takeBool("requireMountPoint", isExported)
	}
	if err == nil {
		source.applyFSGroup, err = given.takeBool("applyFSGroup", false)
	}
	return source, err
}

// owningGroup is nil unless the pod may write, since it changes the files.
func (l *local) owningGroup(r *Request) *uint32 {
	gid, err := strconv.ParseUint(r.fsGroup, 10, 32)
	if !l.applyFSGroup || r.Bind.ReadOnly || err != nil {
		return nil
	}
	return new(uint32(gid))
}

// The mount options of a volume that is exported are those of its remote side.
func (l *local) plan(r *Request, isExported bool) (*pb.StartRequest, error) {
	options := r.mountOptions
	if isExported {
		options = nil
	}
	spec := newSpec(r)
	spec.OwningGroup = l.owningGroup(r)
	if l.device != "" {
		if r.fsType == "tmpfs" || strings.HasPrefix(r.fsType, "nfs") {
			return nil, fmt.Errorf("fsType %.64q is not for a disk; give the file system of localDevice", r.fsType)
		}
		// A read-only bind alone would let the file system write to the disk.
		if r.onlyReaders {
			options = slices.Concat(options, []string{"ro"})
		}
		return kernelMount(spec, cmp.Or(r.fsType, "ext4"), l.device, options), nil
	}
	if len(options) > 0 {
		return nil, errors.New("a local directory takes no mountOptions; remove them")
	}
	spec.Source = &pb.Spec_LocalDirectory{LocalDirectory: &pb.LocalDirectory{Path: l.path, RequireMountPoint: l.requireMountPoint}}
	return &pb.StartRequest{Name: unitName("local", spec), Spec: spec}, nil
}

func nfsMount(r *Request, export string) (*pb.StartRequest, error) {
	options := r.mountOptions
	if address, err := url.Parse(export); err == nil && strings.HasPrefix(export, "nfs://") {
		export = strings.TrimSuffix(address.Host, ":"+address.Port()) + ":" + cmp.Or(address.Path, "/")
		if address.Port() != "" {
			options = slices.Concat([]string{"port=" + address.Port()}, options)
		}
	}
	if !strings.Contains(export, ":/") {
		return nil, errors.New("attribute nfs: write it as HOST:/PATH, such as files.example.com:/export")
	}
	return kernelMount(newSpec(r), "nfs", export, options), nil
}

func kernelMount(spec *pb.Spec, fsType, source string, options []string) *pb.StartRequest {
	spec.Source = &pb.Spec_KernelMount{KernelMount: &pb.KernelMount{Type: fsType, Source: source, Options: strings.Join(options, ",")}}
	return &pb.StartRequest{Name: unitName("mount", spec), Spec: spec}
}

// A node directory is known by its namespace and name alone, whichever volume asks for it.
func (p *Planner) nodeDirectory(r *Request, name string, given attributes) (*pb.StartRequest, error) {
	if !directoryName.MatchString(name) {
		return nil, errors.New("attribute nodeDirectory: use up to 63 lower-case letters, digits, dots and dashes")
	}
	size, err := p.Config.NodeDirectorySize.Choose(given.take("size"))
	if err != nil {
		return nil, fmt.Errorf("attribute size: %w", err)
	}
	if err := given.refuseRest("a node directory"); err != nil {
		return nil, err
	}
	if len(r.mountOptions) > 0 {
		return nil, errors.New("a node directory takes no mountOptions; remove them")
	}
	// Empty files take memory too, which `size` does not count.
	options := fmt.Sprintf("size=%d,nr_inodes=%d,mode=0777", size, size/4096+1)
	start := kernelMount(newSpec(r), "tmpfs", "tmpfs", []string{options})
	start.Name = unitName("directory", r.Pod.Namespace, name)
	start.Spec.Labels[LabelVolume], start.Spec.Labels[labelSize] = "nodeDirectory/"+name, size.String()
	return start, nil
}
