package main

import (
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/rclone/rclone/backend/azureblob"
	"github.com/rclone/rclone/fs/fshttp"
)

// The profiles' tests of the read cache reach Azurite without TLS.
func TestARangeOfABlobHasItsHashOverTLS(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(reply http.ResponseWriter, _ *http.Request) {
		reply.Header().Set("x-ms-blob-content-md5", "whole")
		reply.WriteHeader(http.StatusPartialContent)
	}))
	defer server.Close()
	shared := fshttp.NewTransport(t.Context())
	shared.TLSClientConfig.RootCAs = x509.NewCertPool()
	shared.TLSClientConfig.RootCAs.AddCert(server.Certificate())
	addHook(t.Context(), &azureblob.Fs{}, keepBlobHash)

	reply, err := (&http.Client{Transport: shared}).Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	if got := reply.Header.Get("Content-MD5"); got != "whole" {
		t.Fatalf("got the hash %q", got)
	}
}
