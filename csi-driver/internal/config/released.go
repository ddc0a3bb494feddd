// Release 0.1.0 named a cache after its daemon's whole command line. To find those caches, the driver must be
// able to rebuild those command lines.

package config

import (
	"maps"
	"sync"

	"go.yaml.in/yaml/v3"
)

// releasedText holds the old values of what has changed in the shipped profiles that keep a cache. Extend it
// with each further change.
const releasedText = `
rclone-s3:
  args:
    - mount
    - "store:{{.bucket}}{{with .prefix}}/{{.}}{{end}}"
    - $(MOUNTWARDEN_TARGET)
    - --allow-other
    - "{{with .fsGroup}}--gid={{.}}{{end}}"
    - "--umask={{if .fsGroup}}007{{else}}000{{end}}"
    - --cache-dir=$(MOUNTWARDEN_CACHE)
    - --vfs-cache-mode=writes
    - --vfs-cache-max-size=1G
    - --vfs-cache-max-age=10m
    - --vfs-write-back=2s
    - --dir-cache-time=10s
    - "--s3-directory-markers={{.directoryMarkers}}"
    - "--transfers={{div .memoryMiB 64}}"
    - "--buffer-size={{div .memoryMiB 64}}M"
    - --s3-upload-concurrency=2
    - --multi-thread-streams=2
  env:
    RCLONE_CA_CERT: "{{.caBundle}}"
    RCLONE_GID: null
    RCLONE_UID: null
    SSL_CERT_FILE: null
`

var released = sync.OnceValue(func() (profiles map[string]Profile) {
	if err := yaml.Unmarshal([]byte(releasedText), &profiles); err != nil {
		panic(err) // The text is a constant.
	}
	return profiles
})

// ReleasedForms returns the forms that a profile may have had in release 0.1.0. The chart merges the
// operator's values into a shipped profile, so the args and the env may each be the operator's own.
func ReleasedForms(name string, p Profile) []Profile {
	old, hasChanged := released()[name]
	if !hasChanged {
		return []Profile{p}
	}
	oldEnv := map[string]Template{}
	maps.Copy(oldEnv, p.Env)
	maps.Copy(oldEnv, old.Env)
	var forms []Profile
	for _, args := range [][]Template{old.Args, p.Args} {
		for _, env := range []map[string]Template{oldEnv, p.Env} {
			form := p
			form.Args, form.Env = args, env
			forms = append(forms, form)
		}
	}
	return forms
}
