// Runs kubectl, which has the user's credentials.

package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"time"
)

type kubectl struct {
	// The user's choice of cluster and identity.
	flags   []string
	timeout time.Duration
}

// stream has no timeout. Its error is what kubectl, or the command in the pod, wrote to its standard error.
func (k kubectl) stream(ctx context.Context, to io.Writer, arguments ...string) error {
	var complaint strings.Builder
	command := exec.CommandContext(ctx, "kubectl", slices.Concat(k.flags, arguments)...)
	// A credential plugin may outlive a kubectl that was killed, and keep its pipes open.
	command.Stdout, command.Stderr, command.WaitDelay = to, &complaint, time.Second
	err := command.Run()
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	why, _, _ := strings.Cut(complaint.String(), "command terminated with exit code")
	return errors.New(cmp.Or(strings.Join(strings.Fields(strings.TrimPrefix(why, "error: ")), " "), err.Error()))
}

// output returns what was printed even if the command failed.
func (k kubectl) output(ctx context.Context, arguments ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, k.timeout, fmt.Errorf("no answer within %s", k.timeout))
	defer cancel()
	var printed bytes.Buffer
	err := k.stream(ctx, &printed, arguments...)
	return printed.Bytes(), err
}

// decode suits `kubectl get`, and the agent's commands.
func (k kubectl) decode(ctx context.Context, into any, arguments ...string) error {
	printed, err := k.output(ctx, slices.Concat(arguments, []string{"--output=json"})...)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(printed, into); err != nil {
		return fmt.Errorf("cannot read the answer %.80q: %w", printed, err)
	}
	return nil
}
