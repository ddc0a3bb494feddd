// Package fake is an in-memory mountwarden agent, for drivers' unit tests.
//
// It implements Start, Stop, Restart, Bind, Unbind, Get, List, Stats, SetSecrets, SetLimits, Info, ImportRuntime
// and ListRuntimes with the real agent's codes. Other calls return UNIMPLEMENTED.
//
// It runs no program and mounts nothing. It assumes that every program, source, target and subpath exists. It
// validates only the fields that a driver is likely to get wrong.
package fake

import (
	"context"
	"maps"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
)

// Options are the operator's settings. The zero value describes a typical node.
type Options struct {
	// MountRoots defaults to /var/lib/kubelet.
	MountRoots []string
	// MemoryBudget is in bytes, and defaults to 4 GiB.
	MemoryBudget uint64
	// Pods are the UIDs of the pods that have a cgroup. Nil means every pod.
	Pods []string
}

// Agent is a running fake. It is safe for concurrent use.
type Agent struct {
	// Socket is for a driver that dials the agent itself.
	Socket string
	// Client is connected to Socket.
	Client *mountwarden.Client

	t        testing.TB
	mutex    sync.Mutex
	server   server
	failures map[string][]error
}

// New starts a fake that runs until the test ends.
func New(t testing.TB, options Options) *Agent {
	t.Helper()
	// t.TempDir includes the test's name, and may be too long for a socket's path.
	folder, err := os.MkdirTemp("", "mountwarden")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(folder) })
	a := &Agent{Socket: filepath.Join(folder, "v1.sock"), t: t, server: newServer(options), failures: map[string][]error{}}
	listener, err := net.Listen("unix", a.Socket)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(a.call), grpc.StreamInterceptor(a.stream))
	pb.RegisterAgentServiceServer(server, &a.server)
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	if a.Client, err = mountwarden.Dial(a.Socket); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { a.Client.Close() })
	return a
}

// Units returns copies of the units, sorted by name. Unlike List, it includes their arguments and
// environment.
func (a *Agent) Units() (units []*pb.Unit) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, name := range slices.Sorted(maps.Keys(a.server.units)) {
		units = append(units, proto.CloneOf(a.server.units[name].Unit))
	}
	return units
}

// Secrets returns the secret files that a unit's daemon would see.
func (a *Agent) Secrets(name string) map[string]string {
	a.t.Helper()
	secrets := map[string]string{}
	a.with(name, func(u *unit) {
		for key, value := range u.secrets {
			secrets[key] = string(value)
		}
	})
	return secrets
}

// SetStats sets what Stats returns for a unit.
func (a *Agent) SetStats(name string, stats *pb.StatsResponse) {
	a.t.Helper()
	a.with(name, func(u *unit) { u.stats = proto.CloneOf(stats) })
}

// FailNext makes the next call of a method, such as "Start", return err and do nothing. Repeated calls queue
// further errors.
func (a *Agent) FailNext(method string, err error) {
	a.t.Helper()
	if _, known := methods[method]; !known {
		a.t.Fatalf("the agent has no call %q", method)
	}
	a.mutex.Lock()
	defer a.mutex.Unlock()
	a.failures[method] = append(a.failures[method], err)
}

// Crash kills a unit's daemon. If the unit may restart, it is RESTARTING until [Agent.Recover]. Otherwise it
// is FAILED. A sidecar always restarts, and a kernel mount or local directory never does.
//
// A Start of a RESTARTING unit returns UNAVAILABLE, whereas the real agent would wait for the restart.
func (a *Agent) Crash(name string) {
	a.t.Helper()
	a.with(name, (*unit).crash)
}

// Recover lets a RESTARTING unit's next run become ready.
func (a *Agent) Recover(name string) {
	a.t.Helper()
	a.with(name, func(u *unit) {
		if u.State == pb.State_STATE_RESTARTING {
			u.run()
		}
	})
}

func (a *Agent) with(name string, do func(*unit)) {
	a.t.Helper()
	a.mutex.Lock()
	defer a.mutex.Unlock()
	u, ok := a.server.units[name]
	if !ok {
		a.t.Fatalf("the fake agent has no unit %q", name)
	}
	do(u)
}

var methods = func() map[string]bool {
	names := map[string]bool{}
	for _, method := range pb.AgentService_ServiceDesc.Methods {
		names[method.MethodName] = true
	}
	for _, stream := range pb.AgentService_ServiceDesc.Streams {
		names[stream.StreamName] = true
	}
	return names
}()

// serve runs one call at a time, so the server needs no lock of its own.
func (a *Agent) serve(fullMethod string, handle func() error) error {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	method := path.Base(fullMethod)
	if queue := a.failures[method]; len(queue) > 0 {
		a.failures[method] = queue[1:]
		return queue[0]
	}
	return handle()
}

func (a *Agent) call(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (reply any, err error) {
	if err := checkSize(request.(proto.Message)); err != nil {
		return nil, err
	}
	err = a.serve(info.FullMethod, func() (err error) {
		reply, err = handle(ctx, request)
		return err
	})
	return reply, err
}

func (a *Agent) stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	return a.serve(info.FullMethod, func() error { return handle(server, stream) })
}

func checkSize(request proto.Message) error {
	if proto.Size(request) > 1<<20 {
		return status.Error(codes.OutOfRange, "the request is larger than 1 MiB")
	}
	return nil
}
