// Sizes and CPU time, written as in Kubernetes.

package config

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strconv"

	"go.yaml.in/yaml/v3"
)

// Bytes is a size such as 64Mi.
type Bytes uint64

// Millis is thousandths of a core, written as 500m or 0.5.
type Millis uint64

var (
	quantity  = regexp.MustCompile(`^([0-9]{1,19}(?:\.[0-9]{1,9})?)([A-Za-z]*)$`)
	byteUnits = map[string]int64{"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}
	cpuUnits  = map[string]int64{"": 1000, "m": 1}
)

// The result is small enough to be added up and taken a percentage of.
func parseQuantity(text string, units map[string]int64) (uint64, bool) {
	parts := quantity.FindStringSubmatch(text)
	if parts == nil || units[parts[2]] == 0 {
		return 0, false
	}
	number, _ := new(big.Rat).SetString(parts[1])
	number.Mul(number, big.NewRat(units[parts[2]], 1))
	whole := new(big.Int).Quo(number.Num(), number.Denom())
	return whole.Uint64(), whole.BitLen() <= 50
}

func parseBytes(text string) (Bytes, error) {
	number, ok := parseQuantity(text, byteUnits)
	if !ok {
		return 0, fmt.Errorf("%.64q is no size; write it like 256Mi or 1.5Gi", text)
	}
	return Bytes(number), nil
}

func (b *Bytes) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, b, parseBytes)
}

func (b Bytes) String() string {
	for _, unit := range []string{"Ti", "Gi", "Mi", "Ki"} {
		if size := Bytes(byteUnits[unit]); b >= size && b%size == 0 {
			return fmt.Sprintf("%d%s", b/size, unit)
		}
	}
	return strconv.FormatUint(uint64(b), 10)
}

func (m *Millis) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, m, func(text string) (Millis, error) {
		number, ok := parseQuantity(text, cpuUnits)
		if !ok {
			return 0, fmt.Errorf("%.64q is no amount of CPU; write it like 500m or 2", text)
		}
		return Millis(number), nil
	})
}

// Sizes is what a volume gets, and what it may ask for. A bound that is left out is the default.
type Sizes struct {
	Default Bytes `yaml:"default"`
	Min     Bytes `yaml:"min"`
	Max     Bytes `yaml:"max"`
}

func (s Sizes) check() error {
	if s.Default == 0 {
		return errors.New("has no default; give one, such as 128Mi")
	}
	_, err := s.Choose(s.Default.String())
	return err
}

// Choose returns the size that was asked for, or the default for an empty text.
func (s Sizes) Choose(text string) (Bytes, error) {
	if text == "" {
		return s.Default, nil
	}
	size, err := parseBytes(text)
	if err != nil {
		return 0, err
	}
	if least, most := cmp.Or(s.Min, s.Default), cmp.Or(s.Max, s.Default); size < least || size > most {
		return 0, fmt.Errorf("%s is out of bounds; give %s to %s", size, least, most)
	}
	return size, nil
}
