// A daemon's secret files: keys of the volume's Secret, the pod's token, and the profile's CA bundle.

package volume

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

// Keys that the profile does not list stay behind.
func (r *Request) secretFiles(profile config.Profile) (map[string][]byte, error) {
	files := map[string][]byte{}
	for _, key := range slices.Sorted(maps.Keys(profile.Secrets)) {
		secret, value := profile.Secrets[key], r.secrets[key]
		if secret.Env != "" {
			// A Secret that was made from a file usually ends with a newline.
			value = strings.TrimSpace(value)
		} else {
			value = cleanPEM(value)
		}
		if value != "" {
			files[key] = []byte(value)
		} else if !secret.Optional {
			return nil, fmt.Errorf("the key %s is missing; give the volume a nodePublishSecretRef to a Secret that has it", key)
		}
	}
	if audience := profile.TokenAudience; audience != "" {
		var tokens map[string]struct{ Token string }
		if json.Unmarshal([]byte(r.tokens), &tokens) != nil || tokens[audience].Token == "" {
			return nil, fmt.Errorf("kubelet sent no token for the audience %q; add it to tokenRequests in the CSIDriver", audience)
		}
		files[config.TokenFile] = []byte(tokens[audience].Token)
	}
	if profile.CABundle != "" {
		files[config.CABundleFile] = []byte(profile.CABundle)
	}
	return files, nil
}

// OpenSSH refuses a key that is indented, has Windows' line ends, or lacks its last one.
func cleanPEM(value string) string {
	text := strings.TrimSpace(strings.TrimPrefix(value, "\ufeff"))
	if !strings.HasPrefix(text, "-----BEGIN ") {
		return value
	}
	var clean strings.Builder
	for line := range strings.Lines(text) {
		clean.WriteString(strings.TrimSpace(line) + "\n")
	}
	return clean.String()
}

// neededFiles are those that a daemon of this profile cannot do without.
func neededFiles(profile config.Profile) (names []string) {
	for key, secret := range profile.Secrets {
		if !secret.Optional {
			names = append(names, key)
		}
	}
	if profile.TokenAudience != "" {
		names = append(names, config.TokenFile)
	}
	if profile.CABundle != "" {
		names = append(names, config.CABundleFile)
	}
	slices.Sort(names)
	return names
}

// Rotation returns the new secrets of a running unit, or none if it has no daemon. The unit may be
// older than its profile, and a rotation replaces all files, so it fails if one would be taken away.
func (p *Planner) Rotation(r *Request, unit *pb.Unit) (map[string][]byte, error) {
	labels := unit.Spec.GetLabels()
	if labels[labelProfile] == "" {
		return nil, nil
	}
	profile, err := p.Config.Profile(labels[labelProfile])
	if err != nil {
		return nil, err
	}
	// The daemon would send the token to a service that it is not meant for.
	if labels[labelAudience] != profile.TokenAudience {
		return nil, errors.New("its profile has another tokenAudience now; restart its pods")
	}
	files, err := r.secretFiles(profile)
	if err != nil {
		return nil, err
	}
	for name := range strings.SplitSeq(labels[labelSecrets], ",") {
		if name != "" && files[name] == nil {
			return nil, fmt.Errorf("the daemon needs %s, which its profile no longer has; restart its pods", name)
		}
	}
	return files, nil
}
