// Package config reads the operator's configuration: the profiles, and the limits on volumes.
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

// Config is the configuration file.
type Config struct {
	// MemoryPerVolume sets the node's volume limit, which is the agent's budget divided by this size.
	MemoryPerVolume Bytes `yaml:"memoryPerVolume"`
	// NamespaceSharePercent is how much of that budget one namespace may take.
	NamespaceSharePercent uint64 `yaml:"namespaceSharePercent"`
	// Sidecars lets pods serve a volume with a daemon of their own.
	Sidecars bool `yaml:"sidecars"`
	// InlineEndpoints are the endpoints that an inline volume may use.
	InlineEndpoints   []EndpointPattern  `yaml:"inlineEndpoints"`
	NodeDirectorySize Sizes              `yaml:"nodeDirectorySize"`
	Profiles          map[string]Profile `yaml:"profiles"`
}

var (
	unknownKey  = regexp.MustCompile(`field (\S+) not found in type \S+`)
	profileName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,62}$`)
)

// Load reads and validates a configuration file.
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

// Parse validates everything that does not depend on a volume. A mistake then stops the rollout, instead of
// failing a pod later.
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
			return fmt.Errorf("profiles: %q is not a valid name; use up to 63 lower-case letters, digits, dots and dashes", name)
		}
		if err := c.Profiles[name].check(); err != nil {
			return fmt.Errorf("profiles.%s.%w", name, err)
		}
	}
	return nil
}

// Profile returns the profile with the given name.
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

// decodeScalar parses a YAML scalar, and adds its line number to any error.
func decodeScalar[T any](node *yaml.Node, into *T, parse func(string) (T, error)) (err error) {
	if node.Kind != yaml.ScalarNode {
		return fmt.Errorf("line %d: give a single value here", node.Line)
	}
	if *into, err = parse(node.Value); err != nil {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	return nil
}
