package fake

import (
	"cmp"
	"context"
	"io"
	"maps"
	"path"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const owner = "root"

// server implements the agent's gRPC service.
type server struct {
	pb.UnimplementedAgentServiceServer
	Options
	units unitTable
	// Maps each runtime's name to its current digest.
	runtimes map[string]string
}

func newServer(options Options) server {
	options.MemoryBudget = cmp.Or(options.MemoryBudget, 4<<30)
	if len(options.MountRoots) == 0 {
		options.MountRoots = []string{"/var/lib/kubelet"}
	}
	return server{Options: options, units: unitTable{}, runtimes: map[string]string{}}
}

func (s *server) Start(_ context.Context, request *pb.StartRequest) (*pb.StartResponse, error) {
	if err := checkStart(s.MountRoots, request); err != nil {
		return nil, err
	}
	u, exists := s.units[request.Name]
	var err error
	switch {
	case !exists || u.hasEnded():
		u, err = s.admit(request)
	case !proto.Equal(u.sent, request.Spec):
		err = status.Errorf(codes.AlreadyExists, "%s exists with another spec", request.Name)
	default:
		err = u.checkAnswers()
	}
	if err != nil {
		return nil, err
	}
	for _, bind := range request.Binds {
		if err := s.units.bind(u, "binds.target", bind); err != nil {
			s.units.stopIfUnbound(u)
			return nil, err
		}
	}
	return &pb.StartResponse{Unit: u.redacted()}, nil
}

// admit creates a unit, or revives a failed unit of the same name.
func (s *server) admit(request *pb.StartRequest) (*unit, error) {
	name, spec := request.Name, request.Spec
	u := &unit{Unit: &pb.Unit{Name: name, Spec: spec, Owner: owner}, sent: spec, secrets: request.Secrets}
	if program := spec.GetProgram(); program != nil {
		u.Resources = withDefaults(spec.Resources)
		if u.RuntimeDigest = s.runtimes[program.Runtime]; program.Runtime != "" && u.RuntimeDigest == "" {
			return nil, status.Errorf(codes.FailedPrecondition, "there is no runtime %s; import it", program.Runtime)
		}
	}
	if spec.PodUid != "" && s.Pods != nil && !slices.Contains(s.Pods, spec.PodUid) {
		return nil, status.Errorf(codes.FailedPrecondition, "the pod %s has no cgroup on this node", spec.PodUid)
	}
	if err := s.units.checkRoom(name, u.Spec, u.Resources, s.MemoryBudget); err != nil {
		return nil, err
	}
	if spec.Target.GetChosenByAgent() {
		u.Target = "/run/mountwarden/mnt/" + name
	} else if spec.Target != nil {
		u.Target = path.Clean(spec.Target.GetPath())
	}

	if failed, ok := s.units[name]; ok && failed.isRevivedBy(spec) {
		if err := cmp.Or(s.units.checkTargetIsFree("spec.target.path", u.Target), checkSharing("spec.pod_uid", spec, failed.Binds)); err != nil {
			return nil, err
		}
		u.Run, u.Binds, u.LastEnding = failed.Run, failed.Binds, failed.LastEnding
	} else {
		delete(s.units, name)
		if spec.Target != nil {
			if err := cmp.Or(s.units.checkTargetIsFree("spec.target.path", u.Target), s.units.checkFirstBinds(u.Target, request.Binds)); err != nil {
				return nil, err
			}
		}
	}
	u.stats = &pb.StatsResponse{TotalBytes: 1 << 40, AvailableBytes: 1 << 40, TotalInodes: 1 << 20, AvailableInodes: 1 << 20}
	if spec.GetProgram().GetCache() != nil {
		u.stats.CacheBytes = proto.Uint64(0)
	}
	u.run()
	s.units[name] = u
	return u, nil
}

func (s *server) Stop(_ context.Context, request *pb.StopRequest) (*pb.StopResponse, error) {
	if err := checkName("name", request.Name); err != nil {
		return nil, err
	}
	return &pb.StopResponse{Result: s.units.stop(request.Name)}, nil
}

func (s *server) Bind(_ context.Context, request *pb.BindRequest) (*pb.BindResponse, error) {
	if err := checkBind(s.MountRoots, "bind", request.Bind); err != nil {
		return nil, err
	}
	u, err := s.units.find(request.Name)
	if err != nil {
		return nil, err
	}
	return &pb.BindResponse{}, s.units.bind(u, "bind.target", request.Bind)
}

func (s *server) Unbind(_ context.Context, request *pb.UnbindRequest) (*pb.UnbindResponse, error) {
	if err := checkAbsolute("target", request.Target); err != nil {
		return nil, err
	}
	for _, u := range s.units {
		if i := u.bindIndex(request.Target); i >= 0 {
			u.Binds = slices.Delete(u.Binds, i, i+1)
			return &pb.UnbindResponse{StopResult: s.units.stopIfUnbound(u)}, nil
		}
	}
	return &pb.UnbindResponse{}, nil
}

func (s *server) SetLimits(_ context.Context, request *pb.SetLimitsRequest) (*pb.SetLimitsResponse, error) {
	u, err := s.units.find(request.Name)
	switch {
	case err != nil:
		return nil, err
	case u.Spec.GetProgram() == nil:
		return nil, invalid("name", u.Name+" has no program to limit")
	case u.hasEnded():
		return nil, status.Errorf(codes.FailedPrecondition, "%s has ended; start it", u.Name)
	}
	requested, limits := cmp.Or(request.Resources, &pb.Resources{}), proto.CloneOf(u.Resources)
	if limits.GetMemoryRequestBytes() == limits.GetMemoryLimitBytes() {
		limits.MemoryRequestBytes = cmp.Or(requested.MemoryLimitBytes, limits.MemoryRequestBytes)
	}
	if limits.CpuLimitMillis != nil && limits.GetCpuRequestMillis() == *limits.CpuLimitMillis {
		limits.CpuRequestMillis = cmp.Or(requested.CpuLimitMillis, limits.CpuRequestMillis)
	}
	proto.Merge(limits, requested)
	if err := cmp.Or(checkResources("resources", limits), s.units.checkRoom(u.Name, u.Spec, limits, s.MemoryBudget)); err != nil {
		return nil, err
	}
	u.Resources = limits
	return &pb.SetLimitsResponse{Unit: u.redacted()}, nil
}

func (s *server) SetSecrets(_ context.Context, request *pb.SetSecretsRequest) (*pb.SetSecretsResponse, error) {
	u, err := s.units.find(request.Name)
	if err != nil {
		return nil, err
	}
	if err := checkSecrets(request.Secrets, u.Spec); err != nil {
		return nil, err
	}
	u.secrets = request.Secrets
	return &pb.SetSecretsResponse{}, nil
}

func (s *server) Stats(_ context.Context, request *pb.StatsRequest) (*pb.StatsResponse, error) {
	u, err := s.units.find(request.Name)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(checkMounts(u.Spec), u.checkAnswers()); err != nil {
		return nil, err
	}
	return u.stats, nil
}

func (s *server) Get(_ context.Context, request *pb.GetRequest) (*pb.GetResponse, error) {
	u, err := s.units.find(request.Name)
	if err != nil {
		return nil, err
	}
	return &pb.GetResponse{Unit: u.redacted()}, nil
}

func (s *server) List(_ context.Context, request *pb.ListRequest) (*pb.ListResponse, error) {
	reply := &pb.ListResponse{}
units:
	for _, name := range slices.Sorted(maps.Keys(s.units)) {
		redacted := s.units[name].redacted()
		isThere := func(bind *pb.Bind) bool { return path.Clean(bind.Target) == path.Clean(request.Target) }
		if request.Target != "" && !isThere(&pb.Bind{Target: redacted.Target}) && !slices.ContainsFunc(redacted.Binds, isThere) {
			continue
		}
		if request.OmitUsage {
			redacted.Usage = nil
		}
		for key, wanted := range request.Labels {
			if value, ok := redacted.Spec.Labels[key]; !ok || value != wanted {
				continue units
			}
		}
		if program := redacted.Spec.GetProgram(); program != nil {
			program.Argv, program.Env = program.Argv[:1], nil
		}
		if stop := redacted.Spec.Stop; len(stop.GetFlushArgv()) > 0 {
			stop.FlushArgv = stop.FlushArgv[:1]
		}
		reply.Units = append(reply.Units, redacted)
	}
	return reply, nil
}

func (s *server) Info(context.Context, *pb.InfoRequest) (*pb.InfoResponse, error) {
	units, requested := s.units.admitted("")
	return &pb.InfoResponse{
		Version:              "fake",
		Owner:                owner,
		MountRoots:           s.MountRoots,
		MemoryBudgetBytes:    s.MemoryBudget,
		MemoryRequestedBytes: requested,
		Units:                units,
		MaxUnits:             maxUnits,
		MemoryLeftBytes:      s.MemoryBudget - requested,
		UnitsLeft:            maxUnits - units,
		Defaults:             withDefaults(nil),
		CanKeepOpenFiles:     true,
	}, nil
}

func (s *server) ImportRuntime(stream pb.AgentService_ImportRuntimeServer) error {
	first, err := stream.Recv()
	if err != nil && err != io.EOF {
		return err
	}
	header := first.GetHeader()
	if err := checkName("header.name", header.GetName()); err != nil {
		return err
	}
	if header.Digest != "" && !digestPattern.MatchString(header.Digest) {
		return invalid("header.digest", "is not sha256: and 64 lower-case hex digits")
	}
	digest := header.Digest
	if digest == "" || !s.hasDigest(digest) {
		if digest, err = receiveArchive(stream, digest); err != nil {
			return err
		}
	}
	s.runtimes[header.Name] = digest
	return stream.SendAndClose(&pb.ImportRuntimeResponse{Digest: digest})
}

// hasDigest reports whether a name or a unit still refers to a runtime version.
func (s *server) hasDigest(digest string) bool {
	digests := slices.Collect(maps.Values(s.runtimes))
	for _, u := range s.units {
		digests = append(digests, u.RuntimeDigest)
	}
	return slices.Contains(digests, digest)
}

func (s *server) ListRuntimes(context.Context, *pb.ListRuntimesRequest) (*pb.ListRuntimesResponse, error) {
	reply := &pb.ListRuntimesResponse{}
	for _, name := range slices.Sorted(maps.Keys(s.runtimes)) {
		reply.Runtimes = append(reply.Runtimes, &pb.Runtime{Name: name, Digest: s.runtimes[name], Owner: owner})
	}
	return reply, nil
}
