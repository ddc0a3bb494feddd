// The calls that start, stop, change and show units.

package fake

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const owner = "root"

type node struct {
	pb.UnimplementedAgentServiceServer
	Options
	units map[string]*unit
	// From a name to its current digest.
	runtimes map[string]string
}

type unit struct {
	*pb.Unit
	secrets map[string][]byte
	stats   *pb.StatsResponse
}

func newNode(options Options) node {
	options.MemoryBudget = cmp.Or(options.MemoryBudget, 4<<30)
	if len(options.MountRoots) == 0 {
		options.MountRoots = []string{"/var/lib/kubelet"}
	}
	return node{Options: options, units: map[string]*unit{}, runtimes: map[string]string{}}
}

func (n *node) find(name string) (*unit, error) {
	if err := checkName("name", name); err != nil {
		return nil, err
	}
	if u, ok := n.units[name]; ok {
		return u, nil
	}
	return nil, status.Errorf(codes.NotFound, "there is no unit %s", name)
}

func (u *unit) run() {
	u.State, u.Health = pb.State_STATE_READY, pb.Health_HEALTH_OK
	u.Run++
}

func (u *unit) crash() {
	policy := cmp.Or(u.Spec.Restart, &pb.RestartPolicy{})
	restarts := policy.Mode == pb.RestartMode_RESTART_MODE_ON_FAILURE ||
		policy.Mode == pb.RestartMode_RESTART_MODE_UNSPECIFIED && u.Spec.Target != nil
	u.State, u.Health = pb.State_STATE_FAILED, pb.Health_HEALTH_UNSPECIFIED
	if restarts && valueOr(policy.MaxRestarts, 100) > 0 {
		u.State = pb.State_STATE_RESTARTING
	}
	u.LastEnding = &pb.Ending{Run: u.Run, Reason: pb.Reason_REASON_SIGNALLED, Signal: proto.Int32(9), Message: "was killed"}
}

func (u *unit) hasEnded() bool {
	return u.State == pb.State_STATE_FAILED
}

func (u *unit) checkAnswers() error {
	if u.State != pb.State_STATE_READY {
		return status.Errorf(codes.Unavailable, "the mount of %s is down", u.Name)
	}
	return nil
}

// shown is the unit as replies have it, without the values of its variables.
func (u *unit) shown() *pb.Unit {
	shown := proto.CloneOf(u.Unit)
	for name := range shown.Spec.GetProgram().GetEnv() {
		shown.Spec.GetProgram().Env[name] = ""
	}
	return shown
}

func (n *node) Start(_ context.Context, request *pb.StartRequest) (*pb.StartResponse, error) {
	if err := n.checkStart(request); err != nil {
		return nil, err
	}
	u, exists := n.units[request.Name]
	var err error
	switch {
	case !exists || u.hasEnded():
		u, err = n.admit(request)
	case !proto.Equal(u.Spec, request.Spec):
		err = status.Errorf(codes.AlreadyExists, "%s exists with another spec", request.Name)
	default:
		err = u.checkAnswers()
	}
	if err != nil {
		return nil, err
	}
	for _, bind := range request.Binds {
		if err := n.bind(u, bind); err != nil {
			n.stopIfUnbound(u)
			return nil, err
		}
	}
	return &pb.StartResponse{Unit: u.shown()}, nil
}

