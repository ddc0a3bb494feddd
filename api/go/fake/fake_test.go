// Tests of the fake: the conformance suite, and injected errors.

package fake_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"mountwarden.invalid/api/fake"
	"mountwarden.invalid/api/internal/conformance"
	pb "mountwarden.invalid/api/mountwardenv1"
)

func TestConformance(t *testing.T) {
	conformance.Run(t, func(t *testing.T) conformance.Subject {
		agent := fake.New(t, fake.Options{MemoryBudget: conformance.Budget, Pods: []string{}})
		return conformance.Subject{
			Client:        agent.Client,
			Folder:        "/var/lib/kubelet/pods",
			SidecarFolder: "/var/lib/kubelet/empty-dir",
			Daemon:        []string{"daemon", "$(MOUNTWARDEN_TARGET)"},
			Crash:         agent.Crash,
			Recover:       agent.Recover,
		}
	})
}

func TestAPodsUnitTakesFurtherBindsOnlyInThatPodsFolder(t *testing.T) {
	agent := fake.New(t, fake.Options{Pods: []string{"a"}})
	_, err := agent.Client.Start(t.Context(), &pb.StartRequest{
		Name: "own",
		Spec: &pb.Spec{
			Source: &pb.Spec_Program{Program: &pb.Program{Argv: []string{"daemon"}}},
			Target: &pb.Target{Location: &pb.Target_Path{Path: "/var/lib/kubelet/pods/a/first"}},
			PodUid: "a",
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	for folder, want := range map[string]codes.Code{"a": codes.OK, "ab": codes.InvalidArgument, "a/../b": codes.InvalidArgument} {
		bind := &pb.Bind{Target: "/var/lib/kubelet/pods/" + folder + "/second"}
		if _, err := agent.Client.Bind(t.Context(), &pb.BindRequest{Name: "own", Bind: bind}); status.Code(err) != want {
			t.Errorf("in %s: got %v, want %v", folder, err, want)
		}
	}
}

func TestInjectedErrorsComeInOrderAndOnlyFromTheirCall(t *testing.T) {
	agent := fake.New(t, fake.Options{})
	agent.FailNext("List", status.Error(codes.Aborted, "first"))
	agent.FailNext("List", status.Error(codes.Internal, "second"))
	if _, err := agent.Client.Info(t.Context(), &pb.InfoRequest{}); err != nil {
		t.Fatal(err)
	}
	for _, want := range []codes.Code{codes.Aborted, codes.Internal, codes.OK} {
		if _, err := agent.Client.List(t.Context(), &pb.ListRequest{}); status.Code(err) != want {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}
