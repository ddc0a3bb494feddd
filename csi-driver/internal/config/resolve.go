// Resolving a volume's attributes into the values of a profile's templates.

package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"mountwarden.invalid/csi-driver/internal/provider"
)

// An attribute of this kind also completes the attributes endpoint and region.
const providerKind = "s3Provider"

// ResolveAttributes checks a volume's attributes against a profile, and fills in the defaults.
func (c *Config) ResolveAttributes(profile Profile, given map[string]string, inline bool) (Values, error) {
	for _, name := range sortedKeys(given) {
		if profile.lacksAttribute(name) {
			return nil, fmt.Errorf("attribute %.64q is not allowed; besides memory and chargeToPod the profile takes: %s",
				name, strings.Join(profile.attributeNames(), ", "))
		}
	}
	clean := map[string]string{}
	for _, name := range sortedKeys(profile.Attributes) {
		value, err := c.resolve(profile.Attributes[name], given[name], inline)
		if err != nil {
			return nil, fmt.Errorf("attribute %s: %w", name, err)
		}
		if value == "" && !profile.Attributes[name].Optional {
			return nil, fmt.Errorf("attribute %s is missing; add it to volumeAttributes", name)
		}
		clean[name] = value
	}
	if err := completeProvider(profile, clean); err != nil {
		return nil, fmt.Errorf("attribute endpoint: %w", err)
	}
	values := Values{}
	for name, attribute := range profile.Attributes {
		attribute.addTo(values, name, clean[name])
	}
	for _, name := range sortedKeys(profile.Attributes) {
		implied, err := profile.Attributes[name].Implied.render(values)
		if err == nil && inline && implied != "" && given[name] == "" && profile.Attributes[name].Default == "" {
			err = c.checkInlineEndpoint(cmp.Or(clean[name], implied))
		}
		if err != nil {
			return nil, fmt.Errorf("attribute %s: %w", name, err)
		}
	}
	return values, nil
}

func (c *Config) resolve(attribute Attribute, value string, inline bool) (string, error) {
	if value == "" || value == attribute.Default {
		if attribute.Default == "" {
			return "", nil
		}
		// The operator wrote the default, so the limits on inline volumes do not apply.
		return attribute.normalize(attribute.Default, false)
	}
	value, err := attribute.normalize(value, inline)
	if err == nil && inline && attribute.isEndpoint() {
		err = c.checkInlineEndpoint(value)
	}
	return value, err
}

func (c *Config) checkInlineEndpoint(endpoint string) error {
	if slices.ContainsFunc(c.InlineEndpoints, func(pattern EndpointPattern) bool { return pattern.matches(endpoint) }) {
		return nil
	}
	return fmt.Errorf("%s is not allowed in an inline volume; use a PersistentVolume, "+
		"or ask the operator to add it to inlineEndpoints", endpoint)
}

func completeProvider(profile Profile, values map[string]string) error {
	for name, attribute := range profile.Attributes {
		if attribute.Kind != providerKind {
			continue
		}
		given := provider.Store{Provider: values[name], Endpoint: values["endpoint"], Region: values["region"], Bucket: values["bucket"]}
		store, err := given.Complete()
		values[name], values["endpoint"], values["region"] = store.Provider, store.Endpoint, store.Region
		return err
	}
	return nil
}
