// The connection to an agent that may restart at any time, and the errors for when it is down.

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

// connectTimeout is how long a call waits for a connection. It is long enough for most restarts.
const connectTimeout = 3 * time.Second

// gRPC's default back-off grows to two minutes, which is too long for a local socket.
var reconnection = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 2, Jitter: 0.2, MaxDelay: 200 * time.Millisecond},
	MinConnectTimeout: 20 * time.Second,
}

type connection struct {
	socket string
	// The error of the latest attempt. gRPC keeps only its text.
	dialError atomic.Pointer[error]
}

func (c *connection) dial(ctx context.Context, _ string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	c.dialError.Store(&err)
	return conn, err
}

// await waits for a connection. By default, gRPC would fail the call with the error of an old attempt. With
// grpc.WaitForReady, the call would hang for as long as the agent is down.
func (c *connection) await(ctx context.Context, conn *grpc.ClientConn) error {
	if err := ctx.Err(); err != nil {
		return status.FromContextError(err).Err()
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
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
		return c.unreachable()
	}
}

func (c *connection) unreachable() error {
	cause := errors.New("the agent does not answer")
	if err := c.dialError.Load(); err != nil && *err != nil {
		cause = *err
	}
	if inner := errors.Unwrap(cause); inner != nil {
		cause = inner
	}
	if errors.Is(cause, fs.ErrPermission) {
		return status.Errorf(codes.PermissionDenied,
			"cannot open mountwarden's socket %s (%v); run as a user that the agent's policy allows", c.socket, cause)
	}
	return status.Errorf(codes.Unavailable, "cannot reach mountwarden at %s (%v); check that the agent runs on "+
		"this node, and that the socket's folder is mounted into this container", c.socket, cause)
}

// explain rewords the error of a broken connection. The agent's own errors have a trailer, and are not
// changed.
func (c *connection) explain(err error, trailer metadata.MD) error {
	if status.Code(err) != codes.Unavailable || len(trailer) > 0 {
		return err
	}
	return status.Errorf(codes.Unavailable, "lost mountwarden at %s (%s); mounts are not affected, so retry "+
		"once the agent runs again", c.socket, status.Convert(err).Message())
}

func (c *connection) call(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if err := c.await(ctx, conn); err != nil {
		return err
	}
	var trailer metadata.MD
	err := invoke(ctx, method, request, reply, conn, append([]grpc.CallOption{grpc.Trailer(&trailer)}, options...)...)
	return c.explain(err, trailer)
}

func (c *connection) stream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	if err := c.await(ctx, conn); err != nil {
		return nil, err
	}
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, c.explain(err, nil)
	}
	return explainedStream{stream, c}, nil
}

type explainedStream struct {
	grpc.ClientStream
	connection *connection
}

func (s explainedStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return s.connection.explain(err, s.Trailer())
	}
	return nil
}
