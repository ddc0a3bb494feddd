// An S3 bucket whose transfers share one budget. rclone's own limits are for each file, so they either slow one
// file down or let many files exceed the memory limit.

package main

import (
	"context"
	"sync"

	"github.com/rclone/rclone/backend/s3"
	"github.com/rclone/rclone/fs"
)

// bucket wraps an S3 remote, and each object that it returns.
type bucket struct {
	fs.Fs
	budget *budget
	times  *writtenTimes
	// An upload shares the lock of its name.
	uploads *pathLocks
	// It guards the replacement of an object's fields against a stat.
	fields sync.RWMutex
}

type bucketObject struct {
	*s3.Object
	bucket *bucket
}

func newBucket(ctx context.Context, remote fs.Fs) *bucket {
	addHook(ctx, remote, revealETag)
	b, features := &bucket{Fs: remote, budget: newBudget(), times: newWrittenTimes(), uploads: newPathLocks()}, remote.Features()
	if features.Copy != nil {
		features.Copy = b.copy
	}
	if features.OpenChunkWriter != nil {
		features.OpenChunkWriter = b.uploadInParts
	}
	return b
}

func (b *bucket) wrap(object fs.Object, err error) (fs.Object, error) {
	if inner, isObject := object.(*s3.Object); isObject {
		return bucketObject{inner, b}, err
	}
	return object, err
}

func (b *bucket) List(ctx context.Context, folder string) (fs.DirEntries, error) {
	entries, err := b.Fs.List(ctx, folder)
	for i, entry := range entries {
		if object, isObject := entry.(fs.Object); isObject {
			entries[i], _ = b.wrap(object, nil)
		}
	}
	return entries, err
}

func (b *bucket) NewObject(ctx context.Context, name string) (fs.Object, error) {
	object, err := b.wrap(b.Fs.NewObject(ctx, name))
	return object, b.times.recordExpected(name, object, err)
}

func (b *bucket) copy(ctx context.Context, from fs.Object, to string) (fs.Object, error) {
	// The objects of a recursive listing are not wrapped yet.
	from, _ = b.wrap(from, nil)
	original, isWrapped := from.(bucketObject)
	if !isWrapped {
		return nil, fs.ErrorCantCopy
	}
	modified := original.shownTime()
	copied, err := b.wrap(b.Fs.(fs.Copier).Copy(ctx, original.Object, to))
	return copied, b.times.record(copied, modified, err)
}

// become takes over what a later request has found.
func (o bucketObject) become(found *s3.Object) {
	o.bucket.fields.Lock()
	defer o.bucket.fields.Unlock()
	*o.Object = *found
}
