// Bases hold what several profiles have in common.

package config

import (
	"embed"
	"fmt"

	"go.yaml.in/yaml/v3"
)

//go:embed bases/*.yaml
var bases embed.FS

// UnmarshalYAML reads a profile on top of the base that it extends. Maps gain its entries, and all else is
// replaced.
func (p *Profile) UnmarshalYAML(decode func(any) error) error {
	type fields Profile
	if err := decode((*fields)(p)); err != nil || p.Extends == "" {
		return err
	}
	base, err := bases.ReadFile("bases/" + p.Extends + ".yaml")
	if err != nil {
		return fmt.Errorf("extends: there is no base %.64q; give rclone, or leave it out", p.Extends)
	}
	*p = Profile{}
	if err := yaml.Unmarshal(base, (*fields)(p)); err != nil {
		return err
	}
	return decode((*fields)(p))
}
