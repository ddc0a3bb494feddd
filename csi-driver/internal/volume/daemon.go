// The volumes that a profile's daemon serves.

package volume

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

// daemon is a volume's choices, checked against its profile.
type daemon struct {
	profileName string
	values      config.Values
	limits      config.Limits
	chargeToPod bool
}

func (p *Planner) daemon(r *Request, name string, given attributes) (*pb.StartRequest, error) {
	profile, err := p.Config.Profile(name)
	if err != nil {
		return nil, err
	}
	start, err := p.planDaemon(r, name, profile, given)
	if err != nil {
		return nil, fmt.Errorf("profile %s: %w", name, err)
	}
	return start, nil
}

func (p *Planner) planDaemon(r *Request, name string, profile config.Profile, given attributes) (*pb.StartRequest, error) {
	chosen, err := p.admitDaemon(r, name, profile, given)
	if err != nil {
		return nil, err
	}
	command, err := profile.Render(chosen.values, chosen.limits, r.fsGroup)
	if err != nil {
		return nil, err
	}
	secrets, err := r.secretFiles(profile)
	if err != nil {
		return nil, err
	}

	spec := p.basicSpec(r, chosen, profile, command)
	spec.GetProgram().ReportArgv = command.Report
	if user := profile.User; user.UID != 0 {
		spec.GetProgram().User = &pb.User{Uid: user.UID, Gid: *cmp.Or(user.GID, &user.UID)}
	} else if profile.Capabilities != nil {
		spec.GetProgram().Capabilities = &pb.Capabilities{Keep: profile.Capabilities.Names()}
	}
	if profile.StartTimeout > 0 {
		spec.StartTimeout = durationpb.New(profile.StartTimeout)
	}
	cache := spec.GetProgram().Cache
	if cache != nil {
		cache.SizeBytes = unlessZero(chosen.limits.Cache)
	}
	if profile.Cache == config.CacheKept {
		cache.Id, cache.FormerUnits = cacheID(r, name, command), p.releasedNames(r, chosen, profile)
	}
	return &pb.StartRequest{Name: daemonName(r, chosen, spec), Spec: spec, Secrets: secrets}, nil
}

func (p *Planner) admitDaemon(r *Request, name string, profile config.Profile, given attributes) (chosen daemon, err error) {
	if profile.PersistentOnly && r.inline {
		return chosen, errors.New("is not allowed in an inline volume; ask the operator for a PersistentVolume")
	}
	if len(r.mountOptions) > 0 {
		return chosen, errors.New("takes no mountOptions; use its attributes, and readOnly")
	}
	chosen = daemon{profileName: name, limits: config.Limits{Cache: profile.CacheSize.Default}}
	if chosen.limits.Memory, err = profile.Memory.Choose(given.take("memory")); err != nil {
		return chosen, fmt.Errorf("attribute memory: %w", err)
	}
	if sizes := profile.CacheSize; profile.TakesCacheSize() {
		// No budget counts the disk, so a pod's author may only ask for less.
		if r.inline {
			sizes.Max = sizes.Default
		}
		if chosen.limits.Cache, err = sizes.Choose(given.take("cacheSize")); err != nil {
			return chosen, fmt.Errorf("attribute cacheSize: %w", err)
		}
	}
	if chosen.chargeToPod, err = given.takeBool("chargeToPod", false); err != nil {
		return chosen, err
	}
	chosen.values, err = p.Config.Admit(profile, given, r.inline)
	return chosen, err
}

// The spec has the volume, the namespace and all options. The agent does not compare secrets, so the
// rest is what decides them: the PersistentVolume names the Secret, and a token is the account's.
func daemonName(r *Request, chosen daemon, spec *pb.Spec) string {
	return unitName(chosen.profileName, spec, r.name, r.serviceAccount, r.fsGroup)
}

// cacheID must be the same in every release: a cache with pending uploads goes to the next daemon that has it.
func cacheID(r *Request, profileName string, command config.Command) string {
	return unitName("volume", r.Pod.Namespace, r.ID, profileName, command.Destination)
}

// releasedNames are those that release 0.1.0 may have given this daemon, and so its cache.
func (p *Planner) releasedNames(r *Request, chosen daemon, profile config.Profile) (names []string) {
	for _, form := range profile.AsReleased(chosen.profileName) {
		// A form that does not fit the profile's attributes was never in use.
		if command, err := form.Render(chosen.values, chosen.limits, r.fsGroup); err == nil {
			names = append(names, daemonName(r, chosen, p.basicSpec(r, chosen, form, command)))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// basicSpec is the spec as release 0.1.0 made it, which releasedNames relies on. Set new fields in planDaemon.
func (p *Planner) basicSpec(r *Request, chosen daemon, profile config.Profile, command config.Command) *pb.Spec {
	spec := newSpec(r)
	spec.Source = &pb.Spec_Program{Program: p.program(profile, command)}
	spec.Resources = &pb.Resources{
		MemoryRequestBytes: unlessZero(chosen.limits.Memory),
		MemoryLimitBytes:   unlessZero(chosen.limits.Memory),
		CpuRequestMillis:   unlessZero(profile.CPU.Request),
		CpuLimitMillis:     unlessZero(profile.CPU.Limit),
	}
	spec.Stop.FlushArgv = command.Flush
	if profile.Grace > 0 {
		spec.Stop.Grace = durationpb.New(profile.Grace)
	}
	if chosen.chargeToPod {
		spec.PodUid = r.Pod.UID
	}
	spec.Labels[labelProfile], spec.Labels[labelSecrets] = chosen.profileName, strings.Join(neededFiles(profile), ",")
	if profile.TokenAudience != "" {
		spec.Labels[labelAudience] = profile.TokenAudience
	}
	return spec
}

func (p *Planner) program(profile config.Profile, command config.Command) *pb.Program {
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
		program.ResolvConf = p.ClusterResolvConf
	}
	if profile.Cache != "" {
		program.Cache = &pb.Cache{Disposable: profile.Cache == config.CacheDisposable}
	}
	return program
}

func unlessZero[T ~uint64](value T) *uint64 {
	if value == 0 {
		return nil
	}
	return new(uint64(value))
}
