package volume

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

// daemonPlan plans the unit of a volume that a profile's daemon serves.
type daemonPlan struct {
	request           *Request
	daemon            source.Daemon
	clusterResolvConf string
	canKeepOpenFiles  bool
}

func (p daemonPlan) start() (*pb.StartRequest, error) {
	profile := p.daemon.Profile
	command, err := p.render()
	if err != nil {
		return nil, err
	}
	secrets, err := p.secrets()
	if err != nil {
		return nil, err
	}

	spec := p.releasedSpec(command)
	program := spec.GetProgram()
	program.ReportArgv = command.Report
	if user := profile.User; user.UID != 0 {
		program.User = &pb.User{Uid: user.UID, Gid: *cmp.Or(user.GID, &user.UID)}
	} else if profile.Capabilities != nil {
		program.Capabilities = &pb.Capabilities{Keep: profile.Capabilities.Names()}
	}
	if profile.StartTimeout > 0 {
		spec.StartTimeout = durationpb.New(profile.StartTimeout)
	}
	if spec.Restart, err = p.restartPolicy(); err != nil {
		return nil, err
	}
	if limits := p.daemon.Limits; program.Cache != nil && limits.Cache > 0 {
		program.Cache.SizeBytes = nilIfZero(limits.Cache + limits.ReadCache)
	}
	if profile.Cache == config.CacheKept {
		program.Cache.Id = p.cacheID(command)
		program.Cache.FormerUnits = p.releasedNames()
	}
	return &pb.StartRequest{Name: p.name(spec), Spec: spec, Secrets: secrets}, nil
}

// restartPolicy is nil unless open files are kept, because the spec is part of the unit's name.
func (p daemonPlan) restartPolicy() (*pb.RestartPolicy, error) {
	pause := *cmp.Or(p.daemon.KeepOpenFiles, &p.daemon.Profile.KeepOpenFiles)
	switch {
	case pause > 0 && p.canKeepOpenFiles:
		return &pb.RestartPolicy{KeepOpenFiles: durationpb.New(time.Duration(pause))}, nil
	case pause > 0 && p.daemon.KeepOpenFiles != nil:
		return nil, errors.New("attribute keepOpenFiles: this node's agent cannot keep open files; " +
			"remove the attribute, or upgrade the agent and give it the host's PID namespace")
	}
	return nil, nil
}

func (p daemonPlan) secrets() (map[string][]byte, error) {
	return secretFiles(p.request, p.daemon.Profile, requiredSecrets(p.daemon.Profile, p.daemon.Values))
}

func (p daemonPlan) render() (config.Command, error) {
	return p.daemon.Profile.Render(p.daemon.Values, p.daemon.Limits, p.request.fsGroup)
}

// name keeps pods with different credentials apart, because the agent does not compare secrets. The
// PersistentVolume determines the Secret, and the service account determines the token.
func (p daemonPlan) name(spec *pb.Spec) string {
	return unitName(p.daemon.ProfileName, spec, p.request.volumeName, p.request.serviceAccount, p.request.fsGroup)
}

// cacheID must not change between releases. The next daemon with this ID takes over the pending uploads.
func (p daemonPlan) cacheID(command config.Command) string {
	return unitName("volume", p.request.Pod.Namespace, p.request.ID, p.daemon.ProfileName, command.Destination)
}

// releasedNames returns the names that release 0.1.0 may have given to this daemon and its cache.
func (p daemonPlan) releasedNames() (names []string) {
	for _, form := range config.ReleasedForms(p.daemon.ProfileName, p.daemon.Profile) {
		old := p
		old.daemon.Profile = form
		// A form that does not render with these attributes was never in use.
		if command, err := old.render(); err == nil {
			names = append(names, old.name(old.releasedSpec(command)))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// releasedSpec builds the spec exactly as release 0.1.0 did, because releasedNames hashes it. Set new fields
// in start instead.
func (p daemonPlan) releasedSpec(command config.Command) *pb.Spec {
	profile := p.daemon.Profile
	spec := newSpec(p.request)
	spec.Source = &pb.Spec_Program{Program: p.releasedProgram(command)}
	spec.Resources = &pb.Resources{
		MemoryRequestBytes: nilIfZero(p.daemon.Limits.Memory),
		MemoryLimitBytes:   nilIfZero(p.daemon.Limits.Memory),
		CpuRequestMillis:   nilIfZero(profile.CPU.Request),
		CpuLimitMillis:     nilIfZero(profile.CPU.Limit),
	}
	spec.Stop.FlushArgv = command.Flush
	if profile.Grace > 0 {
		spec.Stop.Grace = durationpb.New(profile.Grace)
	}
	if p.daemon.ChargeToPod {
		spec.PodUid = p.request.Pod.UID
	}
	spec.Labels[labelProfile] = p.daemon.ProfileName
	required := requiredSecrets(profile, p.daemon.Values)
	spec.Labels[labelSecrets] = strings.Join(required, ",")
	if profile.TokenAudience != "" && slices.Contains(required, config.TokenFile) {
		spec.Labels[labelAudience] = profile.TokenAudience
	}
	return spec
}

func (p daemonPlan) releasedProgram(command config.Command) *pb.Program {
	profile := p.daemon.Profile
	program := &pb.Program{
		Runtime:    profile.Runtime,
		Argv:       command.Argv,
		Env:        command.Env,
		SecretEnv:  map[string]string{},
		ResolvConf: profile.ResolvConf,
		Expand:     true,
	}
	for key, secret := range profile.Secrets {
		if secret.Env != "" {
			program.SecretEnv[secret.Env] = key
		}
	}
	if profile.ClusterDNS {
		program.ResolvConf = p.clusterResolvConf
	}
	if profile.Cache != "" {
		program.Cache = &pb.Cache{Disposable: profile.Cache == config.CacheDisposable}
	}
	return program
}

func nilIfZero[T ~uint64](value T) *uint64 {
	if value == 0 {
		return nil
	}
	return new(uint64(value))
}
