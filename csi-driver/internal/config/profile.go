// Profiles. A profile tells the driver how to run one kind of daemon.

package config

import (
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Profile is one entry of `profiles`. The driver's documentation describes each key.
type Profile struct {
	Runtime string              `yaml:"runtime"`
	Program string              `yaml:"program"`
	Args    []Template          `yaml:"args"`
	Env     map[string]Template `yaml:"env"`
	Flush   []Template          `yaml:"flush"`
	Report  []Template          `yaml:"report"`

	User User `yaml:"user"`
	// Capabilities is nil if the daemon keeps all of root's capabilities.
	Capabilities Capabilities `yaml:"capabilities"`

	StartTimeout time.Duration `yaml:"startTimeout"`
	Grace        time.Duration `yaml:"grace"`

	Cache     string `yaml:"cache"`
	CacheSize Sizes  `yaml:"cacheSize"`
	// Destination identifies where the files of a kept cache are uploaded.
	Destination Template `yaml:"destination"`

	Memory Sizes `yaml:"memory"`
	CPU    struct {
		Request Millis `yaml:"request"`
		Limit   Millis `yaml:"limit"`
	} `yaml:"cpu"`

	Attributes     map[string]Attribute `yaml:"attributes"`
	PersistentOnly bool                 `yaml:"persistentOnly"`

	Secrets       map[string]Secret `yaml:"secrets"`
	TokenAudience string            `yaml:"tokenAudience"`
	CABundle      string            `yaml:"caBundle"`
	ClusterDNS    bool              `yaml:"clusterDNS"`
	ResolvConf    string            `yaml:"resolvConf"`
}

// Secret is a key of the volume's Secret, which the daemon gets as a file.
type Secret struct {
	// Env names an environment variable that also gets the value.
	Env      string `yaml:"env"`
	Optional bool   `yaml:"optional"`
}

// The files that the driver adds to a daemon's secrets, and the values of Profile.Cache.
const (
	TokenFile    = "token"
	CABundleFile = "ca.crt"

	CacheKept       = "kept"
	CacheDisposable = "disposable"
)

var (
	attributeName = regexp.MustCompile(`^[a-z][A-Za-z0-9]*$`)
	// reserved lists the driver's own attributes and the built-in template values.
	reserved = strings.Fields(`profile memory chargeToPod localPath localDevice requireMountPoint storageNode nfs
		nodeDirectory sidecar fsGroup memoryMiB caBundle`)
)

// maxDuration is the agent's limit on any duration in a spec.
const maxDuration = 24 * time.Hour

// TakesCacheSize reports whether the attribute cacheSize sets the cache's size. A profile may define its own
// attribute with that name instead.
func (p Profile) TakesCacheSize() bool {
	_, isOwn := p.Attributes["cacheSize"]
	return p.CacheSize.Default > 0 && !isOwn
}

func (p Profile) attributeNames() []string {
	names := sortedKeys(p.Attributes)
	if p.TakesCacheSize() {
		names = append(names, "cacheSize")
	}
	if len(names) == 0 {
		return []string{"none"}
	}
	return names
}

// check returns an error that begins with the invalid key.
func (p Profile) check() error {
	for _, rule := range []struct {
		broken bool
		why    string
	}{
		{p.Program == "", "program: is missing; name the daemon"},
		{strings.Contains(p.Program, "{{"), "program: must not be a template, because a volume may not choose the program"},
		{len(p.Flush) > 0 && !p.Flush[0].isLiteral(), "flush: the first word must not be a template, because a volume may not choose the program"},
		{len(p.Report) > 0 && !p.Report[0].isLiteral(), "report: the first word must not be a template, because a volume may not choose the program"},
		{!slices.Contains([]string{"", CacheKept, CacheDisposable}, p.Cache), "cache: give kept or disposable, or leave it out"},
		{p.Cache == CacheKept && len(p.Flush) == 0, "cache: a kept cache is only removed after a flush; add a flush command"},
		{p.Grace < 0 || p.Grace > maxDuration, "grace: give a duration of up to 24h"},
		{p.StartTimeout < 0 || p.StartTimeout > maxDuration, "startTimeout: give a duration of up to 24h"},
		{p.ClusterDNS && p.ResolvConf != "", "resolvConf: conflicts with clusterDNS; keep one"},
		{p.Runtime == "" && (p.ClusterDNS || p.ResolvConf != ""), "runtime: is missing; clusterDNS and resolvConf need one, because a host program uses the host's resolver"},
		{p.CABundle != "" && !x509.NewCertPool().AppendCertsFromPEM([]byte(p.CABundle)), "caBundle: has no certificate; give PEM text"},
		{len(p.CABundle) > 64<<10, "caBundle: is larger than 64Ki; keep only the CAs that are needed"},
	} {
		if rule.broken {
			return errors.New(rule.why)
		}
	}
	if err := checkPrivileges(p.User, p.Capabilities); err != nil {
		return err
	}
	if err := p.Memory.check(); err != nil {
		return fmt.Errorf("memory: %w", err)
	}
	if err := p.CacheSize.check(); err != nil && p.CacheSize != (Sizes{}) {
		return fmt.Errorf("cacheSize: %w", err)
	}
	for name, secret := range p.Secrets {
		if name == TokenFile && p.TokenAudience != "" || name == CABundleFile {
			return fmt.Errorf("secrets.%s: the driver writes that file; choose another key", name)
		}
		if secret.Optional && secret.Env != "" {
			return fmt.Errorf("secrets.%s: a secret with env cannot be optional; remove optional or env", name)
		}
	}
	for _, name := range sortedKeys(p.Attributes) {
		if !attributeName.MatchString(name) || slices.Contains(reserved, name) {
			return fmt.Errorf("attributes.%s: use letters and digits, and none of: %s", name, strings.Join(reserved, ", "))
		}
		if err := p.Attributes[name].check(); err != nil {
			return fmt.Errorf("attributes.%s: %w", name, err)
		}
	}
	return p.checkTemplates()
}

// checkTemplates renders once with empty values and once with non-empty values, to run both branches of each
// `if`.
func (p Profile) checkTemplates() error {
	for _, sample := range []string{"", "1"} {
		values := Values{}
		for name, attribute := range p.Attributes {
			attribute.addTo(values, name, sample)
		}
		if _, err := p.Render(values, Limits{p.Memory.Default, p.CacheSize.Default}, sample); err != nil {
			return err
		}
	}
	return nil
}

// Render fills in the profile's templates. attributes comes from [Config.ResolveAttributes]. fsGroup may be
// empty.
func (p Profile) Render(attributes Values, limits Limits, fsGroup string) (command Command, err error) {
	values := Values{"memoryMiB": int(limits.Memory >> 20), "cacheMiB": int(limits.Cache >> 20), "fsGroup": fsGroup, "caBundle": ""}
	if p.CABundle != "" {
		values["caBundle"] = "$(MOUNTWARDEN_SECRETS)/" + CABundleFile
	}
	maps.Copy(values, attributes)

	if command.Argv, err = renderAll([]string{p.Program}, p.Args, values); err != nil {
		return Command{}, fmt.Errorf("args: %w", err)
	}
	if command.Flush, err = renderAll(nil, p.Flush, values); err != nil {
		return Command{}, fmt.Errorf("flush: %w", err)
	}
	if command.Report, err = renderAll(nil, p.Report, values); err != nil {
		return Command{}, fmt.Errorf("report: %w", err)
	}
	if command.Destination, err = p.destination(attributes); err != nil {
		return Command{}, fmt.Errorf("destination: %w", err)
	}
	command.Env = map[string]string{}
	for name, template := range p.Env {
		value, err := template.render(values)
		if err != nil {
			return Command{}, fmt.Errorf("env.%s: %w", name, err)
		}
		if value != "" {
			command.Env[name] = value
		}
	}
	return command, nil
}

// destination skips empty attributes. Adding an optional attribute to a profile then changes no volume's
// destination.
func (p Profile) destination(attributes Values) (string, error) {
	if !p.Destination.isEmpty() {
		return p.Destination.render(attributes)
	}
	given := url.Values{}
	for name := range p.Attributes {
		if value := fmt.Sprint(attributes[name]); value != "" {
			given.Set(name, value)
		}
	}
	return given.Encode(), nil
}
