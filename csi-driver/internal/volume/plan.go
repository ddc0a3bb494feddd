// Which kind of volume a request is on this node, and who may share its unit.

package volume

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

// DriverName is the CSI driver's name, and the value of every unit's LabelDriver.
const DriverName = "csi.mountwarden"

// The labels of units. With them the agent holds all that the driver has to know.
const (
	LabelDriver    = "driver"
	LabelVolume    = "volume"
	LabelNamespace = "namespace"
	// LabelPod is the pod that started the unit.
	LabelPod      = "pod"
	labelProfile  = "profile"
	labelSecrets  = "secrets"
	labelSize     = "size"
	labelAudience = "audience"
)

// Planner has what is the same for all volumes of a node.
type Planner struct {
	Config *config.Config
	Node   string
	// ClusterResolvConf is the driver's own /etc/resolv.conf.
	ClusterResolvConf string
}

// attributes are those that nothing has taken yet.
type attributes map[string]string

func (a attributes) take(name string) string {
	defer delete(a, name)
	return a[name]
}

func (a attributes) takeBool(name string, otherwise bool) (bool, error) {
	value, err := config.CleanSwitch(cmp.Or(a.take(name), strconv.FormatBool(otherwise)))
	if err != nil {
		return false, fmt.Errorf("attribute %s: %w", name, err)
	}
	return value == "true", nil
}

func (a attributes) refuseRest(kind string) error {
	if len(a) == 0 {
		return nil
	}
	return fmt.Errorf("attribute %.64q is not allowed in %s; remove it", slices.Min(slices.Collect(maps.Keys(a))), kind)
}

// Plan returns the one call that publishes a volume.
func (p *Planner) Plan(r *Request) (*pb.StartRequest, error) {
	start, err := p.choose(r, maps.Clone(r.attributes))
	if err != nil {
		return nil, err
	}
	start.Spec.Labels[LabelPod] = r.Pod.Name
	start.Binds = []*pb.Bind{r.Bind}
	return start, nil
}

func (p *Planner) choose(r *Request, given attributes) (*pb.StartRequest, error) {
	if name := given.take("nodeDirectory"); name != "" {
		return p.nodeDirectory(r, name, given)
	}
	if emptyDir := given.take("sidecar"); emptyDir != "" {
		return p.sidecar(r, emptyDir, given)
	}
	for _, name := range []string{"localPath", "localDevice", "requireMountPoint", "storageNode", "nfs"} {
		if _, ok := given[name]; ok && r.inline {
			return nil, fmt.Errorf("attribute %s is not allowed in an inline volume; ask the operator for a PersistentVolume", name)
		}
	}
	profile, nfs, storageNode := given.take("profile"), given.take("nfs"), given.take("storageNode")
	isRemote := profile != "" || nfs != ""
	local, err := takeLocal(given, isRemote)
	switch {
	case err != nil:
		return nil, err
	case local == nil && !isRemote:
		return nil, errors.New("the volume has no source; set the attribute profile, localPath, localDevice, nfs, nodeDirectory or sidecar")
	case profile != "" && nfs != "":
		return nil, errors.New("attributes profile and nfs clash; keep one")
	case local == nil && storageNode != "":
		return nil, errors.New("attribute storageNode needs localPath or localDevice, to be used on that node")
	case local != nil && isRemote && storageNode == "":
		return nil, errors.New("attribute storageNode is missing; name the node that has the local source")
	}

	isHere := local != nil && (storageNode == "" || storageNode == p.Node)
	switch {
	case profile != "" && !isHere:
		return p.daemon(r, profile, given)
	case profile == "" && len(given) > 0:
		return nil, given.refuseRest("a volume without a profile")
	case isHere:
		return local.plan(r, isRemote)
	case nfs != "":
		return nfsMount(r, nfs)
	}
	return nil, fmt.Errorf("the volume is on the node %q; give it a nodeAffinity, or add nfs or profile for other nodes", storageNode)
}

// newSpec is for a unit that lasts while some pod has a bind of it, so the driver counts nothing.
func newSpec(r *Request) *pb.Spec {
	return &pb.Spec{
		Target: &pb.Target{Location: &pb.Target_ChosenByAgent{ChosenByAgent: true}},
		Stop:   &pb.StopPolicy{WhenUnbound: true},
		Labels: map[string]string{LabelDriver: DriverName, LabelVolume: r.ID, LabelNamespace: r.Pod.Namespace},
	}
}

// unitName is the same for two pods exactly if all the parts are. It must not change between
// releases: new pods join running units by it, and caches are found by it.
func unitName(kind string, parts ...any) string {
	hash := sha256.New()
	if err := json.NewEncoder(hash).Encode(parts); err != nil {
		panic(err) // Texts and specs always encode.
	}
	return fmt.Sprintf("%s-%x", kind, hash.Sum(nil)[:16])
}

// Join makes a plan the same as the live unit of its name, which another pod has started.
func Join(start *pb.StartRequest, unit *pb.Unit) error {
	theirs, ours := unit.Spec.GetLabels(), start.Spec.Labels
	ours[LabelPod] = theirs[LabelPod]
	if ours[labelSize] != theirs[labelSize] {
		return fmt.Errorf("%s is in use on this node with the size %s; ask for the same, or choose another name",
			ours[LabelVolume], theirs[labelSize])
	}
	return nil
}

// Memory is what a unit counts toward its namespace's share, given the limits that it has or asks for.
func Memory(spec *pb.Spec, limits *pb.Resources) config.Bytes {
	if spec.GetProgram() != nil {
		return config.Bytes(limits.GetMemoryRequestBytes())
	}
	if spec.GetSidecar() != nil {
		return sidecarMemory
	}
	size, _ := config.Sizes{Min: 1, Max: 1 << 50}.Choose(spec.GetLabels()[labelSize])
	return size
}
