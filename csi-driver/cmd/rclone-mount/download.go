// Downloads from a bucket, with read-ahead. Both plain reads and the read cache begin theirs here.

package main

import (
	"context"
	"io"

	"github.com/rclone/rclone/backend/s3"
	"github.com/rclone/rclone/fs"
)

func (o bucketObject) Open(ctx context.Context, options ...fs.OpenOption) (io.ReadCloser, error) {
	budget := o.bucket.budget
	end := budget.streams.begin()
	source := &objectVersion{object: *o.Object, budget: budget}
	stream, version, err := openVersion(budget.streams.withShare(ctx), &source.object, options...)
	if err != nil {
		end()
		return nil, err
	}
	// rclone expects an object to learn from its download.
	o.become(&source.object)
	source.version = version
	source.start, source.end = rangeOf(options, source.object.Size())
	length := source.end - source.start
	return endWithBody(budget.blocks.SpeedUp(ctx, stream, length, source), length, end), nil
}

// openVersion also returns a text that tells the object's versions apart.
func openVersion(ctx context.Context, object *s3.Object, options ...fs.OpenOption) (io.ReadCloser, string, error) {
	var etag string
	body, err := object.Open(withETag(ctx, &etag), options...)
	if err != nil {
		return nil, "", err
	}
	return body, etag + fs.Fingerprint(ctx, object, false), nil
}

func rangeOf(options []fs.OpenOption, size int64) (start, end int64) {
	for _, option := range options {
		if part, isRange := option.(*fs.RangeOption); isRange {
			start, length := part.Decode(size)
			if length < 0 {
				return start, size
			}
			return start, min(start+length, size)
		}
	}
	return 0, size
}

// objectVersion is what a download's first reply has described.
type objectVersion struct {
	object     s3.Object
	version    string
	budget     *budget
	start, end int64
}

func (v *objectVersion) Part(ctx context.Context, offset, end int64) (io.ReadCloser, error) {
	return v.open(withGrowingReceiveBuffer(ctx), v.start+offset, v.start+end)
}

func (v *objectVersion) Rest(ctx context.Context, offset int64) (io.ReadCloser, error) {
	return v.open(v.budget.streams.withShare(ctx), v.start+offset, v.end)
}

// open works on a copy of the object, which rclone updates from the reply.
func (v *objectVersion) open(ctx context.Context, start, end int64) (io.ReadCloser, error) {
	found := v.object
	body, version, err := openVersion(ctx, &found, &fs.RangeOption{Start: start, End: end - 1})
	if err == nil && version != v.version {
		body.Close()
		return nil, errObjectChanged
	}
	return body, err
}
