package config

import (
	"cmp"
	"errors"
	"fmt"
)

// Sizes is a default size, and the range that a volume may ask for. An omitted bound equals the default.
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

// Bounds returns the least and the most that a volume may ask for.
func (s Sizes) Bounds() (least, most Bytes) {
	return cmp.Or(s.Min, s.Default), cmp.Or(s.Max, s.Default)
}

// Choose parses a requested size and checks its range. An empty text gives the default.
func (s Sizes) Choose(text string) (Bytes, error) {
	if text == "" {
		return s.Default, nil
	}
	size, err := ParseBytes(text)
	if err != nil {
		return 0, err
	}
	if least, most := s.Bounds(); size < least || size > most {
		return 0, fmt.Errorf("%s is out of bounds; give %s to %s", size, least, most)
	}
	return size, nil
}
