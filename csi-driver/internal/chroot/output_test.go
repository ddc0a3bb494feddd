package chroot

import (
	"fmt"
	"strings"
	"testing"
)

func TestAnErrorHasTheEndOfTheOutputOnOneLineWithNoSecret(t *testing.T) {
	output := &outputTail{}
	fmt.Fprint(output, strings.Repeat("é", keptBytes), "\nkey made-up-")
	fmt.Fprint(output, "key and line-two\r\nwere refused\n")
	got := output.masked(map[string][]byte{"key": []byte("made-up-key\n"), "pem": []byte("line-one\nline-two\n")})
	if !strings.HasSuffix(got, "é key **** and **** were refused") || !strings.HasPrefix(got, "é") || len(got) > shownBytes {
		t.Errorf("got %q", got)
	}
}
