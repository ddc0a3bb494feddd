// What a volume may say to a profile. This is the only way for a tenant's text to reach a daemon,
// which runs as root on the host's network.

package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Attribute has one kind of bound: a kind of text, a pattern, a range of whole numbers, or the schemes
// of an endpoint. A pattern may also narrow a kind.
type Attribute struct {
	Kind    string `yaml:"kind"`
	Pattern string `yaml:"pattern"`
	// Hint says what the pattern wants, as in "give HINT".
	Hint      string   `yaml:"hint"`
	Min       uint64   `yaml:"min"`
	Max       uint64   `yaml:"max"`
	Schemes   []string `yaml:"schemes"`
	AllowPath bool     `yaml:"allowPath"`
	Default   string   `yaml:"default"`
	Optional  bool     `yaml:"optional"`
}

var (
	// It holds under any pattern. So no value can be a flag, end an item of an option list, open a
	// quote or be a placeholder of the agent's.
	harmless = regexp.MustCompile(`^[A-Za-z0-9_/][A-Za-z0-9_/.:@+=-]*$`)
	choices  = regexp.MustCompile(`^[\w-]+(\|[\w-]+)*$`)
)

const maxValueBytes = 1024

func (a Attribute) isEndpoint() bool {
	return len(a.Schemes) > 0
}

func (a Attribute) check() error {
	bounds := []bool{a.Kind != "" || a.Pattern != "", a.Max > 0, a.isEndpoint()}
	if len(slices.DeleteFunc(bounds, func(has bool) bool { return !has })) != 1 || a.Min > a.Max {
		return errors.New("give exactly one of kind, pattern, schemes, or max with a min that is no larger")
	}
	if a.Kind != "" && kinds[a.Kind] == nil {
		return fmt.Errorf("its kind must be one of: %s", listKeys(kinds))
	}
	if _, err := regexp.Compile(a.Pattern); err != nil {
		return err
	}
	if a.Default != "" {
		if _, err := a.admit(a.Default, false); err != nil {
			return fmt.Errorf("its default: %w", err)
		}
	}
	return nil
}

// admit returns the value as the daemon wants it. Errors leave it out, since it may be a URL with a password.
func (a Attribute) admit(value string, inline bool) (clean string, err error) {
	given := value
	switch {
	case len(value) > maxValueBytes:
		return "", fmt.Errorf("is longer than %d bytes", maxValueBytes)
	case a.isEndpoint():
		return a.cleanEndpoint(value)
	case a.Max > 0:
		number, err := strconv.ParseUint(value, 10, 64)
		// Some programs read a leading zero as octal.
		if err != nil || number < a.Min || number > a.Max || strconv.FormatUint(number, 10) != value {
			return "", fmt.Errorf("give a whole number from %d to %d", a.Min, a.Max)
		}
		return value, nil
	case a.Kind != "":
		if value, err = kinds[a.Kind](value, inline); err != nil {
			return "", err
		}
	case !harmless.MatchString(value) || slices.Contains(strings.Split(value, "/"), ".."):
		return "", errors.New("use only letters, digits and _/.:@+=-, with none of .:@+=- first and no .. in a path")
	}
	// An operator's pattern may want a slash that the kind takes away.
	if a.Pattern != "" && !a.matches(value) && !a.matches(given) {
		return "", errors.New(a.remedy())
	}
	return value, nil
}

func (a Attribute) matches(value string) bool {
	matches, _ := regexp.MatchString(`^(?:`+a.Pattern+`)$`, value)
	return matches
}

func (a Attribute) remedy() string {
	switch {
	case a.Hint != "":
		return "give " + a.Hint
	case choices.MatchString(a.Pattern):
		return "give one of: " + strings.ReplaceAll(a.Pattern, "|", ", ")
	case a.Default != "":
		return fmt.Sprintf("the profile does not allow this value; write it like %s, or ask the operator", a.Default)
	}
	return "the profile does not allow this value; ask the operator which it takes"
}

// set gives templates the value, and an endpoint's parts too.
func (a Attribute) set(values Values, name, value string) {
	// The agent would fill in a placeholder that a prefix happens to hold.
	values[name] = strings.ReplaceAll(value, "$(MOUNTWARDEN_", "$$(MOUNTWARDEN_")
	if a.isEndpoint() {
		values[name+"Host"], values[name+"Port"] = "", ""
		if parts := endpoint.FindStringSubmatch(value); parts != nil {
			values[name+"Host"], values[name+"Port"] = parts[2], parts[3]
		}
	}
}

// Admit checks a volume's attributes against a profile, and returns them with the defaults.
func (c *Config) Admit(profile Profile, given map[string]string, inline bool) (Values, error) {
	for _, name := range sortedKeys(given) {
		if _, ok := profile.Attributes[name]; !ok {
			return nil, fmt.Errorf("attribute %.64q is not allowed; besides memory and chargeToPod the profile takes: %s",
				name, strings.Join(profile.attributeNames(), ", "))
		}
	}
	values := Values{}
	for _, name := range sortedKeys(profile.Attributes) {
		value, err := c.admit(profile.Attributes[name], given[name], inline)
		if err != nil {
			return nil, fmt.Errorf("attribute %s: %w", name, err)
		}
		if value == "" && !profile.Attributes[name].Optional {
			return nil, fmt.Errorf("attribute %s is missing; add it to volumeAttributes", name)
		}
		profile.Attributes[name].set(values, name, value)
	}
	return values, nil
}

func (c *Config) admit(attribute Attribute, value string, inline bool) (string, error) {
	if value == "" || value == attribute.Default {
		if attribute.Default == "" {
			return "", nil
		}
		// The operator wrote it.
		return attribute.admit(attribute.Default, false)
	}
	value, err := attribute.admit(value, inline)
	allows := func(pattern EndpointPattern) bool { return pattern.expression.MatchString(value) }
	if err == nil && inline && attribute.isEndpoint() && !slices.ContainsFunc(c.InlineEndpoints, allows) {
		return "", fmt.Errorf("%s is not allowed in an inline volume; use a PersistentVolume, "+
			"or ask the operator to add it to inlineEndpoints", value)
	}
	return value, err
}
