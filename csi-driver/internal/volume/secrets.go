// A daemon's secret files: keys of the volume's Secret, the pod's token, and the profile's CA bundle.

package volume

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"mountwarden.invalid/csi-driver/internal/config"
)

// secretFiles returns a daemon's secret files. It omits the Secret's keys that the profile does not list.
func secretFiles(r *Request, profile config.Profile) (map[string][]byte, error) {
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

// cleanPEM repairs a pasted key. OpenSSH rejects a key that is indented, has CRLF line endings, or has no
// final newline.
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

// requiredSecrets returns the names of the files that a daemon of this profile must have.
func requiredSecrets(profile config.Profile) (names []string) {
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
