// Hooks around the HTTP requests of a remote. rclone has none that sees a reply.

package main

import (
	"context"
	"net/http"

	"github.com/rclone/rclone/backend/azureblob"
	"github.com/rclone/rclone/backend/googlecloudstorage"
	"github.com/rclone/rclone/backend/s3"
	"github.com/rclone/rclone/backend/webdav"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/fshttp"
	"github.com/rclone/rclone/lib/rest"
)

type hook func(request *http.Request, next http.RoundTripper) (*http.Response, error)

type hookedTransport struct {
	hook hook
	next http.RoundTripper
}

func (t hookedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	return t.hook(request, t.next)
}

// addHook does nothing for a remote that does not use HTTP.
func addHook(ctx context.Context, remote fs.Fs, added hook) {
	addTo := func(client *http.Client) { client.Transport = hookedTransport{added, client.Transport} }
	switch remote.(type) {
	case *s3.Fs:
		addTo(*privateField[*http.Client](remote, "srv"))
	case *googlecloudstorage.Fs:
		addTo(*privateField[*http.Client](remote, "client"))
	case *webdav.Fs:
		addTo(*privateField[*http.Client](*privateField[*rest.Client](remote, "srv"), "c"))
	case *azureblob.Fs:
		// Azure uses the transport that rclone shares. That holds an http.Transport, which can hand its requests on.
		shared := fshttp.NewTransport(ctx)
		hooked := hookedTransport{added, shared.Transport}
		shared.Transport = &http.Transport{TLSClientConfig: shared.TLSClientConfig}
		shared.RegisterProtocol("http", hooked)
		shared.RegisterProtocol("https", hooked)
	}
}
