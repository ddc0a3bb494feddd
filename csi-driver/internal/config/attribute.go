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

	"go.yaml.in/yaml/v3"
)

// Attribute has one kind of bound: a pattern, a range of whole numbers, or the schemes of an endpoint.
type Attribute struct {
	Pattern  string   `yaml:"pattern"`
	Min      uint64   `yaml:"min"`
	Max      uint64   `yaml:"max"`
	Schemes  []string `yaml:"schemes"`
	Default  string   `yaml:"default"`
	Optional bool     `yaml:"optional"`
}

var (
	// It holds under any pattern. So no value can be a flag, end an item of an option list, open a
	// quote or be a placeholder of the agent's.
	harmless = regexp.MustCompile(`^[A-Za-z0-9_/][A-Za-z0-9_/.:@+=-]*$`)
	endpoint = regexp.MustCompile(`^([a-z][a-z0-9]*)://([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?/?$`)
)

const maxValueBytes = 1024

func (a Attribute) isEndpoint() bool {
	return len(a.Schemes) > 0
}

func (a Attribute) check() error {
	kinds := slices.DeleteFunc([]bool{a.Pattern != "", a.Max > 0, a.isEndpoint()}, func(has bool) bool { return !has })
	if len(kinds) != 1 || a.Min > a.Max {
		return errors.New("give exactly one of pattern, schemes, or max with a min that is no larger")
	}
	if _, err := regexp.Compile(a.Pattern); err != nil {
		return err
	}
	if a.Default != "" {
		if err := a.admit(a.Default); err != nil {
			return fmt.Errorf("its default: %w", err)
		}
	}
	return nil
}

// Errors leave a refused value out, since it may be a URL with a password.
func (a Attribute) admit(value string) error {
	switch {
	case len(value) > maxValueBytes:
		return fmt.Errorf("is longer than %d bytes", maxValueBytes)
	case a.isEndpoint():
		if parts := endpoint.FindStringSubmatch(value); parts == nil || !slices.Contains(a.Schemes, parts[1]) {
			return fmt.Errorf("write it as %s://HOST[:PORT], with no user or path", strings.Join(a.Schemes, "|"))
		}
	case !harmless.MatchString(value) || slices.Contains(strings.Split(value, "/"), ".."):
		return errors.New("use only letters, digits and _/.:@+=-, with none of .:@+=- first and no .. in a path")
	case a.Max > 0:
		number, err := strconv.ParseUint(value, 10, 64)
		// Some programs read a leading zero as octal.
		if err != nil || number < a.Min || number > a.Max || strconv.FormatUint(number, 10) != value {
			return fmt.Errorf("give a whole number from %d to %d", a.Min, a.Max)
		}
	default:
		if ok, _ := regexp.MatchString(`^(?:`+a.Pattern+`)$`, value); !ok {
			return fmt.Errorf("must match %s", a.Pattern)
		}
	}
	return nil
}

// set gives templates the value, and an endpoint's parts too.
func (a Attribute) set(values Values, name, value string) {
	values[name] = value
	if a.isEndpoint() {
		values[name], values[name+"Host"], values[name+"Port"] = strings.TrimSuffix(value, "/"), "", ""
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
				name, listKeys(profile.Attributes))
		}
	}
	values := Values{}
	for _, name := range sortedKeys(profile.Attributes) {
		attribute, value := profile.Attributes[name], given[name]
		if value == "" || value == attribute.Default {
			if attribute.Default == "" && !attribute.Optional {
				return nil, fmt.Errorf("attribute %s is missing; add it to volumeAttributes", name)
			}
			attribute.set(values, name, attribute.Default)
			continue
		}
		if err := attribute.admit(value); err != nil {
			return nil, fmt.Errorf("attribute %s: %w", name, err)
		}
		allows := func(pattern EndpointPattern) bool { return pattern.expression.MatchString(value) }
		if inline && attribute.isEndpoint() && !slices.ContainsFunc(c.InlineEndpoints, allows) {
			return nil, fmt.Errorf("attribute %s: %s is not allowed in an inline volume; use a PersistentVolume, "+
				"or ask the operator to add it to inlineEndpoints", name, value)
		}
		attribute.set(values, name, value)
	}
	return values, nil
}

// EndpointPattern is an endpoint in whose host a * stands for letters, digits and dashes, and never a dot.
type EndpointPattern struct {
	expression *regexp.Regexp
}

func (p *EndpointPattern) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, p, func(text string) (EndpointPattern, error) {
		if !endpoint.MatchString(strings.ReplaceAll(text, "*", "x")) || strings.Index(text, "*") == 0 {
			return EndpointPattern{}, fmt.Errorf("%q is not like https://s3.example.com or http://*.example.com:9000", text)
		}
		quoted := strings.ReplaceAll(regexp.QuoteMeta(strings.TrimSuffix(text, "/")), `\*`, `[a-z0-9-]+`)
		expression, err := regexp.Compile(`(?i)^` + quoted + `/?$`)
		return EndpointPattern{expression}, err
	})
}
