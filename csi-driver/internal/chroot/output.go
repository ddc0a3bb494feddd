package chroot

import (
	"bytes"
	"strings"
)

const (
	// More is kept than shown, so that a secret is whole when it is masked.
	keptBytes  = 128 << 10
	shownBytes = 600
	// Asterisks inside ordinary words would reveal a shorter secret.
	minMaskedBytes = 4
)

// outputTail keeps the end of a program's output.
type outputTail struct {
	data []byte
}

func (o *outputTail) Write(data []byte) (int, error) {
	o.data = append(o.data, data...)
	o.data = o.data[max(0, len(o.data)-keptBytes):]
	return len(data), nil
}

// masked returns one line for an Event, which the claim's tenant can read.
func (o *outputTail) masked(secrets map[string][]byte) string {
	data := o.data
	for _, secret := range secrets {
		for line := range bytes.Lines(secret) {
			if line = bytes.TrimSpace(line); len(line) >= minMaskedBytes {
				data = bytes.ReplaceAll(data, line, []byte("****"))
			}
		}
	}
	text := strings.Join(strings.Fields(string(data)), " ")
	return strings.ToValidUTF8(text[max(0, len(text)-shownBytes):], "")
}
