// An open file, and its close.

package main

import (
	"context"
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"bazil.org/fuse"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/fs"
)

const maxRetryDelay = 30 * time.Second

type handle struct {
	*mount.FileHandle
	file     file
	mayWrite bool
}

func (h *handle) Write(ctx context.Context, request *fuse.WriteRequest, reply *fuse.WriteResponse) error {
	return forCaller(h.FileHandle.Write(ctx, request, reply))
}

// forCaller names a full cache, for which rclone gives EIO.
func forCaller(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return syscall.ENOSPC
	}
	return err
}

// Release has no caller who waits. At the last close rclone downloads the rest of a changed file, and
// tries that only once: after a failure it never uploads the file, and deletes it at the next open.
func (h *handle) Release(ctx context.Context, request *fuse.ReleaseRequest) error {
	for delay := time.Second; h.mayWrite; delay = min(2*delay, maxRetryDelay) {
		err := h.file.downloadRest()
		if err == nil {
			break
		}
		fs.Errorf(h.file.Path(), "cannot download the rest of a changed file, and will try again: %v", err)
		time.Sleep(delay)
	}
	defer h.file.system.locks.use(h.file.Path)()
	defer h.file.system.writers.Delete(h)
	return h.FileHandle.Release(ctx, request)
}

// downloadRest does nothing for a file that is new, unchanged or deleted.
func (f file) downloadRest() error {
	object := f.DirEntry()
	if object == nil || !cache().IsChanged(f.inCache()) {
		return nil
	}
	// While the file is in the cache, a reader goes through that.
	reader, err := f.File.File.Open(os.O_RDONLY)
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, io.NewSectionReader(reader, 0, object.Size()), make([]byte, 256<<10))
	return errors.Join(err, reader.Close())
}
