// Access to what rclone knows, but tells only after a request, or never.

package main

import (
	"context"
	"net/http"
	"reflect"
)

// privateField returns a field of the struct that owner points to.
func privateField[T any](owner any, name string) *T {
	field := reflect.ValueOf(owner).Elem().FieldByName(name)
	return reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Interface().(*T)
}

type etagKey struct{}

// withETag makes a request store the ETag of its reply. rclone drops an ETag that is no MD5.
func withETag(ctx context.Context, etag *string) context.Context {
	return context.WithValue(ctx, etagKey{}, etag)
}

// revealETag is the hook that makes withETag work.
func revealETag(request *http.Request, next http.RoundTripper) (*http.Response, error) {
	reply, err := next.RoundTrip(request)
	if etag, isWanted := request.Context().Value(etagKey{}).(*string); isWanted && err == nil {
		*etag = reply.Header.Get("ETag")
	}
	return reply, err
}
