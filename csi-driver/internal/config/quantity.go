// Sizes and CPU amounts, written as Kubernetes quantities.

package config

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/api/resource"
)

const (
	// maxQuantity is small enough that sums and percentages cannot overflow.
	maxQuantity       = 1 << 50
	maxQuantityLength = 64

	// The library reads "Mi" and "." as 0, so a digit is required here.
	numberPattern = `^\+?([0-9]+\.?[0-9]*|\.[0-9]+)`
	// The library computes 10 to the power of the exponent, which takes minutes for 1e-999999999.
	exponentPattern = `[eE][+-]?0*[0-9]{1,2}`
)

var (
	// The suffix m is missing on purpose. Docker users mean megabytes by it, but Kubernetes means thousandths.
	bytesSyntax = regexp.MustCompile(numberPattern + `([KMGTPE]i|[nukMGTPE]|` + exponentPattern + `)?$`)
	// A suffix such as M or Gi is a size that was put in the wrong field.
	cpuSyntax = regexp.MustCompile(numberPattern + `([num]|` + exponentPattern + `)?$`)
)

// parseQuantity returns the quantity in units of the scale. The library rounds up, but this rounds down:
// the value is part of a unit's name, and release 0.1.0 rounded down.
func parseQuantity(text string, syntax *regexp.Regexp, scale resource.Scale) (value uint64, ok bool) {
	text = strings.TrimSpace(text)
	if len(text) > maxQuantityLength || !syntax.MatchString(text) {
		return 0, false
	}
	quantity, err := resource.ParseQuantity(text)
	if err != nil || quantity.Cmp(*resource.NewScaledQuantity(maxQuantity, scale)) > 0 {
		return 0, false
	}
	scaled := quantity.ScaledValue(scale)
	if resource.NewScaledQuantity(scaled, scale).Cmp(quantity) > 0 {
		scaled--
	}
	return uint64(scaled), true
}

// Bytes is a size such as 64Mi.
type Bytes uint64

// ParseBytes parses a size. It drops a fraction of a byte.
func ParseBytes(text string) (Bytes, error) {
	value, ok := parseQuantity(text, bytesSyntax, 0)
	if !ok {
		return 0, fmt.Errorf("%.64q is not a size of up to 1Pi; write it like 256Mi or 1.5Gi", text)
	}
	return Bytes(value), nil
}

func (b *Bytes) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, b, ParseBytes)
}

// String uses the largest binary unit that divides the size. Units store the result in a label, so it must not change.
func (b Bytes) String() string {
	for i, suffix := range []string{"Ti", "Gi", "Mi", "Ki"} {
		if unit := Bytes(1) << (40 - 10*i); b >= unit && b%unit == 0 {
			return fmt.Sprintf("%d%s", b/unit, suffix)
		}
	}
	return strconv.FormatUint(uint64(b), 10)
}

// Millis is thousandths of a core, written as 500m or 0.5.
type Millis uint64

func parseMillis(text string) (Millis, error) {
	value, ok := parseQuantity(text, cpuSyntax, resource.Milli)
	if !ok {
		return 0, fmt.Errorf("%.64q is not an amount of CPU; write it like 500m or 2", text)
	}
	return Millis(value), nil
}

func (m *Millis) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, m, parseMillis)
}
