package volume

import (
	"errors"
	"fmt"
	"strings"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

// Planner plans the volumes of one node.
type Planner struct {
	config            *config.Config
	node              string
	clusterResolvConf string
}

// NewPlanner returns a planner. clusterResolvConf is the text of the driver's own /etc/resolv.conf.
func NewPlanner(settings *config.Config, node, clusterResolvConf string) *Planner {
	return &Planner{config: settings, node: node, clusterResolvConf: clusterResolvConf}
}

// Plan validates a volume, and returns the one call that publishes it. agent says what the node's agent can do.
func (p *Planner) Plan(r *Request, agent *pb.InfoResponse) (*pb.StartRequest, error) {
	from, err := source.ForNode(p.config, r.parameters, p.node)
	if err != nil {
		return nil, err
	}
	start, err := p.planSource(r, from, agent)
	if err != nil {
		return nil, err
	}
	start.Spec.Labels[LabelPod] = r.Pod.Name
	start.Binds = []*pb.Bind{r.Bind}
	return start, nil
}

func (p *Planner) planSource(r *Request, from source.Source, agent *pb.InfoResponse) (*pb.StartRequest, error) {
	switch from := from.(type) {
	case source.Daemon:
		start, err := daemonPlan{r, from, p.clusterResolvConf, agent.GetCanKeepOpenFiles()}.startWithClaimMemory()
		if err != nil {
			return nil, fmt.Errorf("profile %s: %w", from.ProfileName, err)
		}
		return start, nil
	case source.LocalDirectory:
		return planLocalDirectory(r, from), nil
	case source.Disk:
		return planDisk(r, from), nil
	case source.NFS:
		return kernelMount(newSpec(r), "nfs", from.Export, from.Options), nil
	case source.NodeDirectory:
		return planNodeDirectory(r, from), nil
	case source.Sidecar:
		return planSidecar(r, from)
	}
	return nil, fmt.Errorf("the driver cannot plan a source of type %T; report this as a bug", from)
}

// Rotation returns the new secrets of a running unit, or none if the unit has no daemon.
//
// A rotation replaces all files, and the profile may have changed since the unit started. So Rotation fails
// if it would remove a file that the unit needs.
func (p *Planner) Rotation(r *Request, unit *pb.Unit) (map[string][]byte, error) {
	labels := unit.Spec.GetLabels()
	if labels[labelProfile] == "" {
		return nil, nil
	}
	profile, err := p.config.Profile(labels[labelProfile])
	if err != nil {
		return nil, err
	}
	needed := strings.FieldsFunc(labels[labelSecrets], func(letter rune) bool { return letter == ',' })
	// The daemon would send the token to a service that it is not meant for.
	if labels[labelAudience] != profile.TokenAudience && (labels[labelAudience] != "" || profile.TokenAttribute == "") {
		return nil, errors.New("the profile's tokenAudience has changed; restart the volume's pods")
	}
	files, err := secretFiles(r, profile, needed)
	if err != nil {
		return nil, err
	}
	for _, name := range needed {
		if !hasSecret(files, name, profile) {
			return nil, fmt.Errorf("the daemon needs %s, which the profile no longer lists; restart the volume's pods", name)
		}
	}
	return files, nil
}
