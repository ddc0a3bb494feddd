// The commands that make and remove a claim's folder.

package volume

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

// ClaimCommands get the environment and the secrets that the volume's daemon would get.
type ClaimCommands struct {
	Runtime        string
	Create, Delete []string
	Env            map[string]string
	Secrets        map[string][]byte
}

// PlanClaimCommands takes the keys of a Secret, or nil. It calls newToken if the volume has workload identity and
// there are no keys.
func PlanClaimCommands(daemon source.Daemon, keys map[string]string, newToken func(audience string) (string, error)) (ClaimCommands, error) {
	profile := daemon.Profile
	if keys != nil && profile.TokenAttribute != "" {
		daemon.Values = maps.Clone(daemon.Values)
		daemon.Values[profile.TokenAttribute] = ""
	}
	plan := daemonPlan{request: &Request{secrets: keys}, daemon: daemon}
	if profile.TokenAudience != "" && slices.Contains(requiredSecrets(profile, daemon.Values), config.TokenFile) {
		token, err := newToken(profile.TokenAudience)
		if err != nil {
			return ClaimCommands{}, err
		}
		// As kubelet sends it. Strings always encode.
		tokens, _ := json.Marshal(map[string]map[string]string{profile.TokenAudience: {"token": token}})
		plan.request.tokens = string(tokens)
	}
	command, err := plan.render()
	if err != nil {
		return ClaimCommands{}, err
	}
	secrets, err := plan.secrets()
	if err != nil {
		return ClaimCommands{}, errors.New(strings.Replace(err.Error(), "give the volume a nodePublishSecretRef to", "give the class", 1))
	}
	for key, secret := range profile.Secrets {
		if secret.Env != "" {
			command.ClaimEnv[secret.Env] = string(secrets[key])
		}
	}
	return ClaimCommands{
		Runtime: cmp.Or(profile.Claims.Runtime, profile.Runtime),
		Create:  command.Create, Delete: command.Delete, Env: command.ClaimEnv, Secrets: secrets,
	}, nil
}
