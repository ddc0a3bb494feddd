// Limits on the sockets of downloads. A reply that waits for its reader fills its socket. The kernel would let each
// grow to megabytes, and charge them to the daemon.

package main

import (
	"context"
	"io"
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
	end := s.begin()
	reply, err := next.RoundTrip(request.WithContext(s.withShare(request.Context())))
	if err != nil {
		end()
		return nil, err
	}
	reply.Body = endAtClose(reply.Body, reply.ContentLength, end)
	return reply, nil
}

// endAtClose ends a stream at once if its body is too small to make a socket grow. A negative length is unknown.
func endAtClose(body io.ReadCloser, length int64, end func()) io.ReadCloser {
	if 0 <= length && length <= leastSocketBuffer {
		end()
	}
	return closeHook{body, end}
}

type closeHook struct {
	io.ReadCloser
	closed func()
}

func (c closeHook) Close() error {
	defer c.closed()
	return c.ReadCloser.Close()
}
