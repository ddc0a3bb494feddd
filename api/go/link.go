// The connection to an agent that may restart at any time, and the errors for when it is away.

package mountwarden

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// How long a call waits for a connection: many attempts, and enough for most restarts.
const patience = 3 * time.Second

// gRPC's own back-off grows to two minutes, which suits a network and not a local socket.
var reconnection = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 2, Jitter: 0.2, MaxDelay: 200 * time.Millisecond},
	MinConnectTimeout: 20 * time.Second,
}

type link struct {
	socket string
	// Of the latest attempt. gRPC keeps only its text.
	dialError atomic.Pointer[error]
}

func (l *link) dial(ctx context.Context, _ string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", l.socket)
	l.dialError.Store(&err)
	return conn, err
}

// await returns once there is a connection. Without it a call would fail on the result of an old
// attempt, and with grpc.WaitForReady it would hang for as long as the agent is down.
func (l *link) await(ctx context.Context, conn *grpc.ClientConn) error {
	if err := ctx.Err(); err != nil {
		return status.FromContextError(err).Err()
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		state := conn.GetState()
		switch state {
		case connectivity.Ready, connectivity.Shutdown:
			return nil
		case connectivity.Idle:
			conn.Connect()
		}
		if conn.WaitForStateChange(ctx, state) {
			continue
		}
		if errors.Is(ctx.Err(), context.Canceled) {
			return status.FromContextError(ctx.Err()).Err()
		}
		return l.unreachable()
	}
}

func (l *link) unreachable() error {
	cause := errors.New("it does not answer")
	if err := l.dialError.Load(); err != nil && *err != nil {
		cause = *err
	}
	if inner := errors.Unwrap(cause); inner != nil {
		cause = inner
	}
	if errors.Is(cause, fs.ErrPermission) {
		return status.Errorf(codes.PermissionDenied,
			"cannot open mountwarden's socket %s (%v); run as a user that its policy lets in", l.socket, cause)
	}
	return status.Errorf(codes.Unavailable, "cannot reach mountwarden at %s (%v); check that the agent runs on "+
		"this node, and that the socket's folder is mounted into this container", l.socket, cause)
}

// explain rewords a broken connection. The agent's own refusals come with a trailer, and stay as they are.
func (l *link) explain(err error, trailer metadata.MD) error {
	if status.Code(err) != codes.Unavailable || len(trailer) > 0 {
		return err
	}
	return status.Errorf(codes.Unavailable, "lost mountwarden at %s (%s); mounts are not affected, so retry "+
		"once the agent runs again", l.socket, status.Convert(err).Message())
}

func (l *link) call(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if err := l.await(ctx, conn); err != nil {
		return err
	}
	var trailer metadata.MD
	err := invoke(ctx, method, request, reply, conn, append([]grpc.CallOption{grpc.Trailer(&trailer)}, options...)...)
	return l.explain(err, trailer)
}

func (l *link) stream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	if err := l.await(ctx, conn); err != nil {
		return nil, err
	}
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, l.explain(err, nil)
	}
	return explainedStream{stream, l}, nil
}

type explainedStream struct {
	grpc.ClientStream
	link *link
}

func (s explainedStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return s.link.explain(err, s.Trailer())
	}
	return nil
}
