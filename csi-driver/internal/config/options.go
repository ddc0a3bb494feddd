// A volume's mountOptions. Users of other drivers write those where this driver has attributes.

package config

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
)

// MountOptions maps each option that a profile takes to the attribute that it sets. An option that maps to
// nothing is accepted and has no effect.
type MountOptions map[string]string

var (
	// One item of mountOptions may hold several options, as in "uid=1,gid=2" and "--uid 1 --gid 2".
	optionSeparator = regexp.MustCompile(`,|(^|\s)(-o\s|--?)|\n`)
	optionSyntax    = regexp.MustCompile(`^(?s)([^=\s]*)\s*=?\s*(.*)$`)
)

// Translate returns the attributes that a volume's options set. An option with no value sets "true".
func (m MountOptions) Translate(options []string) (map[string]string, error) {
	attributes := map[string]string{}
	for _, option := range optionSeparator.Split(strings.Join(options, ","), -1) {
		parts := optionSyntax.FindStringSubmatch(strings.TrimSpace(option))
		if parts[0] == "" {
			continue
		}
		name, value := canonicalOption(parts[1]), cmp.Or(strings.Trim(parts[2], `"'`), "true")
		attribute, isKnown := m[name]
		if !isKnown {
			return nil, fmt.Errorf("mount option %.64q is not allowed; remove it. The profile takes: %s", parts[1], listKeys(m))
		}
		if earlier, isSet := attributes[attribute]; isSet && earlier != value {
			return nil, fmt.Errorf("mountOptions give %s two values; keep one", attribute)
		}
		if attribute != "" {
			attributes[attribute] = value
		}
	}
	return attributes, nil
}

func canonicalOption(name string) string {
	return strings.Trim(strings.ReplaceAll(strings.ToLower(name), "_", "-"), "-")
}

func (m MountOptions) check(isAttribute func(name string) bool) error {
	for _, option := range sortedKeys(m) {
		if option != canonicalOption(option) {
			return fmt.Errorf("%s: write it as %s, which covers the other spellings", option, canonicalOption(option))
		}
		if m[option] != "" && !isAttribute(m[option]) {
			return fmt.Errorf("%s: the profile has no attribute %q; name one, or give \"\"", option, m[option])
		}
	}
	return nil
}
