// An S3 bucket whose transfers share one budget. rclone's own limits are for each file, so they either slow one
// file down or let many files exceed the memory limit.

package main

import (
	"context"
	"io"

	"github.com/rclone/rclone/backend/s3"
	"github.com/rclone/rclone/fs"

	"mountwarden.invalid/csi-driver/internal/readahead"
)

// bucket wraps an S3 remote, and each object that it returns.
type bucket struct {
	fs.Fs
	budget *budget
	times  *writtenTimes
}

type bucketObject struct {
	*s3.Object
	budget *budget
	times  *writtenTimes
}

func newBucket(remote fs.Fs) bucket {
	revealETags(remote)
	b, features := bucket{remote, newBudget(), newWrittenTimes()}, remote.Features()
	if copyObject := features.Copy; copyObject != nil {
		features.Copy = func(ctx context.Context, from fs.Object, to string) (fs.Object, error) {
			// The objects of a recursive listing are not wrapped yet.
			from, _ = b.wrap(from, nil)
			original, isWrapped := from.(bucketObject)
			if !isWrapped {
				return nil, fs.ErrorCantCopy
			}
			modified := original.shownTime()
			copied, err := b.wrap(copyObject(ctx, original.Object, to))
			return copied, b.times.record(copied, modified, err)
		}
	}
	if begin := features.OpenChunkWriter; begin != nil {
		features.OpenChunkWriter = func(ctx context.Context, name string, from fs.ObjectInfo, options ...fs.OpenOption) (fs.ChunkWriterInfo, fs.ChunkWriter, error) {
			info, writer, err := begin(ctx, name, from, options...)
			// On this path, rclone sends each part straight from the cached file.
			info.Concurrency = readahead.MostRequests
			return info, partWriter{writer, b.budget, func() { b.times.expect(name, from.ModTime(ctx)) }}, err
		}
	}
	return b
}

func (b bucket) wrap(object fs.Object, err error) (fs.Object, error) {
	if inner, isObject := object.(*s3.Object); isObject {
		return bucketObject{inner, b.budget, b.times}, err
	}
	return object, err
}

func (b bucket) List(ctx context.Context, folder string) (fs.DirEntries, error) {
	entries, err := b.Fs.List(ctx, folder)
	for i, entry := range entries {
		if object, isObject := entry.(fs.Object); isObject {
			entries[i], _ = b.wrap(object, nil)
		}
	}
	return entries, err
}

func (b bucket) NewObject(ctx context.Context, name string) (fs.Object, error) {
	object, err := b.wrap(b.Fs.NewObject(ctx, name))
	return object, b.times.recordExpected(name, object, err)
}

func (b bucket) Put(ctx context.Context, data io.Reader, from fs.ObjectInfo, options ...fs.OpenOption) (fs.Object, error) {
	object, err := b.wrap(b.Fs.Put(withShortSendQueue(ctx), data, from, options...))
	return object, b.times.record(object, from.ModTime(ctx), err)
}

func (o bucketObject) Update(ctx context.Context, data io.Reader, from fs.ObjectInfo, options ...fs.OpenOption) error {
	return o.times.record(o, from.ModTime(ctx), o.Object.Update(withShortSendQueue(ctx), data, from, options...))
}

// partWriter makes the parts of all uploads take turns.
type partWriter struct {
	fs.ChunkWriter
	budget    *budget
	completed func()
}

func (w partWriter) Close(ctx context.Context) error {
	err := w.ChunkWriter.Close(ctx)
	if err == nil {
		w.completed()
	}
	return err
}

func (w partWriter) WriteChunk(ctx context.Context, number int, data io.ReadSeeker) (int64, error) {
	if err := w.budget.parts.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer w.budget.parts.Release(1)
	return w.ChunkWriter.WriteChunk(withShortSendQueue(ctx), number, data)
}
