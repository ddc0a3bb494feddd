// Tests of what ImportProgram sends, and of its error codes.

package mountwarden

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// image has a program, and a file that is too large for one message.
func image(t *testing.T) Contents {
	root := t.TempDir()
	must(t, os.WriteFile(filepath.Join(root, "daemon"), []byte("#!\n"), 0o755))
	must(t, os.WriteFile(filepath.Join(root, "data"), make([]byte, 8<<20), 0o644))
	return Contents{Root: root, Programs: []string{"/daemon"}, Files: []string{"/data"}}
}

// receive returns the digest in a call's header, and the digest of its data, if any.
func receive(stream pb.AgentService_ImportRuntimeServer) (stated, actual string, err error) {
	hash := sha256.New()
	for {
		request, err := stream.Recv()
		switch {
		case err == io.EOF:
			return stated, actual, nil
		case err != nil:
			return "", "", err
		case request.GetHeader() != nil:
			stated = request.GetHeader().Digest
		default:
			hash.Write(request.GetData())
			actual = fmt.Sprintf("sha256:%x", hash.Sum(nil))
		}
	}
}

func TestAnArchiveIsSentOnlyOnce(t *testing.T) {
	client, socket := newClient(t)
	var stored sync.Map
	serve(t, socket, stub{importRuntime: func(stream pb.AgentService_ImportRuntimeServer) error {
		stated, actual, err := receive(stream)
		if err != nil {
			return err
		}
		if _, again := stored.LoadOrStore(actual, true); again && actual != "" {
			t.Error("the archive came twice")
		}
		if _, known := stored.Load(stated); !known {
			return status.Error(codes.NotFound, "send it")
		}
		return stream.SendAndClose(&pb.ImportRuntimeResponse{})
	}})
	first, err := client.ImportProgram(t.Context(), "a", image(t))
	must(t, err)
	second, err := client.ImportProgram(t.Context(), "a", image(t))
	must(t, err)
	if first.SentBytes < 8<<20 || second != (Imported{Digest: first.Digest}) {
		t.Fatalf("got %+v and then %+v", first, second)
	}
}

func TestARefusalInMidUploadIsWhatTheCallerGets(t *testing.T) {
	client, socket := newClient(t)
	serve(t, socket, stub{importRuntime: func(stream pb.AgentService_ImportRuntimeServer) error {
		stream.Recv()
		if _, err := stream.Recv(); err == io.EOF {
			return status.Error(codes.NotFound, "send it")
		}
		return status.Error(codes.ResourceExhausted, "too large")
	}})
	_, err := client.ImportProgram(t.Context(), "a", image(t))
	wantStatus(t, err, codes.ResourceExhausted, "too large")
}

func TestAFileThatVanishesBreaksTheUploadOff(t *testing.T) {
	client, socket := newClient(t)
	contents := image(t)
	serve(t, socket, stub{importRuntime: func(stream pb.AgentService_ImportRuntimeServer) error {
		receive(stream)
		os.Remove(filepath.Join(contents.Root, "data"))
		return status.Error(codes.NotFound, "send it")
	}})
	_, err := client.ImportProgram(t.Context(), "a", contents)
	wantStatus(t, err, codes.FailedPrecondition, "/data")
}

func TestLocalErrorsAreStatuses(t *testing.T) {
	client, _ := newClient(t)
	contents := image(t)
	for program, code := range map[string]codes.Code{
		"absent":  codes.FailedPrecondition,
		"/absent": codes.FailedPrecondition,
		"/data":   codes.InvalidArgument,
		"a/b":     codes.InvalidArgument,
	} {
		_, err := client.ImportProgram(t.Context(), "a", Contents{Root: contents.Root, Programs: []string{program}})
		wantStatus(t, err, code, program)
	}
	_, err := client.ImportProgram(t.Context(), "a", Contents{})
	wantStatus(t, err, codes.InvalidArgument, "program")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = client.ImportProgram(ctx, "a", contents)
	wantStatus(t, err, codes.Canceled)
}
