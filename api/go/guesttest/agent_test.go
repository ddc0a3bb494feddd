//go:build guest

// Tests of the real agent: the conformance suite, further error codes, and agent restarts.

package guesttest

import (
	"os"
	"os/exec"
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
		sidecarFolder, err := os.MkdirTemp(mountRoot, "sidecar")
		must(t, err)
		return conformance.Subject{
			Client:        n.client,
			Folder:        n.folder,
			SidecarFolder: sidecarFolder,
			Daemon:        []string{testfs, ownTarget, store, "--mount-after", gate},
			Crash: func(name string) {
				must(t, os.Remove(gate))
				crash(t, n, name)
			},
			Recover: func(name string) {
				must(t, os.WriteFile(gate, nil, 0o644))
				waitUntil(t, "the restart", func() bool { return n.get(name).State != pb.State_STATE_RESTARTING })
			},
		}
	})
}

// crash breaks a unit's mount in the way that suits its source, and waits for the agent to notice.
func crash(t *testing.T, n *node, name string) {
	before := n.get(name)
	sidecar := before.Spec.GetSidecar()
	switch {
	case sidecar != nil:
		// This sidecar takes the FUSE connection and exits.
		if output, err := exec.Command(sidecar.Folder+"/mountwarden", "sidecar", "--", "true").CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
	case before.Spec.GetProgram() != nil:
		must(t, syscall.Kill(int(before.Usage.Pids[0]), syscall.SIGKILL))
	default:
		must(t, syscall.Unmount(before.Target, syscall.MNT_DETACH))
	}
	waitUntil(t, "the next run, or the end", func() bool {
		switch unit := n.get(name); unit.State {
		case pb.State_STATE_FAILED, pb.State_STATE_EXITED:
			return true
		case pb.State_STATE_RESTARTING:
			// A sidecar's next run begins only when a sidecar comes back.
			return sidecar != nil || unit.Run > before.Run
		}
		return false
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
