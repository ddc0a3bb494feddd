// The step that keeps the agent supplied with the archive.

package main

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
)

const checkInterval = 10 * time.Second

func provide(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("provide", flag.ExitOnError)
	socket := flags.String("agent-socket", mountwarden.DefaultSocket, "the agent's socket")
	probeAddress := flags.String("probe-address", "", "where to serve /readyz, such as :9808")
	if flags.Parse(args); flags.NArg() != 2 {
		return errUsage
	}
	agent, err := mountwarden.Dial(*socket)
	if err != nil {
		return err
	}
	defer agent.Close()
	provider := &provider{agent: agent, name: flags.Arg(0), archive: flags.Arg(1)}
	if *probeAddress != "" {
		listener, err := net.Listen("tcp", *probeAddress)
		if err != nil {
			return fmt.Errorf("--probe-address: %w", err)
		}
		go (&http.Server{Handler: provider, ReadTimeout: 10 * time.Second}).Serve(listener)
	}
	return provider.run(ctx, checkInterval)
}

// provider imports one runtime. It goes on checking, because an agent may come back with no runtimes.
type provider struct {
	agent         *mountwarden.Client
	name, archive string
	digest        string
	imported      atomic.Bool
}

// run waits for an agent that is down. It returns any other error, which the pod's status then shows.
func (p *provider) run(ctx context.Context, interval time.Duration) error {
	for wasDown := false; ; {
		err := p.importIfMissing(ctx)
		isDown := status.Code(err) == codes.Unavailable || status.Code(err) == codes.Aborted
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil && !isDown:
			return fmt.Errorf("cannot import the runtime %s: %s", p.name, status.Convert(err).Message())
		case isDown && !wasDown:
			slog.Info("waiting for the agent", "cause", err)
		}
		wasDown = isDown
		select {
		case <-ctx.Done():
		case <-time.After(interval):
		}
	}
}

func (p *provider) importIfMissing(ctx context.Context) error {
	list, err := p.agent.ListRuntimes(ctx, &pb.ListRuntimesRequest{})
	isOurs := func(runtime *pb.Runtime) bool { return runtime.Name == p.name && runtime.Digest == p.digest }
	if err != nil || slices.ContainsFunc(list.Runtimes, isOurs) {
		return err
	}
	imported, err := p.agent.ImportArchive(ctx, p.name, p.archive, p.digest)
	if err != nil {
		return err
	}
	slog.Info("imported a runtime", "name", p.name, "digest", imported.Digest, "sentBytes", imported.SentBytes)
	p.digest = imported.Digest
	p.imported.Store(true)
	return nil
}

// ServeHTTP is the readiness probe. It passes from the first import on, so that a rollout waits for each node.
func (p *provider) ServeHTTP(reply http.ResponseWriter, _ *http.Request) {
	if !p.imported.Load() {
		http.Error(reply, "the agent does not have the runtime yet; see the log", http.StatusServiceUnavailable)
	}
}
