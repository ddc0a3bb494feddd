// The rules for a profile's attributes. Attributes are the only way for a tenant's text to reach a daemon,
// which runs on the host's network and may be root.

package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Attribute limits the values of one volume attribute. It has exactly one constraint: a kind, a pattern, an
// integer range, or endpoint schemes. A pattern may also narrow a kind.
type Attribute struct {
	Kind    string `yaml:"kind"`
	Pattern string `yaml:"pattern"`
	// Hint describes the pattern in errors, as in "give HINT".
	Hint      string   `yaml:"hint"`
	Min       uint64   `yaml:"min"`
	Max       uint64   `yaml:"max"`
	Schemes   []string `yaml:"schemes"`
	AllowPath bool     `yaml:"allowPath"`
	Default   string   `yaml:"default"`
	Optional  bool     `yaml:"optional"`
	// Implied is the endpoint that the daemon uses if the volume gives none. Inline volumes must be allowed it.
	Implied Template `yaml:"implied"`
}

var (
	// safeValue applies on top of any pattern. So a value cannot be a flag, end an item of an option list,
	// open a quote, or be one of the agent's placeholders.
	safeValue = regexp.MustCompile(`^[A-Za-z0-9_/][A-Za-z0-9_/.:@+=-]*$`)
	choices   = regexp.MustCompile(`^[\w-]+(\|[\w-]+)*$`)
)

const maxValueBytes = 1024

// IsBucket reports whether the value names a bucket or a container.
func (a Attribute) IsBucket() bool {
	return a.Kind == "bucket" || a.Kind == "container"
}

func (a Attribute) isEndpoint() bool {
	return len(a.Schemes) > 0
}

// takesWords reports whether "true" would pass as a name, such as that of a folder or a region.
func (a Attribute) takesWords() bool {
	_, err := a.normalize("word", false)
	return err == nil
}

func (a Attribute) check() error {
	bounds := []bool{a.Kind != "" || a.Pattern != "", a.Max > 0, a.isEndpoint()}
	if len(slices.DeleteFunc(bounds, func(has bool) bool { return !has })) != 1 || a.Min > a.Max {
		return errors.New("give exactly one of kind, pattern, schemes, or max with a min that is no larger")
	}
	if a.Kind != "" && kinds[a.Kind] == nil {
		return fmt.Errorf("kind must be one of: %s", listKeys(kinds))
	}
	if _, err := regexp.Compile(a.Pattern); err != nil {
		return err
	}
	if a.Default != "" {
		if _, err := a.normalize(a.Default, false); err != nil {
			return fmt.Errorf("the default is invalid: %w", err)
		}
	}
	return nil
}

// normalize checks a value and returns it in the form that the daemon expects. Errors omit the value, because
// it may be a URL with a password.
func (a Attribute) normalize(value string, inline bool) (clean string, err error) {
	given := value
	switch {
	case len(value) > maxValueBytes:
		return "", fmt.Errorf("is longer than %d bytes", maxValueBytes)
	case a.isEndpoint():
		return cleanEndpoint(value, a.Schemes, a.AllowPath)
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
	case !safeValue.MatchString(value) || slices.Contains(strings.Split(value, "/"), ".."):
		return "", errors.New("use only letters, digits and _/.:@+=-, with none of .:@+=- first and no .. in a path")
	}
	// An operator's pattern may require a slash that the kind removes.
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
	return "the profile does not allow this value; ask the operator for the allowed values"
}

// addTo makes the value available to templates. An endpoint also adds its host and port.
func (a Attribute) addTo(values Values, name, value string) {
	// Escape placeholders, or the agent would expand one that appears in a prefix.
	values[name] = strings.ReplaceAll(value, "$(MOUNTWARDEN_", "$$(MOUNTWARDEN_")
	if a.isEndpoint() {
		values[name+"Host"], values[name+"Port"] = "", ""
		if parts := endpoint.FindStringSubmatch(value); parts != nil {
			values[name+"Host"], values[name+"Port"] = parts[2], parts[3]
		}
	}
}
