//go:build guest

// Package guesttest tests the client against the real agent, in the guest that vm-tests/run boots.
// This file runs that agent.
package guesttest

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/api/internal/conformance"
	pb "mountwarden.invalid/api/mountwardenv1"
)

const mountRoot = "/var/lib/kubelet"

func TestMain(m *testing.M) {
	if os.Getenv("MOUNTWARDEN_GUEST") != "1" {
		fmt.Fprintln(os.Stderr, "these tests change the machine's mounts and cgroups; run them with vm-tests/run go")
		os.Exit(1)
	}
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func waitUntil(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func accepts(network, address string) bool {
	conn, err := net.Dial(network, address)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

func wantFile(t *testing.T, file, want string) {
	t.Helper()
	if got, err := os.ReadFile(file); err != nil || string(got) != want {
		t.Fatalf("%s has %q (%v), want %q", file, got, err, want)
	}
}

// node is an agent with its default folders. Its units and runtimes are removed when the test ends.
type node struct {
	t       *testing.T
	client  *mountwarden.Client
	process *exec.Cmd
	// The parent of targets. It is never removed, because a failed test may have left a mount in it.
	folder string
	log    *os.File
}

func newNode(t *testing.T) *node {
	must(t, os.MkdirAll(mountRoot, 0o755))
	n := &node{t: t}
	var err error
	n.folder, err = os.MkdirTemp(mountRoot, "test")
	must(t, err)
	n.log, err = os.Create(filepath.Join(t.TempDir(), "agent.log"))
	must(t, err)
	n.client, err = mountwarden.Dial(mountwarden.DefaultSocket)
	must(t, err)
	t.Cleanup(n.close)
	t.Cleanup(n.clear)
	n.serve()
	return n
}

func (n *node) serve() {
	process := exec.Command("/payload/mountwarden", "serve", "--memory-budget", fmt.Sprint(conformance.Budget))
	process.Stderr = n.log
	must(n.t, process.Start())
	n.process = process
	waitUntil(n.t, "the agent's socket", func() bool { return accepts("unix", mountwarden.DefaultSocket) })
}

func (n *node) end(signal syscall.Signal) {
	if n.process != nil {
		n.process.Process.Signal(signal)
		n.process.Wait()
		n.process = nil
	}
}

func (n *node) clear() {
	if n.process == nil {
		n.serve()
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	units, err := n.client.List(ctx, &pb.ListRequest{})
	must(n.t, err)
	for _, unit := range units.Units {
		_, err := n.client.Stop(ctx, &pb.StopRequest{Name: unit.Name})
		must(n.t, err)
	}
	runtimes, err := n.client.ListRuntimes(ctx, &pb.ListRuntimesRequest{})
	must(n.t, err)
	for _, runtime := range runtimes.Runtimes {
		_, err := n.client.RemoveRuntime(ctx, &pb.RemoveRuntimeRequest{Name: runtime.Name})
		must(n.t, err)
	}
}

func (n *node) close() {
	n.client.Close()
	n.end(syscall.SIGTERM)
	n.log.Close()
	if n.t.Failed() {
		log, _ := os.ReadFile(n.log.Name())
		n.t.Logf("the end of the agent's log:\n%s", log[max(0, len(log)-4096):])
	}
}

func (n *node) get(name string) *pb.Unit {
	n.t.Helper()
	reply, err := n.client.Get(n.t.Context(), &pb.GetRequest{Name: name})
	must(n.t, err)
	return reply.Unit
}

// mount starts a shared unit, and returns its one bind's target.
func (n *node) mount(name, runtime string, argv ...string) (string, error) {
	target := filepath.Join(n.folder, name)
	_, err := n.client.Start(n.t.Context(), &pb.StartRequest{
		Name: name,
		Spec: &pb.Spec{
			Source: &pb.Spec_Program{Program: &pb.Program{Argv: argv, Runtime: runtime, Expand: true}},
			Target: &pb.Target{Location: &pb.Target_ChosenByAgent{ChosenByAgent: true}},
			Stop:   &pb.StopPolicy{WhenUnbound: true},
		},
		Binds: []*pb.Bind{{Target: target, Create: true}},
	})
	return target, err
}

// newStore returns a folder that contains the file "hello". It is outside /tmp, so a runtime can include it.
func newStore(t *testing.T) string {
	store, err := os.MkdirTemp("/var", "store")
	must(t, err)
	must(t, os.WriteFile(filepath.Join(store, "hello"), []byte("hello"), 0o644))
	return store
}
