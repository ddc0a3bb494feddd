// Tests of the connection: what calls return while the agent is down, and after it is back.

package mountwarden

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// stub answers the calls that a test gives it.
type stub struct {
	pb.UnimplementedAgentServiceServer
	info          func(context.Context) (*pb.InfoResponse, error)
	importRuntime func(pb.AgentService_ImportRuntimeServer) error
}

func (s stub) Info(ctx context.Context, _ *pb.InfoRequest) (*pb.InfoResponse, error) {
	if s.info == nil {
		return &pb.InfoResponse{}, nil
	}
	return s.info(ctx)
}

func (s stub) ImportRuntime(stream pb.AgentService_ImportRuntimeServer) error {
	return s.importRuntime(stream)
}

func (stub) Watch(_ *pb.WatchRequest, stream pb.AgentService_WatchServer) error {
	err := stream.Send(&pb.WatchResponse{})
	<-stream.Context().Done()
	return err
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantStatus(t *testing.T, err error, code codes.Code, words ...string) {
	t.Helper()
	got, isStatus := status.FromError(err)
	if !isStatus || got.Code() != code {
		t.Fatalf("got %v, want %v", err, code)
	}
	for _, word := range words {
		if !strings.Contains(got.Message(), word) {
			t.Errorf("%q lacks %q", got.Message(), word)
		}
	}
}

func newClient(t *testing.T) (*Client, string) {
	folder, err := os.MkdirTemp("", "client")
	must(t, err)
	socket := filepath.Join(folder, "v1.sock")
	client, err := Dial(socket)
	must(t, err)
	t.Cleanup(func() {
		client.Close()
		os.RemoveAll(folder)
	})
	return client, socket
}

func serve(t *testing.T, socket string, agent stub) *grpc.Server {
	listener, err := net.Listen("unix", socket)
	must(t, err)
	server := grpc.NewServer(grpc.MaxRecvMsgSize(1 << 19))
	pb.RegisterAgentServiceServer(server, agent)
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	return server
}

func info(ctx context.Context, client *Client) error {
	_, err := client.Info(ctx, &pb.InfoRequest{})
	return err
}

func TestCallsFailWhileTheAgentIsDownAndSucceedOnceItIsBack(t *testing.T) {
	t.Parallel()
	client, socket := newClient(t)
	first := serve(t, socket, stub{})
	must(t, info(t.Context(), client))
	watch, err := client.Watch(t.Context(), &pb.WatchRequest{})
	must(t, err)
	must(t, watch.RecvMsg(new(pb.WatchResponse)))

	first.Stop()
	wantStatus(t, watch.RecvMsg(new(pb.WatchResponse)), codes.Unavailable, socket, "retry")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	wantStatus(t, info(ctx, client), codes.Unavailable, socket)
	wantStatus(t, info(ctx, client), codes.Unavailable, socket, "no such file", "check that the agent runs")
	must(t, ctx.Err())

	serve(t, socket, stub{})
	must(t, info(t.Context(), client))
}

func TestASocketThatNeverAnswersIsUnavailable(t *testing.T) {
	t.Parallel()
	client, socket := newClient(t)
	listener, err := net.Listen("unix", socket)
	must(t, err)
	defer listener.Close()
	_, err = client.Watch(t.Context(), &pb.WatchRequest{})
	wantStatus(t, err, codes.Unavailable, socket, "does not answer")
}

func TestACallThatLosesTheAgentNamesTheSocket(t *testing.T) {
	client, socket := newClient(t)
	called := make(chan struct{})
	server := serve(t, socket, stub{info: func(context.Context) (*pb.InfoResponse, error) {
		close(called)
		<-t.Context().Done()
		return nil, nil
	}})
	go func() {
		<-called
		server.Stop()
	}()
	wantStatus(t, info(t.Context(), client), codes.Unavailable, "lost mountwarden at "+socket)
}

func TestTheAgentsOwnUnavailableIsLeftAsItIs(t *testing.T) {
	client, socket := newClient(t)
	serve(t, socket, stub{info: func(context.Context) (*pb.InfoResponse, error) {
		return nil, status.Error(codes.Unavailable, "drained")
	}})
	if got := status.Convert(info(t.Context(), client)).Message(); got != "drained" {
		t.Fatalf("got %q", got)
	}
}

func TestAShortDeadlineStillNamesTheSocket(t *testing.T) {
	t.Parallel()
	client, socket := newClient(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	wantStatus(t, info(ctx, client), codes.Unavailable, socket)
	wantStatus(t, info(ctx, client), codes.DeadlineExceeded)
}

func TestRepliesMayPassFourMebibytes(t *testing.T) {
	client, socket := newClient(t)
	serve(t, socket, stub{info: func(context.Context) (*pb.InfoResponse, error) {
		return &pb.InfoResponse{Version: strings.Repeat("x", 5<<20)}, nil
	}})
	must(t, info(t.Context(), client))
}

// Root can open any socket, so the test injects the error.
func TestASocketThatMayNotBeOpenedIsPermissionDenied(t *testing.T) {
	var refusal error = &net.OpError{Op: "dial", Err: os.NewSyscallError("connect", syscall.EACCES)}
	connection := &connection{socket: "/some.sock"}
	connection.dialError.Store(&refusal)
	wantStatus(t, connection.unreachable(), codes.PermissionDenied, "/some.sock")
}

func TestAnEmptySocketIsRefused(t *testing.T) {
	_, err := Dial("")
	wantStatus(t, err, codes.InvalidArgument, DefaultSocket)
}
