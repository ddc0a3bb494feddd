package config

import (
	"errors"
	"fmt"
	"maps"
)

// Claims says how a StorageClass gives each claim a folder of its own in a profile's store.
type Claims struct {
	// Attribute names the attribute that holds the folder. It is empty if the profile holds no claims.
	Attribute string     `yaml:"attribute"`
	Create    []Template `yaml:"create"`
	Delete    []Template `yaml:"delete"`
	// Runtime has the two commands. It is empty if that is the profile's runtime.
	Runtime string `yaml:"runtime"`
	// Env is added to the profile's env.
	Env map[string]Template `yaml:"env"`
}

func (c Claims) check(attributes map[string]Attribute) error {
	_, isKnown := attributes[c.Attribute]
	switch {
	case !isKnown && (c.Attribute != "" || len(c.Create)+len(c.Delete) > 0):
		return fmt.Errorf("attribute: name the attribute that holds a claim's folder, one of: %s", listKeys(attributes))
	case choosesProgram(c.Create) || choosesProgram(c.Delete):
		return errors.New("create and delete: " + templateAsProgram)
	}
	return nil
}

// renderInto needs the command's Env.
func (c Claims) renderInto(command *Command, values Values) (err error) {
	if command.Create, err = renderAll(nil, c.Create, values); err != nil {
		return fmt.Errorf("create: %w", err)
	}
	if command.Delete, err = renderAll(nil, c.Delete, values); err != nil {
		return fmt.Errorf("delete: %w", err)
	}
	command.ClaimEnv = maps.Clone(command.Env)
	return renderEnv(command.ClaimEnv, c.Env, values)
}
