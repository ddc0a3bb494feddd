package main

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
)

// downloads returns streams of which one is free, and a way to begin one.
func downloads(t *testing.T) (*streams, func(path string) (io.ReadCloser, net.Conn)) {
	server := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		length := leastSocketBuffer
		switch request.URL.Path {
		case "/broken":
			panic(http.ErrAbortHandler)
		case "/large":
			length++
			fallthrough
		case "/small":
			reply.Header().Set("Content-Length", strconv.Itoa(length))
		}
		reply.Write(make([]byte, length))
	}))
	t.Cleanup(server.Close)
	counted := &streams{free: 1, heap: defaultHeap}
	client := &http.Client{Transport: hookedTransport{counted.limit, server.Client().Transport}}
	return counted, func(path string) (body io.ReadCloser, connection net.Conn) {
		ctx := withConnection(t.Context(), func(got net.Conn) { connection = got })
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, server.URL+path, nil)
		reply, err := client.Do(request)
		if err != nil {
			return http.NoBody, nil
		}
		t.Cleanup(func() { reply.Body.Close() })
		return reply.Body, connection
	}
}

// A stream that stayed counted would slow every later download.
func TestADownloadCountsOnlyWhileItCanFillItsSocket(t *testing.T) {
	counted, get := downloads(t)
	for how, finish := range map[string]func(io.ReadCloser){
		"read to its end": func(body io.ReadCloser) { io.ReadAll(body) },
		"closed twice":    func(body io.ReadCloser) { body.Close(); body.Close() },
	} {
		for path, want := range map[string]int64{"/broken": 0, "/small": 0, "/large": 1, "/of-unknown-length": 1} {
			body, _ := get(path)
			if got := counted.open.Load(); got != want {
				t.Errorf("%s counts as %d streams, want %d", path, got, want)
			}
			if finish(body); counted.open.Load() != 0 {
				t.Fatalf("%s counts as %d streams when it is %s", path, counted.open.Load(), how)
			}
		}
	}
}

func TestASingleReaderIsNotLimitedAfterASeek(t *testing.T) {
	_, get := downloads(t)
	before, _ := get("/large")
	after, connection := get("/large")
	isLimited := func() bool {
		after.Read(make([]byte, 1))
		var locks int
		socket, err := socketOf(connection)
		if err == nil {
			socket.Control(func(descriptor uintptr) {
				locks, err = unix.GetsockoptInt(int(descriptor), unix.SOL_SOCKET, unix.SO_BUF_LOCK)
			})
		}
		if err != nil {
			t.Fatal(err)
		}
		return locks != 0
	}
	if !isLimited() {
		t.Error("the second of two streams has no limit")
	}
	if before.Close(); isLimited() {
		t.Error("the stream that is left keeps its limit")
	}
}
