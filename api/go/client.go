// Package mountwarden is the client of the mountwarden node agent, for CSI drivers.
//
// Every error is a gRPC status that follows CSI's rules, so a driver can return it to kubelet unchanged.
// Package mountwardenv1 documents the messages and each call's codes.
package mountwarden

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// DefaultSocket is the agent's default socket. Mount its folder into the driver's container, not the file
// itself, because the agent creates a new socket at each start.
const DefaultSocket = "/run/mountwarden/api/v1.sock"

// The list of a node's units can exceed gRPC's default limit of 4 MiB.
const maxReplyBytes = 64 << 20

// Client provides every call of the agent. It is safe for concurrent use, and a driver needs only one.
type Client struct {
	pb.AgentServiceClient
	conn *grpc.ClientConn
}

// Dial returns a client that connects at its first call, and reconnects after the agent restarts. While the
// agent is down, a call waits up to three seconds and then fails with UNAVAILABLE. Use options to add
// features such as tracing.
func Dial(socket string, options ...grpc.DialOption) (*Client, error) {
	if socket == "" {
		return nil, status.Errorf(codes.InvalidArgument, "socket: is empty; the usual one is %s", DefaultSocket)
	}
	connection := &connection{socket: socket}
	conn, err := grpc.NewClient("passthrough:///localhost", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)),
		grpc.WithContextDialer(connection.dial),
		grpc.WithConnectParams(reconnection),
		grpc.WithChainUnaryInterceptor(connection.call),
		grpc.WithChainStreamInterceptor(connection.stream),
	}, options...)...)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "cannot make a client for %s: %v", socket, err)
	}
	return &Client{AgentServiceClient: pb.NewAgentServiceClient(conn), conn: conn}, nil
}

// Close closes the connection and cancels the calls in flight. It does not stop any unit.
func (c *Client) Close() error {
	return c.conn.Close()
}
