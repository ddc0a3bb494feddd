//go:build guest

// The real agent against the fake's suite, its further codes, and its restarts.

package guesttest

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/api/internal/conformance"
	pb "mountwarden.invalid/api/mountwardenv1"
)

const testfs, ownTarget = "/payload/testfs", "$(MOUNTWARDEN_TARGET)"

func wantStatus(t *testing.T, err error, code codes.Code, words string) {
	t.Helper()
	if got, isStatus := status.FromError(err); !isStatus || got.Code() != code || !strings.Contains(got.Message(), words) {
		t.Errorf("got %v, want %v with %q", err, code, words)
	}
}

func TestConformance(t *testing.T) {
	conformance.Run(t, func(t *testing.T) conformance.Subject {
		n, store := newNode(t), newStore(t)
		gate := filepath.Join(store, "gate")
		must(t, os.WriteFile(gate, nil, 0o644))
		return conformance.Subject{
			Client: n.client,
			Folder: n.folder,
			Daemon: []string{testfs, ownTarget, store, "--mount-after", gate},
			Crash: func(name string) {
				must(t, os.Remove(gate))
				before := n.get(name)
				must(t, syscall.Kill(int(before.Usage.Pids[0]), syscall.SIGKILL))
				waitUntil(t, "the next run, or the end", func() bool {
					unit := n.get(name)
					return unit.Run > before.Run || unit.State == pb.State_STATE_FAILED
				})
			},
			Recover: func(name string) {
				must(t, os.WriteFile(gate, nil, 0o644))
				waitUntil(t, "the restart", func() bool { return n.get(name).State != pb.State_STATE_RESTARTING })
			},
		}
	})
}

func TestCodesThatTheFakeCannotGive(t *testing.T) {
	n, store := newNode(t), newStore(t)
	_, err := n.mount("absent", "", "/absent")
	wantStatus(t, err, codes.FailedPrecondition, "/absent")
	_, err = n.mount("refused", "", testfs, ownTarget, store, "--fail-while", store)
	wantStatus(t, err, codes.Internal, "the store refused the key")

	_, err = n.client.Drain(t.Context(), &pb.DrainRequest{})
	must(t, err)
	_, err = n.mount("drained", "", testfs, ownTarget, store)
	wantStatus(t, err, codes.Unavailable, "drained")
	if strings.Contains(status.Convert(err).Message(), mountwarden.DefaultSocket) {
		t.Errorf("the client took the agent's refusal for a lost connection: %v", err)
	}
	_, err = n.client.Undrain(t.Context(), &pb.UndrainRequest{})
	must(t, err)
}

func TestOneClientOutlivesAgents(t *testing.T) {
	n := newNode(t)
	target, err := n.mount("a", "", testfs, ownTarget, newStore(t))
	must(t, err)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		watch, err := n.client.Watch(t.Context(), &pb.WatchRequest{})
		must(t, err)
		_, err = watch.Recv()
		must(t, err)
		n.end(signal)
		for err == nil {
			_, err = watch.Recv()
		}
		wantStatus(t, err, codes.Unavailable, mountwarden.DefaultSocket)
		_, err = n.client.Unbind(t.Context(), &pb.UnbindRequest{Target: target})
		wantStatus(t, err, codes.Unavailable, mountwarden.DefaultSocket)
		wantFile(t, target+"/hello", "hello")

		n.serve()
		if unit := n.get("a"); unit.Run != 1 || len(unit.Binds) != 1 {
			t.Fatalf("after %v: %v", signal, unit)
		}
	}
}
