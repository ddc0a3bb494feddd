package config

import (
	"errors"
	"time"

	"go.yaml.in/yaml/v3"
)

// Pause is the value of keepOpenFiles: the longest time that open files wait for a crashed daemon's next run.
// It is 0 if open files are not kept.
type Pause time.Duration

const defaultPause = Pause(30 * time.Second)

// ParsePause takes a switch or a duration.
func ParsePause(text string) (Pause, error) {
	if isOn, err := CleanSwitch(text); err == nil {
		return map[string]Pause{"true": defaultPause}[isOn], nil
	}
	longest, err := parseDuration(text)
	if err != nil || longest > maxDuration {
		return 0, errors.New(`give "true", "false", or the longest pause, such as "2m", of up to 24h`)
	}
	return Pause(longest), nil
}

func (p *Pause) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, p, ParsePause)
}