func (n *node) admit(request *pb.StartRequest) (*unit, error) {
	name, spec := request.Name, request.Spec
	u := &unit{Unit: &pb.Unit{Name: name, Spec: spec, Owner: owner}, secrets: request.Secrets}
	if program := spec.GetProgram(); program != nil {
		u.Resources = withDefaults(spec.Resources)
		if u.RuntimeDigest = n.runtimes[program.Runtime]; program.Runtime != "" && u.RuntimeDigest == "" {
			return nil, status.Errorf(codes.FailedPrecondition, "there is no runtime %s; import it", program.Runtime)
		}
	}
	if spec.PodUid != "" && n.Pods != nil && !slices.Contains(n.Pods, spec.PodUid) {
		return nil, status.Errorf(codes.FailedPrecondition, "the pod %s has no cgroup on this node", spec.PodUid)
	}
	if err := n.checkRoom(name, u.Spec, u.Resources); err != nil {
		return nil, err
	}
	if spec.Target.GetChosenByAgent() {
		u.Target = "/run/mountwarden/mnt/" + name
	} else if spec.Target != nil {
		u.Target = path.Clean(spec.Target.GetPath())
		if other := n.holder(u.Target); other != nil && other.Name != name && !other.hasEnded() {
			return nil, invalid("spec.target.path", "holds the mount of "+other.Name)
		}
	}
	if old, ok := n.units[name]; ok && proto.Equal(old.Spec, spec) {
		u.Run, u.Binds, u.LastEnding = old.Run, old.Binds, old.LastEnding
	}
	u.stats = &pb.StatsResponse{TotalBytes: 1 << 40, AvailableBytes: 1 << 40, TotalInodes: 1 << 20, AvailableInodes: 1 << 20}
	if spec.GetProgram().GetCache() != nil {
		u.stats.CacheBytes = proto.Uint64(0)
	}
	u.run()
	n.units[name] = u
	return u, nil
}

func (n *node) Stop(_ context.Context, request *pb.StopRequest) (*pb.StopResponse, error) {
	if err := checkName("name", request.Name); err != nil {
		return nil, err
	}
	return &pb.StopResponse{Result: n.stop(request.Name)}, nil
}

func (n *node) stop(name string) *pb.StopResult {
	defer delete(n.units, name)
	if u, ok := n.units[name]; ok && u.State != pb.State_STATE_READY && len(u.Spec.Stop.GetFlushArgv()) > 0 {
		return &pb.StopResult{Outcome: pb.StopOutcome_STOP_OUTCOME_FORCED, Message: "the daemon was down, so it could not flush"}
	}
	return &pb.StopResult{Outcome: pb.StopOutcome_STOP_OUTCOME_CLEAN}
}

func (n *node) SetSecrets(_ context.Context, request *pb.SetSecretsRequest) (*pb.SetSecretsResponse, error) {
	u, err := n.find(request.Name)
	if err != nil {
		return nil, err
	}
	if err := checkSecrets(request.Secrets, u.Spec); err != nil {
		return nil, err
	}
	u.secrets = request.Secrets
	return &pb.SetSecretsResponse{}, nil
}

func (n *node) Stats(_ context.Context, request *pb.StatsRequest) (*pb.StatsResponse, error) {
	u, err := n.find(request.Name)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(checkMounts(u.Spec), u.checkAnswers()); err != nil {
		return nil, err
	}
	return u.stats, nil
}

func (n *node) Get(_ context.Context, request *pb.GetRequest) (*pb.GetResponse, error) {
	u, err := n.find(request.Name)
	if err != nil {
		return nil, err
	}
	return &pb.GetResponse{Unit: u.shown()}, nil
}

func (n *node) List(_ context.Context, request *pb.ListRequest) (*pb.ListResponse, error) {
	reply := &pb.ListResponse{}
units:
	for _, name := range slices.Sorted(maps.Keys(n.units)) {
		shown := n.units[name].shown()
		isThere := func(bind *pb.Bind) bool { return path.Clean(bind.Target) == path.Clean(request.Target) }
		if request.Target != "" && !isThere(&pb.Bind{Target: shown.Target}) && !slices.ContainsFunc(shown.Binds, isThere) {
			continue
		}
		if request.OmitUsage {
			shown.Usage = nil
		}
		for key, wanted := range request.Labels {
			if value, ok := shown.Spec.Labels[key]; !ok || value != wanted {
				continue units
			}
		}
		if program := shown.Spec.GetProgram(); program != nil {
			program.Argv, program.Env = program.Argv[:1], nil
		}
		if stop := shown.Spec.Stop; len(stop.GetFlushArgv()) > 0 {
			stop.FlushArgv = stop.FlushArgv[:1]
		}
		reply.Units = append(reply.Units, shown)
	}
	return reply, nil
}
