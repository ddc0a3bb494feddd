// Package conformance is a test suite that both the fake and the real agent must pass. It keeps the fake from
// drifting.
package conformance

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"path"
	"strings"
	"testing"
	"time"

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
	// Folder is an empty folder under a mount root.
	Folder string
	// SidecarFolder is another empty folder under a mount root.
	SidecarFolder string
	// Daemon is a command line that mounts on $(MOUNTWARDEN_TARGET).
	Daemon []string
	// Crash kills a unit's daemon, or takes away a mount that has no daemon. It returns once the agent has
	// noticed. No new run becomes ready before Recover.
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
		{"PlannedRestart", plannedRestart},
		{"Failure", failure},
		{"ReviveWithChangedSpec", reviveWithChangedSpec},
		{"RestartNeedsProgram", restartNeedsProgram},
		{"SecretsNeedProgram", secretsNeedProgram},
		{"MissedFlush", missedFlush},
		{"Binds", binds},
		{"NestedTargets", nestedTargets},
		{"BindOfRestartingSidecar", bindOfRestartingSidecar},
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

func (r rig) wantCode(code codes.Code, what string, err error) {
	r.Helper()
	if status.Code(err) != code {
		r.Errorf("%s: got %v, want %v", what, err, code)
	}
}

// equal compares printed values, so that one line can check several.
func (r rig) equal(want string, got ...any) {
	r.Helper()
	if text := strings.TrimSpace(fmt.Sprintln(got...)); text != want {
		r.Errorf("got %q, want %q", text, want)
	}
}

// eventually retries a call until it succeeds, for a state that the API does not show.
func (r rig) eventually(call func() error) {
	r.Helper()
	deadline := time.Now().Add(15 * time.Second)
	for call() != nil && time.Now().Before(deadline) {
		time.Sleep(50 * time.Millisecond)
	}
	r.ok(call())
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

func (r rig) archive(file string) []byte {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	r.ok(archive.WriteHeader(&tar.Header{Name: file, Mode: 0o644}))
	r.ok(archive.Close())
	return data.Bytes()
}

func (r rig) send(name, digest string, data []byte) error {
	stream, err := r.Client.ImportRuntime(r.Context())
	r.ok(err)
	err = stream.Send(&pb.ImportRuntimeRequest{Part: &pb.ImportRuntimeRequest_Header{Header: &pb.Runtime{Name: name, Digest: digest}}})
	if err == nil && data != nil {
		err = stream.Send(&pb.ImportRuntimeRequest{Part: &pb.ImportRuntimeRequest_Data{Data: data}})
	}
	if err != io.EOF {
		r.ok(err)
	}
	return errorOf(stream.CloseAndRecv())
}

func (r rig) listRuntimes() (lines []string) {
	reply, err := r.Client.ListRuntimes(r.Context(), &pb.ListRuntimesRequest{})
	r.ok(err)
	for _, runtime := range reply.Runtimes {
		lines = append(lines, runtime.Owner+"/"+runtime.Name+"="+runtime.Digest)
	}
	return lines
}
