// Keeping an Azure blob's hash through a ranged read. rclone takes the hash from each reply's Content-MD5, which
// a range lacks. The blob would then look like another version, and its cached copy would be dropped.

package main

import "net/http"

func keepBlobHash(request *http.Request, next http.RoundTripper) (*http.Response, error) {
	reply, err := next.RoundTrip(request)
	if err == nil && reply.StatusCode == http.StatusPartialContent {
		reply.Header.Set("Content-MD5", reply.Header.Get("X-Ms-Blob-Content-MD5"))
	}
	return reply, err
}
