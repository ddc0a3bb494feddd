// Keeping an Azure blob's hash through a ranged read. rclone takes the hash from each reply's Content-MD5, which
// a range lacks. The blob would then look like another version, and its cached copy would be dropped.

package main

import (
	"context"
	"net/http"

	"github.com/rclone/rclone/fs/fshttp"
)

// keepBlobHashes changes the transport that rclone shares. That has no hook for replies, but it holds an
// http.Transport, which can hand its requests on.
func keepBlobHashes(ctx context.Context) {
	shared := fshttp.NewTransport(ctx)
	inner := blobHashTransport{shared.Transport}
	shared.Transport = &http.Transport{TLSClientConfig: shared.TLSClientConfig}
	shared.RegisterProtocol("http", inner)
	shared.RegisterProtocol("https", inner)
}

type blobHashTransport struct{ inner http.RoundTripper }

func (t blobHashTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	reply, err := t.inner.RoundTrip(request)
	if err == nil && reply.StatusCode == http.StatusPartialContent {
		reply.Header.Set("Content-MD5", reply.Header.Get("X-Ms-Blob-Content-MD5"))
	}
	return reply, err
}
