// Command mountwarden-runtime makes a runtime from a vendor's container image. The chart runs its three steps as the
// containers of one pod, so that the vendor's container never has the agent's socket.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

const usage = `usage:
  mountwarden-runtime copy FILE
      copies this static program, so that it can run in another image
  mountwarden-runtime pack [--file PATH]... ARCHIVE PROGRAM...
      packs programs of the image that it runs in
  mountwarden-runtime provide [--agent-socket PATH] [--probe-address ADDRESS] NAME ARCHIVE
      imports the archive into the agent, and again whenever the agent lacks it`

var errUsage = errors.New(usage)

var steps = map[string]func(context.Context, []string) error{"copy": copySelf, "pack": pack, "provide": provide}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := run(ctx, os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "mountwarden-runtime:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) == 0 || steps[args[0]] == nil {
		return errUsage
	}
	return steps[args[0]](ctx, args[1:])
}
