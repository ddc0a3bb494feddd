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
// required comes from [requiredSecrets].
func secretFiles(r *Request, profile config.Profile, required []string) (map[string][]byte, error) {
	files := map[string][]byte{}
	for _, key := range slices.Sorted(maps.Keys(profile.Secrets)) {
		secret := profile.Secrets[key]
		if len(secret.Unless) > 0 && !slices.Contains(required, key) {
			continue
		}
		value, err := secretValue(r, key, secret)
		if err != nil {
			return nil, err
		}
		if value != "" {
			files[key] = []byte(value)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(profile.Secrets)) {
		if secret := profile.Secrets[key]; slices.Contains(required, key) && !hasSecret(files, key, profile) {
			names := slices.DeleteFunc(append([]string{secret.Or}, secret.Aliases...), func(name string) bool { return name == "" })
			hint := strings.Join(append([]string{"it"}, names...), " or ")
			return nil, fmt.Errorf("the key %s is missing; give the volume a nodePublishSecretRef to a Secret that has %s", key, hint)
		}
	}
	if audience := profile.TokenAudience; audience != "" && slices.Contains(required, config.TokenFile) {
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

// hasSecret also counts the key that will do instead.
func hasSecret(files map[string][]byte, key string, profile config.Profile) bool {
	return files[key] != nil || files[profile.Secrets[key].Or] != nil
}

// secretValue returns the value under a key or its aliases.
func secretValue(r *Request, key string, secret config.Secret) (string, error) {
	name := key
	for _, alias := range secret.Aliases {
		switch value := strings.TrimSpace(r.secrets[alias]); {
		case value == "":
		case r.secrets[name] == "":
			name = alias
		case strings.TrimSpace(r.secrets[name]) != value:
			return "", fmt.Errorf("the Secret has different values for %s and %s; keep one", name, alias)
		}
	}
	if secret.Env != "" {
		// A Secret that was made from a file usually ends with a newline.
		return strings.TrimSpace(r.secrets[name]), nil
	}
	return cleanPEM(r.secrets[name]), nil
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

// requiredSecrets returns the names of the files that a daemon of this profile and these values must have.
func requiredSecrets(profile config.Profile, values config.Values) (names []string) {
	for key, secret := range profile.Secrets {
		if secret.IsRequired(values) {
			names = append(names, key)
		}
	}
	if profile.TokenAudience != "" && (profile.TokenAttribute == "" || values.Has(profile.TokenAttribute)) {
		names = append(names, config.TokenFile)
	}
	if profile.CABundle != "" {
		names = append(names, config.CABundleFile)
	}
	slices.Sort(names)
	return names
}
