package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
)

// A stream that stayed counted would slow every later download.
func TestADownloadCountsOnlyWhileItCanFillItsSocket(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		switch request.URL.Path {
		case "/broken":
			panic(http.ErrAbortHandler)
		case "/small":
			io.WriteString(reply, "small")
		default:
			reply.Write(make([]byte, leastSocketBuffer+1))
		}
	}))
	defer server.Close()
	counted := newStreams(defaultHeap)
	client := &http.Client{Transport: hookedTransport{counted.limit, server.Client().Transport}}
	for path, want := range map[string]int64{"/broken": 0, "/small": 0, "/large": 1} {
		reply, err := client.Get(server.URL + path)
		if got := counted.open.Load(); got != want {
			t.Errorf("%s: %d streams before the close, want %d", path, got, want)
		}
		if err == nil {
			reply.Body.Close()
			reply.Body.Close()
		}
		if got := counted.open.Load(); got != 0 {
			t.Fatalf("%s: %d streams after the close", path, got)
		}
	}
}
