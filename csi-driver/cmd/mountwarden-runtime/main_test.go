// Tests of the three steps, with the fake agent. scripts/test-daemon-image runs a real daemon.

package main

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"mountwarden.invalid/api/fake"
	pb "mountwarden.invalid/api/mountwardenv1"
)

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func failsWith(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want an error with %q", err, words)
	}
}

// packed returns the archive of a program that every Linux machine has.
func packed(t *testing.T, program string) string {
	archive := filepath.Join(t.TempDir(), "runtime.tar")
	ok(t, run(t.Context(), []string{"pack", archive, program}))
	return archive
}

func newProvider(t *testing.T) (*provider, *fake.Agent) {
	agent := fake.New(t, fake.Options{})
	return &provider{agent: agent.Client, name: "vendor", archive: packed(t, "true")}, agent
}

func readiness(p *provider) int {
	reply := httptest.NewRecorder()
	p.ServeHTTP(reply, nil)
	return reply.Code
}

func TestSpacesAroundAProgramChangeNothing(t *testing.T) {
	clean, err := os.ReadFile(packed(t, "true"))
	ok(t, err)
	spaced, err := os.ReadFile(packed(t, " true\r\n"))
	ok(t, err)
	if string(clean) != string(spaced) {
		t.Error("the archives differ")
	}
}

func TestAFailedPackNamesItsCauseAndLeavesNoFile(t *testing.T) {
	folder := t.TempDir()
	archive := filepath.Join(folder, "runtime.tar")
	for words, args := range map[string][]string{
		`"no-such-daemon" is not in /`:     {"pack", archive, "no-such-daemon"},
		`"true -f" is not in /`:            {"pack", archive, "true -f"},
		`"./true" is not an absolute path`: {"pack", archive, "./true"},
		"/etc/no-such-file":                {"pack", "--file=/etc/no-such-file", archive, "true"},
		"usage:":                           {"pack", archive},
	} {
		failsWith(t, run(t.Context(), args), words)
	}
	if left, _ := os.ReadDir(folder); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

func TestTheRuntimeIsImportedOnceTheAgentIsUpAndAgainWhenItIsReplaced(t *testing.T) {
	provider, agent := newProvider(t)
	if readiness(provider) == http.StatusOK {
		t.Error("it is ready before the import")
	}
	agent.FailNext("ImportRuntime", status.Error(codes.Unavailable, "down"))
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	ended := make(chan error, 1)
	go func() { ended <- provider.run(ctx, time.Millisecond) }()
	awaitDigest := func(isWanted func(string) bool) string {
		for ; len(ended) == 0; time.Sleep(time.Millisecond) {
			list, err := provider.agent.ListRuntimes(ctx, &pb.ListRuntimesRequest{})
			ok(t, err)
			if len(list.Runtimes) == 1 && isWanted(list.Runtimes[0].Digest) && readiness(provider) == http.StatusOK {
				return list.Runtimes[0].Digest
			}
		}
		t.Fatalf("it ended: %v", <-ended)
		return ""
	}
	first := awaitDigest(func(string) bool { return true })

	_, err := provider.agent.ImportArchive(ctx, "vendor", packed(t, "false"), "")
	ok(t, err)
	awaitDigest(func(digest string) bool { return digest == first })
	stop()
	ok(t, <-ended)
}

func TestARefusedImportEndsTheStepWithTheAgentsReason(t *testing.T) {
	provider, agent := newProvider(t)
	agent.FailNext("ImportRuntime", status.Error(codes.ResourceExhausted, "the archive is larger than 1Gi"))
	failsWith(t, provider.run(t.Context(), time.Millisecond), "cannot import the runtime vendor: the archive is larger than 1Gi")
	if readiness(provider) == http.StatusOK {
		t.Error("it is ready")
	}
}
