// Package mountwarden is the client of the mountwarden node agent, for CSI drivers.
//
// Every error is a gRPC status that follows CSI's rules, so a driver can return it to kubelet as
// it is. The messages and each call's codes are in package mountwardenv1.
package mountwarden

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// DefaultSocket is where the agent listens unless it is told otherwise. Mount its folder into the
// driver's container and not the file, because each agent makes a new socket.
const DefaultSocket = "/run/mountwarden/api/v1.sock"

// The list of a node's units may pass gRPC's usual 4 MiB.
const maxReplyBytes = 64 << 20

// Client has every call of the agent. It is safe for concurrent use, and a driver needs only one.
type Client struct {
	pb.AgentServiceClient
	conn *grpc.ClientConn
}

// Dial returns a client that connects at its first call, and again whenever the agent has
// restarted. While the agent is down, a call waits up to three seconds for it and then fails with
// UNAVAILABLE. The options are for such things as tracing.
func Dial(socket string, options ...grpc.DialOption) (*Client, error) {
	if socket == "" {
		return nil, status.Errorf(codes.InvalidArgument, "socket: is empty; the usual one is %s", DefaultSocket)
	}
	link := &link{socket: socket}
	conn, err := grpc.NewClient("passthrough:///localhost", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)),
		grpc.WithContextDialer(link.dial),
		grpc.WithConnectParams(reconnection),
		grpc.WithChainUnaryInterceptor(link.call),
		grpc.WithChainStreamInterceptor(link.stream),
	}, options...)...)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "cannot make a client for %s: %v", socket, err)
	}
	return &Client{AgentServiceClient: pb.NewAgentServiceClient(conn), conn: conn}, nil
}

// Close ends the connection and the calls in flight. It stops no unit.
func (c *Client) Close() error {
	return c.conn.Close()
}
