// A profile: the operator's recipe for one kind of daemon.

package config

import (
	"crypto/x509"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Profile's keys are described in docs/csi-driver.md.
type Profile struct {
	Runtime string              `yaml:"runtime"`
	Program string              `yaml:"program"`
	Args    []Template          `yaml:"args"`
	Env     map[string]Template `yaml:"env"`
	Flush   []Template          `yaml:"flush"`
	Report  []Template          `yaml:"report"`

	User User `yaml:"user"`
	// Capabilities is nil for all of root's.
	Capabilities Capabilities `yaml:"capabilities"`

	StartTimeout time.Duration `yaml:"startTimeout"`
	Grace        time.Duration `yaml:"grace"`

	Cache     string `yaml:"cache"`
	CacheSize Sizes  `yaml:"cacheSize"`
	// Destination is where the files of a kept cache are to go.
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
	// Env names a variable that gets it too.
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
	// The driver's own attributes, and what it gives to every template.
	reserved = strings.Fields(`profile memory chargeToPod localPath localDevice requireMountPoint storageNode nfs
		nodeDirectory sidecar fsGroup memoryMiB caBundle`)
)

// The agent's own limit.
const maxDuration = 24 * time.Hour

// TakesCacheSize is false for a profile that has an attribute of its own by that name.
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

// Errors begin with the key that is at fault.
func (p Profile) check() error {
	for _, rule := range []struct {
		broken bool
		why    string
	}{
		{p.Program == "", "program: is missing; name the daemon"},
		{strings.Contains(p.Program, "{{"), "program: is no template, because a volume may not choose it"},
		{len(p.Flush) > 0 && !p.Flush[0].isLiteral(), "flush: its first word is no template, because a volume may not choose it"},
		{len(p.Report) > 0 && !p.Report[0].isLiteral(), "report: its first word is no template, because a volume may not choose it"},
		{!slices.Contains([]string{"", CacheKept, CacheDisposable}, p.Cache), "cache: give kept or disposable, or leave it out"},
		{p.Cache == CacheKept && len(p.Flush) == 0, "cache: a kept cache is only removed after a flush; add a flush command"},
		{p.Grace < 0 || p.Grace > maxDuration, "grace: give a time of up to 24h"},
		{p.StartTimeout < 0 || p.StartTimeout > maxDuration, "startTimeout: give a time of up to 24h"},
		{p.ClusterDNS && p.ResolvConf != "", "resolvConf: clashes with clusterDNS; keep one"},
		{p.Runtime == "" && (p.ClusterDNS || p.ResolvConf != ""), "runtime: is missing, and a program of the host always has the host's resolver"},
		{p.CABundle != "" && !x509.NewCertPool().AppendCertsFromPEM([]byte(p.CABundle)), "caBundle: has no certificate; give PEM text"},
		{len(p.CABundle) > 64<<10, "caBundle: is larger than 64Ki; keep only the CAs that are needed"},
	} {
		if rule.broken {
			return errors.New(rule.why)
		}
	}
	if err := p.checkPrivileges(); err != nil {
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
			return fmt.Errorf("secrets.%s: a variable needs its value; remove optional or env", name)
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
	return p.tryTemplates()
}

// It renders with every value empty and with none empty, which takes both ways of an `if`.
func (p Profile) tryTemplates() error {
	for _, sample := range []string{"", "1"} {
		values := Values{}
		for name, attribute := range p.Attributes {
			attribute.set(values, name, sample)
		}
		if _, err := p.Render(values, Limits{p.Memory.Default, p.CacheSize.Default}, sample); err != nil {
			return err
		}
	}
	return nil
}
