// Reads through the cache, which may have to wait for a download.

package main

import (
	"context"
	"time"

	"bazil.org/fuse"
	"github.com/rclone/rclone/lib/ranges"
)

const arrivalCheckInterval = 20 * time.Millisecond

func (h *handle) Read(ctx context.Context, request *fuse.ReadRequest, reply *fuse.ReadResponse) (err error) {
	// An item that is not open has no size, and so seems to lack nothing. If this fails, so will the read.
	h.openItem()
	wanted := ranges.Range{Pos: request.Offset, Size: int64(request.Size)}
	hasArrived := func() bool { return h.item.FindMissing(wanted).IsEmpty() }
	reply.Data, err = readOnArrival(reply.Data, hasArrived, func(into []byte) ([]byte, error) {
		own := fuse.ReadResponse{Data: into}
		err := h.FileHandle.Read(ctx, request, &own)
		return own.Data, err
	})
	return err
}

// readOnArrival reads a second time if the first read still waits for bytes that have arrived. rclone overlooks those
// that arrive just before it begins to wait, and then sleeps for 5 s, or at the file's end for ever. The first read
// keeps its buffer, and ends with the file's next download or its last close.
func readOnArrival(buffer []byte, hasArrived func() bool, read func(into []byte) ([]byte, error)) ([]byte, error) {
	if hasArrived() {
		return read(buffer)
	}
	var data []byte
	done := make(chan error, 1)
	go func() {
		var err error
		data, err = read(buffer)
		done <- err
	}()
	for ticks := time.Tick(arrivalCheckInterval); ; {
		select {
		case err := <-done:
			return data, err
		case <-ticks:
			if hasArrived() {
				return read(make([]byte, 0, cap(buffer)))
			}
		}
	}
}
