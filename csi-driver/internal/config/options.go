// A volume's mountOptions. Users of other drivers write those where this driver has attributes.

package config

import (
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

// TranslateOptions returns the attributes that a volume's options set.
func (p Profile) TranslateOptions(options []string) (map[string]string, error) {
	attributes := map[string]string{}
	for _, option := range optionSeparator.Split(strings.Join(options, ","), -1) {
		if option = strings.TrimSpace(option); option == "" {
			continue
		}
		attribute, value, err := p.readOption(option)
		if err != nil {
			return nil, err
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

// readOption gives "true" for an option that is only a name.
func (p Profile) readOption(option string) (attribute, value string, err error) {
	parts := optionSyntax.FindStringSubmatch(option)
	name, value := parts[1], strings.Trim(parts[2], `"'`)
	attribute, isKnown := p.MountOptions[canonicalOption(name)]
	if own, isOwn := p.Attributes[attribute]; name == option && !(isOwn && own.takesWords()) {
		value = "true"
	}
	isOn, _ := CleanSwitch(value)
	switch {
	case !isKnown:
		err = fmt.Errorf("mount option %.64q is not allowed; remove it. The profile takes: %s", name, listKeys(p.MountOptions))
	case attribute == "" && isOn != "true":
		err = fmt.Errorf("mount option %.64q takes no value; remove that, or put a comma between two options", name)
	case value == "":
		err = fmt.Errorf("mount option %.64q has no value; give one, or remove the option", name)
	case p.MountOptions.occurIn(value):
		err = fmt.Errorf("mount option %.64q has another option in its value; put a comma between them, or use the attribute %s", name, attribute)
	}
	return attribute, value, err
}

// occurIn reports whether a word after the first is an option, as in "prefix=data uid=1000".
func (m MountOptions) occurIn(value string) bool {
	for i, word := range strings.Fields(value) {
		name, _, _ := strings.Cut(word, "=")
		if _, isKnown := m[canonicalOption(name)]; isKnown && i > 0 {
			return true
		}
	}
	return false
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
