// Package config reads the operator's file: the profiles, and the bounds on what volumes may ask for.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Config is the whole file.
type Config struct {
	// MemoryPerVolume divides the agent's budget into the node's volume limit.
	MemoryPerVolume Bytes `yaml:"memoryPerVolume"`
	// NamespaceSharePercent is how much of that budget one namespace may take.
	NamespaceSharePercent uint64 `yaml:"namespaceSharePercent"`
	// Sidecars lets pods serve a volume with a daemon of their own.
	Sidecars bool `yaml:"sidecars"`
	// InlineEndpoints are the endpoints that a pod's author may name.
	InlineEndpoints   []EndpointPattern  `yaml:"inlineEndpoints"`
	NodeDirectorySize Sizes              `yaml:"nodeDirectorySize"`
	Profiles          map[string]Profile `yaml:"profiles"`
}

var (
	unknownKey  = regexp.MustCompile(`field (\S+) not found in type \S+`)
	profileName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,62}$`)
)

// Load reads and checks a file.
func Load(file string) (*Config, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	config, err := Parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return config, nil
}

// Parse checks all that can be known without a volume, so that a mistake stops a rollout and not a pod.
func Parse(text []byte) (*Config, error) {
	config := &Config{
		MemoryPerVolume:       128 << 20,
		NamespaceSharePercent: 100,
		NodeDirectorySize:     Sizes{Default: 64 << 20, Min: 1 << 20, Max: 256 << 20},
	}
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(config); err != nil && err != io.EOF {
		return nil, errors.New(unknownKey.ReplaceAllString(err.Error(), `unknown key "$1"; correct or remove it`))
	}
	if decoder.Decode(new(any)) != io.EOF {
		return nil, errors.New("there is more than one YAML document; join them")
	}
	return config, config.check()
}

func (c *Config) check() error {
	if c.MemoryPerVolume == 0 {
		return errors.New("memoryPerVolume: is 0; give what a usual daemon needs, such as 128Mi")
	}
	if c.NamespaceSharePercent < 1 || c.NamespaceSharePercent > 100 {
		return errors.New("namespaceSharePercent: give a number from 1 to 100")
	}
	if err := c.NodeDirectorySize.check(); err != nil {
		return fmt.Errorf("nodeDirectorySize: %w", err)
	}
	for _, name := range sortedKeys(c.Profiles) {
		if !profileName.MatchString(name) {
			return fmt.Errorf("profiles: %q is no name; use up to 63 lower-case letters, digits, dots and dashes", name)
		}
		if err := c.Profiles[name].check(); err != nil {
			return fmt.Errorf("profiles.%s.%w", name, err)
		}
	}
	return nil
}

// Profile finds the profile that a volume names.
func (c *Config) Profile(name string) (Profile, error) {
	profile, ok := c.Profiles[name]
	if !ok {
		return Profile{}, fmt.Errorf("unknown profile %.64q; the operator has defined: %s", name, listKeys(c.Profiles))
	}
	return profile, nil
}

func sortedKeys[V any](of map[string]V) []string {
	return slices.Sorted(maps.Keys(of))
}

func listKeys[V any](of map[string]V) string {
	if len(of) == 0 {
		return "none"
	}
	return strings.Join(sortedKeys(of), ", ")
}

// decodeScalar gives a value's own parser the line number that the YAML parser's errors have.
func decodeScalar[T any](node *yaml.Node, into *T, parse func(string) (T, error)) (err error) {
	if node.Kind != yaml.ScalarNode {
		return fmt.Errorf("line %d: give a single value here", node.Line)
	}
	if *into, err = parse(node.Value); err != nil {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	return nil
}
