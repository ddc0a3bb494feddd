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
	Extends string `yaml:"extends"`

	Runtime string              `yaml:"runtime"`
	Program string              `yaml:"program"`
	Args    []Template          `yaml:"args"`
	Env     map[string]Template `yaml:"env"`
	Flush   []Template          `yaml:"flush"`
	Report  []Template          `yaml:"report"`
	Claims  Claims              `yaml:"claims"`

	User User `yaml:"user"`
	// Capabilities is nil if the daemon keeps all of root's capabilities.
	Capabilities Capabilities `yaml:"capabilities"`

	StartTimeout  time.Duration `yaml:"startTimeout"`
	Grace         time.Duration `yaml:"grace"`
	KeepOpenFiles Pause         `yaml:"keepOpenFiles"`

	Cache        string `yaml:"cache"`
	CacheSize    Sizes  `yaml:"cacheSize"`
	MaxReadCache Bytes  `yaml:"maxReadCache"`
	// Destination identifies where the files of a kept cache are uploaded.
	Destination Template `yaml:"destination"`

	Memory Sizes `yaml:"memory"`
	CPU    struct {
		Request Millis `yaml:"request"`
		Limit   Millis `yaml:"limit"`
	} `yaml:"cpu"`

	Attributes     map[string]Attribute `yaml:"attributes"`
	MountOptions   MountOptions         `yaml:"mountOptions"`
	PersistentOnly bool                 `yaml:"persistentOnly"`

	Secrets       map[string]Secret `yaml:"secrets"`
	TokenAudience string            `yaml:"tokenAudience"`
	// TokenAttribute, if set, limits the token to volumes that set this attribute.
	TokenAttribute string `yaml:"tokenAttribute"`
	CABundle       string `yaml:"caBundle"`
	ClusterDNS     bool   `yaml:"clusterDNS"`
	ResolvConf     string `yaml:"resolvConf"`
}

// Secret is a key of the volume's Secret, which the daemon gets as a file.
type Secret struct {
	// Env names an environment variable that also gets the value.
	Env      string `yaml:"env"`
	Optional bool   `yaml:"optional"`
	// Aliases are other keys of the Secret that may hold the value.
	Aliases []string `yaml:"aliases"`
	// Unless lists attributes. A volume that sets one of them does not need the key.
	Unless []string `yaml:"unless"`
	// Or names another key of the profile that will do instead.
	Or string `yaml:"or"`
}

// IsRequired reports whether a volume with these values must have the key, or the one that will do instead.
func (s Secret) IsRequired(values Values) bool {
	return !s.Optional && !slices.ContainsFunc(s.Unless, values.Has)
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

// Takes reports whether one of the driver's optional attributes applies: cacheSize, readCache or keepOpenFiles.
// A profile may define its own attribute with such a name instead.
func (p Profile) Takes(name string) bool {
	_, isOwn := p.Attributes[name]
	return !isOwn && p.optionalAttributes()[name]
}

func (p Profile) optionalAttributes() map[string]bool {
	return map[string]bool{"cacheSize": p.CacheSize.Default > 0, "readCache": p.MaxReadCache > 0, "keepOpenFiles": true}
}

func (p Profile) attributeNames() []string {
	optional := slices.DeleteFunc(sortedKeys(p.optionalAttributes()), func(name string) bool { return !p.Takes(name) })
	return append(sortedKeys(p.Attributes), optional...)
}

func (p Profile) lacksAttribute(name string) bool {
	_, has := p.Attributes[name]
	return !has
}

// check returns an error that begins with the invalid key.
func (p Profile) check() error {
	for _, rule := range []struct {
		broken bool
		why    string
	}{
		{p.Program == "", "program: is missing; name the daemon"},
		{strings.Contains(p.Program, "{{"), "program: must not be a template, because a volume may not choose the program"},
		{choosesProgram(p.Flush), "flush: " + templateAsProgram},
		{choosesProgram(p.Report), "report: " + templateAsProgram},
		{p.TokenAttribute != "" && p.lacksAttribute(p.TokenAttribute), "tokenAttribute: name one of the profile's attributes"},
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
		if (secret.Optional || len(secret.Unless) > 0 || secret.Or != "") && secret.Env != "" {
			return fmt.Errorf("secrets.%s: a secret with env cannot be optional; remove env, or else optional, unless and or", name)
		}
		if _, isKnown := p.Secrets[secret.Or]; secret.Or != "" && !isKnown {
			return fmt.Errorf("secrets.%s: or must name another key of the profile", name)
		}
		if slices.ContainsFunc(secret.Unless, p.lacksAttribute) {
			return fmt.Errorf("secrets.%s: unless must list attributes of the profile", name)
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
	if err := p.MountOptions.check(func(name string) bool { return slices.Contains(p.attributeNames(), name) }); err != nil {
		return fmt.Errorf("mountOptions.%w", err)
	}
	if err := p.Claims.check(p.Attributes); err != nil {
		return fmt.Errorf("claims.%w", err)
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
		if _, err := p.Render(values, Limits{Memory: p.Memory.Default, Cache: p.CacheSize.Default}, sample); err != nil {
			return err
		}
		for name, attribute := range p.Attributes {
			if _, err := attribute.Implied.render(values); err != nil {
				return fmt.Errorf("attributes.%s: implied: %w", name, err)
			}
		}
	}
	return nil
}

// Render fills in the profile's templates. attributes comes from [Config.ResolveAttributes]. fsGroup may be
// empty.
func (p Profile) Render(attributes Values, limits Limits, fsGroup string) (command Command, err error) {
	values := Values{"memoryMiB": int(limits.Memory >> 20), "cacheMiB": int(limits.Cache >> 20), "fsGroup": fsGroup, "caBundle": ""}
	values["readCacheMiB"] = int(limits.ReadCache >> 20)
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
	if err := renderEnv(command.Env, p.Env, values); err != nil {
		return Command{}, err
	}
	if err := p.Claims.renderInto(&command, values); err != nil {
		return Command{}, fmt.Errorf("claims.%w", err)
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
