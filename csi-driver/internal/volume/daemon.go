// The volumes that a profile's daemon serves.

package volume

import (
	"errors"
	"fmt"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

func (p *Planner) daemon(r *Request, name string, given attributes) (*pb.StartRequest, error) {
	profile, err := p.Config.Profile(name)
	if err != nil {
		return nil, err
	}
	spec, err := p.daemonSpec(r, profile, given)
	if err != nil {
		return nil, fmt.Errorf("profile %s: %w", name, err)
	}
	secrets, err := r.secretFiles(profile)
	if err != nil {
		return nil, fmt.Errorf("profile %s: %w", name, err)
	}
	spec.Labels[labelProfile], spec.Labels[labelSecrets] = name, strings.Join(neededFiles(profile), ",")
	if profile.TokenAudience != "" {
		spec.Labels[labelAudience] = profile.TokenAudience
	}
	// The spec has the volume, the namespace and all options. The agent does not compare secrets, so
	// the rest is what decides them: the PersistentVolume names the Secret, and a token is the account's.
	unit := unitName(name, spec, r.name, r.serviceAccount, r.fsGroup)
	return &pb.StartRequest{Name: unit, Spec: spec, Secrets: secrets}, nil
}

func (p *Planner) daemonSpec(r *Request, profile config.Profile, given attributes) (*pb.Spec, error) {
	if profile.PersistentOnly && r.inline {
		return nil, errors.New("is not allowed in an inline volume; ask the operator for a PersistentVolume")
	}
	if len(r.mountOptions) > 0 {
		return nil, errors.New("takes no mountOptions; use its attributes, and readOnly")
	}
	memory, err := profile.Memory.Choose(given.take("memory"))
	if err != nil {
		return nil, fmt.Errorf("attribute memory: %w", err)
	}
	chargeToPod, err := given.takeBool("chargeToPod", false)
	if err != nil {
		return nil, err
	}
	values, err := p.Config.Admit(profile, given, r.inline)
	if err != nil {
		return nil, err
	}
	command, err := profile.Render(values, memory, r.fsGroup)
	if err != nil {
		return nil, err
	}

	spec := newSpec(r)
	spec.Source = &pb.Spec_Program{Program: p.program(profile, command)}
	spec.Resources = &pb.Resources{
		MemoryRequestBytes: unlessZero(memory),
		MemoryLimitBytes:   unlessZero(memory),
		CpuRequestMillis:   unlessZero(profile.CPU.Request),
		CpuLimitMillis:     unlessZero(profile.CPU.Limit),
	}
	spec.Stop.FlushArgv = command.Flush
	if profile.Grace > 0 {
		spec.Stop.Grace = durationpb.New(profile.Grace)
	}
	if chargeToPod {
		spec.PodUid = r.Pod.UID
	}
	return spec, nil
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
