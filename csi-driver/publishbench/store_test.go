//go:build guest

// An S3 store on loopback, which notes when a daemon first reaches it.

package publishbench

import (
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"sync/atomic"
	"time"
)

const bucket = "photos"

var keys = map[string]string{"accessKeyID": "made-up-id", "secretAccessKey": "made-up-key"}

type store struct {
	endpoint string
	first    atomic.Pointer[time.Time]
}

func startStore() *store {
	const address, folder = "127.0.0.1:9000", "/var/store"
	check(os.MkdirAll(folder+"/"+bucket, 0o755))
	check(exec.Command("rclone", "serve", "s3", folder, "--addr", address, "--auth-key", keys["accessKeyID"]+","+keys["secretAccessKey"]).Start())
	await("the store", func() bool {
		connection, err := net.Dial("tcp", address)
		return err == nil && connection.Close() == nil
	})
	s, proxy := &store{}, httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	s.endpoint = httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		s.first.CompareAndSwap(nil, new(time.Now()))
		proxy.ServeHTTP(reply, request)
	})).URL
	return s
}

// firstRequest returns when the store was first asked since the last call.
func (s *store) firstRequest() time.Time {
	return *s.first.Swap(nil)
}
