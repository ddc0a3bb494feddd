// Uploads to a bucket, whole or in parts.

package main

import (
	"context"
	"io"
	"sync"

	"github.com/rclone/rclone/fs"

	"mountwarden.invalid/csi-driver/internal/readahead"
)

func (b *bucket) Put(ctx context.Context, data io.Reader, from fs.ObjectInfo, options ...fs.OpenOption) (fs.Object, error) {
	defer b.uploads.lockShared(from.Remote)()
	object, err := b.wrap(b.Fs.Put(withShortSendQueue(ctx), data, from, options...))
	return object, b.times.record(object, from.ModTime(ctx), err)
}

func (o bucketObject) Update(ctx context.Context, data io.Reader, from fs.ObjectInfo, options ...fs.OpenOption) error {
	defer o.bucket.uploads.lockShared(o.Remote)()
	return o.bucket.times.record(o, from.ModTime(ctx), o.Object.Update(withShortSendQueue(ctx), data, from, options...))
}

func (b *bucket) uploadInParts(ctx context.Context, name string, from fs.ObjectInfo, options ...fs.OpenOption) (fs.ChunkWriterInfo, fs.ChunkWriter, error) {
	unlock := sync.OnceFunc(b.uploads.lockShared(func() string { return name }))
	info, writer, err := b.Fs.(fs.OpenChunkWriter).OpenChunkWriter(ctx, name, from, options...)
	if err != nil {
		unlock()
		return info, nil, err
	}
	// On this path, rclone sends each part straight from the cached file. It ends with Close or Abort.
	info.Concurrency, info.LeavePartsOnError = readahead.MostRequests, false
	return info, partWriter{writer, b, name, from, unlock}, nil
}

// partWriter makes the parts of all uploads take turns.
type partWriter struct {
	fs.ChunkWriter
	bucket *bucket
	name   string
	from   fs.ObjectInfo
	unlock func()
}

func (w partWriter) WriteChunk(ctx context.Context, number int, data io.ReadSeeker) (int64, error) {
	if err := w.bucket.budget.parts.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer w.bucket.budget.parts.Release(1)
	return w.ChunkWriter.WriteChunk(withShortSendQueue(ctx), number, data)
}

func (w partWriter) Close(ctx context.Context) error {
	defer w.unlock()
	err := w.ChunkWriter.Close(ctx)
	if err == nil {
		w.bucket.times.expect(w.name, w.from.ModTime(ctx))
	}
	return err
}

func (w partWriter) Abort(ctx context.Context) error {
	defer w.unlock()
	return w.ChunkWriter.Abort(ctx)
}
