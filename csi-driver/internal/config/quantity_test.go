// Tests of quantities. They include the spellings of the agent's own parser.

package config

import (
	"strings"
	"testing"
	"time"
)

func TestSizesTakeKubernetesSpellingsAndRoundDown(t *testing.T) {
	for text, want := range map[string]Bytes{
		"64Mi": 64 << 20, "1G": 1e9, "1.5Gi": 3 << 29, ".5Ki": 512, "129e6": 129e6, "12E+3": 12e3, "+4k": 4000,
		"1048576": 1 << 20, "0.1": 0, "1.1Ki": 1126, "1.": 1, "1.Ki": 1024, "0": 0, "0Gi": 0, "007M": 7e6, "15e-1": 1,
		" 2T\n": 2e12, "1023Ti": 1023 << 40, "1Pi": 1 << 50, "0000000000000000001.000000001Ki": 1024,
	} {
		if got, err := ParseBytes(text); err != nil || got != want {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", "Mi", ".", "+", "e3", "-1", "64m", "64MB", "512K", "1 Gi", "1,5Gi", "1.2.3", "1e", "1e1.5", "1Kie2",
		"1025Ti", "1E", "99Ei", "1e99", "9999999999999999999Ti", "18446744073709551617",
	} {
		if got, err := ParseBytes(text); err == nil || !strings.Contains(err.Error(), "write it like 256Mi") {
			t.Errorf("%q: got %d, %v; want an error with a remedy", text, got, err)
		}
	}
}

func TestCPUIsReadInThousandths(t *testing.T) {
	for text, want := range map[string]Millis{
		"500m": 500, "0.5": 500, ".5": 500, "2": 2000, "0.0001": 0, "250000u": 250, "1.5m": 1, "5e-1": 500,
	} {
		if got, err := parseMillis(text); err != nil || got != want {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "m", "500M", "1Gi", "1k", "50%", "0,5", "-1", "1e20"} {
		if got, err := parseMillis(text); err == nil {
			t.Errorf("%q: got %d, want an error", text, got)
		}
	}
}

func TestHugeQuantitiesAreRejectedQuickly(t *testing.T) {
	began := time.Now()
	for _, text := range []string{"1e999999999", "1e-999999999", "1e4294967296", strings.Repeat("9", 1<<20)} {
		_, bytesErr := ParseBytes(text)
		_, cpuErr := parseMillis(text)
		if bytesErr == nil || cpuErr == nil {
			t.Errorf("%.20q was accepted", text)
		}
	}
	if took := time.Since(began); took > 5*time.Second {
		t.Errorf("the rejections took %s", took)
	}
}
