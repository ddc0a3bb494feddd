// Package conformance is one suite that both the fake and the real agent must pass, which keeps
// the fake honest.
package conformance

import (
	"fmt"
	"path"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
)

// Budget is the memory budget that a subject must have.
const Budget = 1 << 30

// Subject is an agent with no units, no runtimes and no pods.
type Subject struct {
	Client *mountwarden.Client
	// Folder is an empty one under a mount root.
	Folder string
	// Daemon mounts on $(MOUNTWARDEN_TARGET).
	Daemon []string
	// Crash kills a unit's daemon, and returns once the agent shows that. No new run is ready before Recover.
	Crash func(name string)
	// Recover returns once the unit is no longer restarting.
	Recover func(name string)
}

// Run runs each case against a new subject.
func Run(t *testing.T, newSubject func(*testing.T) Subject) {
	for _, test := range []struct {
		name string
		run  func(rig)
	}{
		{"StartAndStop", startAndStop},
		{"BadStarts", badStarts},
		{"UnknownUnits", unknownUnits},
		{"PlainProcess", plainProcess},
		{"Labels", labels},
		{"Secrets", secrets},
		{"Limits", limits},
		{"Restart", restart},
		{"Failure", failure},
		{"MissedFlush", missedFlush},
		{"Binds", binds},
		{"SharedUnit", sharedUnit},
		{"FirstBindFails", firstBindFails},
		{"BadPods", badPods},
		{"Runtimes", runtimes},
		{"BadRuntimes", badRuntimes},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(rig{t, newSubject(t)}) })
	}
}

type rig struct {
	*testing.T
	Subject
}

func errorOf[T any](_ T, err error) error {
	return err
}

func (r rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r rig) is(code codes.Code, what string, err error) {
	r.Helper()
	if status.Code(err) != code {
		r.Errorf("%s: got %v, want %v", what, err, code)
	}
}

// shows compares printed forms, so that one line can check several values.
func (r rig) shows(want string, got ...any) {
	r.Helper()
	if text := strings.TrimSpace(fmt.Sprintln(got...)); text != want {
		r.Errorf("got %q, want %q", text, want)
	}
}

func (r rig) request(name string, changes ...func(*pb.StartRequest)) *pb.StartRequest {
	request := &pb.StartRequest{Name: name, Spec: &pb.Spec{
		Source: &pb.Spec_Program{Program: &pb.Program{Argv: r.Daemon, Expand: true}},
		Target: &pb.Target{Location: &pb.Target_ChosenByAgent{ChosenByAgent: true}},
	}}
	for _, change := range changes {
		change(request)
	}
	return request
}

func (r rig) start(name string, changes ...func(*pb.StartRequest)) error {
	return errorOf(r.Client.Start(r.Context(), r.request(name, changes...)))
}

func (r rig) stop(name string) pb.StopOutcome {
	r.Helper()
	reply, err := r.Client.Stop(r.Context(), &pb.StopRequest{Name: name})
	r.ok(err)
	return reply.Result.GetOutcome()
}

func (r rig) get(name string) *pb.Unit {
	r.Helper()
	reply, err := r.Client.Get(r.Context(), &pb.GetRequest{Name: name})
	r.ok(err)
	return reply.Unit
}

func (r rig) list(labels map[string]string) (names []string) {
	r.Helper()
	reply, err := r.Client.List(r.Context(), &pb.ListRequest{Labels: labels})
	r.ok(err)
	for _, unit := range reply.Units {
		names = append(names, unit.Name)
	}
	return names
}

func (r rig) at(target string) *pb.Bind {
	return &pb.Bind{Target: path.Join(r.Folder, target), Create: true}
}

func (r rig) bind(name string, bind *pb.Bind) error {
	return errorOf(r.Client.Bind(r.Context(), &pb.BindRequest{Name: name, Bind: bind}))
}

func (r rig) unbind(target string) *pb.StopResult {
	r.Helper()
	reply, err := r.Client.Unbind(r.Context(), &pb.UnbindRequest{Target: r.at(target).Target})
	r.ok(err)
	return reply.StopResult
}

func (r rig) stats(name string) error {
	return errorOf(r.Client.Stats(r.Context(), &pb.StatsRequest{Name: name}))
}

func (r rig) setSecrets(name string, secrets map[string][]byte) error {
	return errorOf(r.Client.SetSecrets(r.Context(), &pb.SetSecretsRequest{Name: name, Secrets: secrets}))
}

func (r rig) setMemory(name string, bytes uint64) error {
	resources := &pb.Resources{MemoryLimitBytes: &bytes}
	return errorOf(r.Client.SetLimits(r.Context(), &pb.SetLimitsRequest{Name: name, Resources: resources}))
}
