// An open file, and its close.

package main

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"time"

	"bazil.org/fuse"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/fs"
	rclonecache "github.com/rclone/rclone/vfs/vfscache"

	"mountwarden.invalid/csi-driver/internal/vfscache"
)

const maxRetryDelay = 30 * time.Second

// handle is an open file that goes through the cache.
type handle struct {
	*mount.FileHandle
	file     file
	item     *rclonecache.Item
	mayWrite bool

	hasWritten, replacesObject, ranOutOfRoom, isClosing atomic.Bool
}

// openItem does what rclone puts off until the handle's first use. No rename moves an item that is not open.
func (h *handle) openItem() error {
	_, err := h.Seek(0, io.SeekEnd)
	return err
}

// hasLostData is true once rclone has dropped the item, because its object changed while it was open.
// What is written to it then would never be uploaded.
func (h *handle) hasLostData() bool {
	return !h.item.Exists() && !vfscache.IsDetached(h.item.GetName())
}

func (h *handle) Write(ctx context.Context, request *fuse.WriteRequest, reply *fuse.WriteResponse) error {
	err := forCaller(h.FileHandle.Write(ctx, request, reply))
	h.ranOutOfRoom.Store(err == syscall.ENOSPC)
	if err == nil && !h.hasWritten.Load() {
		if h.hasLostData() {
			return syscall.ESTALE
		}
		h.hasWritten.Store(true)
	}
	return err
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
	h.isClosing.Store(true)
	for delay := time.Second; h.mayWrite; delay = min(2*delay, maxRetryDelay) {
		err := h.prepareUpload()
		if err == nil {
			break
		}
		fs.Errorf(h.file.Path(), "cannot make a changed file ready for its upload, and will try again: %v", err)
		time.Sleep(delay)
	}
	defer h.file.system.locks.use(h.file.Path)()
	defer h.file.system.handles.Delete(h)
	return h.FileHandle.Release(ctx, request)
}

// prepareUpload makes a changed file whole, or sets it aside. Only its last writer does that, and no
// other may open it meanwhile: a download would take a write that is under way for a hole.
func (h *handle) prepareUpload() error {
	system := h.file.system
	defer system.locks.exclude(func() (string, string) { return h.item.GetName(), h.item.GetName() })()
	name := h.item.GetName()
	others := system.findHandles(func(other *handle) bool { return other.item == h.item && other.mayWrite && !other.isClosing.Load() })
	if len(others) > 0 || !h.item.IsDirty() || !h.item.Exists() {
		return nil
	}
	if h.replacesObject.Load() && h.ranOutOfRoom.Load() {
		return system.setAside(name, vfscache.CacheFull)
	}
	err := system.downloadRest(h.item)
	if err == errObjectChanged {
		return system.setAside(name, vfscache.ObjectChanged)
	}
	return err
}
