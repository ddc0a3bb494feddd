//go:build guest

// A proxy with the delays of a real store. Unlike the usual one, it passes data on as it arrives.

package profiletest

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"
)

const (
	requestDelay = 20 * time.Millisecond
	// Bytes a second, for each connection.
	connectionSpeed = 20 << 20
)

// distantStore is an S3 store behind that proxy.
type distantStore struct {
	*store
	requests, downloaded atomic.Int64
	// The objects that the server has accepted, unless they are empty.
	arrivals atomic.Int64
}

func newDistantStore(t *testing.T) *distantStore {
	s := &distantStore{store: newStore(t)}
	s.server.Close()
	s.server = httptest.NewUnstartedServer(s)
	// The kernel would queue megabytes for each slow reader, at the cost of the CPU that the daemon needs.
	s.server.Config.ConnContext = func(ctx context.Context, connection net.Conn) context.Context {
		check(connection.(*net.TCPConn).SetWriteBuffer(128 << 10))
		return ctx
	}
	s.server.Start()
	return s
}

func (s *distantStore) ServeHTTP(reply http.ResponseWriter, request *http.Request) {
	s.requests.Add(1)
	time.Sleep(requestDelay)
	request.Body = &pacedBody{ReadCloser: request.Body}
	paced := &pacedReply{ResponseWriter: reply, sent: &s.downloaded}
	if intercept := s.intercept.Load(); intercept == nil || !(*intercept)(paced, request) {
		s.forward(paced, request)
	}
	isInParts := request.URL.Query().Has("uploadId")
	isLast := request.Method == http.MethodPut && !isInParts || request.Method == http.MethodPost && isInParts
	if isLast && request.ContentLength != 0 && paced.status == http.StatusOK {
		s.arrivals.Add(1)
	}
}

// pace holds one transfer to the speed of a connection.
type pace struct{ due time.Time }

func (p *pace) pass(bytes int) {
	// A pause earns no credit, but a sleep that ends late does.
	const slack = 4 * time.Millisecond
	if now := time.Now(); p.due.IsZero() || now.Sub(p.due) > slack {
		p.due = now
	}
	if p.due = p.due.Add(time.Duration(bytes) * time.Second / connectionSpeed); time.Until(p.due) > slack {
		time.Sleep(time.Until(p.due))
	}
}

type pacedBody struct {
	io.ReadCloser
	pace
}

func (b *pacedBody) Read(into []byte) (int, error) {
	count, err := b.ReadCloser.Read(into)
	b.pass(count)
	return count, err
}

type pacedReply struct {
	http.ResponseWriter
	pace
	status int
	sent   *atomic.Int64
}

func (r *pacedReply) WriteHeader(status int) {
	r.status = status
	r.ResponseWriter.WriteHeader(status)
}

func (r *pacedReply) Write(data []byte) (int, error) {
	r.pass(len(data))
	r.sent.Add(int64(len(data)))
	return r.ResponseWriter.Write(data)
}
