// Limits on the sockets of downloads. A reply that waits for its reader fills its socket. The kernel would let each
// grow to megabytes, and charge them to the daemon.

package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
)

const (
	// The receive buffer that Linux gives to a new socket.
	leastSocketBuffer = 128 << 10
	// No more streams than this have the buffers that the kernel chooses.
	mostFreeStreams = 4
	// A small heap lowers the least buffer, so that this many take half as much as the heap.
	crowd = 256
)

// streams counts the downloads that are open.
type streams struct {
	open atomic.Int64
	// How many of them may have the buffers that the kernel chooses.
	free int64
	heap int64
}

// newStreams takes the memory that the free streams may have together.
func newStreams(forFree int64) *streams {
	return &streams{free: min(mostFreeStreams, forFree/largestReceiveBuffer()), heap: heapLimit()}
}

// begin counts a stream until end is first called.
func (s *streams) begin() (end func()) {
	s.open.Add(1)
	return sync.OnceFunc(func() { s.open.Add(-1) })
}

// withShare gives the socket of a request its share of the memory.
func (s *streams) withShare(ctx context.Context) context.Context {
	if open := s.open.Load(); open > s.free {
		return withReceiveBuffer(ctx, int(max(min(leastSocketBuffer, s.heap/2/crowd), s.heap/16/open)))
	}
	return withGrowingReceiveBuffer(ctx)
}

// limit is the hook for a store that needs one request at a time for a download.
func (s *streams) limit(request *http.Request, next http.RoundTripper) (*http.Response, error) {
	if request.Method != http.MethodGet {
		return next.RoundTrip(request)
	}
	end, body := s.begin(), &growingBody{streams: s}
	ctx := withConnection(s.withShare(request.Context()), func(connection net.Conn) { body.connection = connection })
	reply, err := next.RoundTrip(request.WithContext(ctx))
	if err != nil {
		end()
		return nil, err
	}
	body.ReadCloser = reply.Body
	reply.Body = endWithBody(body, reply.ContentLength, end)
	return reply, nil
}

// growingBody lifts its socket's limit once few streams are left. At a seek, even a single reader has two, because
// rclone opens the new one first.
type growingBody struct {
	io.ReadCloser
	streams *streams
	// nil once the limit is lifted.
	connection net.Conn
}

func (b *growingBody) Read(buffer []byte) (int, error) {
	if b.connection != nil && b.streams.open.Load() <= b.streams.free {
		letReceiveBufferGrow(b.connection)
		b.connection = nil
	}
	return b.ReadCloser.Read(buffer)
}

// endWithBody ends a stream at once if its body is too small to make a socket grow. A negative length is unknown.
func endWithBody(body io.ReadCloser, length int64, end func()) io.ReadCloser {
	if 0 <= length && length <= leastSocketBuffer {
		end()
	}
	return endingBody{body, end}
}

type endingBody struct {
	io.ReadCloser
	end func()
}

func (b endingBody) Read(buffer []byte) (int, error) {
	count, err := b.ReadCloser.Read(buffer)
	if err != nil {
		b.end()
	}
	return count, err
}

func (b endingBody) Close() error {
	defer b.end()
	return b.ReadCloser.Close()
}
