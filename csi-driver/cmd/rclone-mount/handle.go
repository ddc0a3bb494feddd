// Open files, and preparing their upload at close.

package main

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"bazil.org/fuse"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/fs"
	rclonecache "github.com/rclone/rclone/vfs/vfscache"

	"mountwarden.invalid/csi-driver/internal/vfscache"
)

const (
	maxRetryDelay = 30 * time.Second
	// atEnd is the offset of a write with O_APPEND. The kernel's own may be outdated.
	atEnd = -1
)

// handle is an open file that goes through the cache.
type handle struct {
	*mount.FileHandle
	file     file
	item     *rclonecache.Item
	mayWrite bool
	// A truncation may use the handle during its release, and must not cancel the upload that the release queues.
	releasing sync.Mutex

	hasWritten, hasRewritten, replacesObject, ranOutOfSpace, isClosing atomic.Bool
}

// openItem opens the cache item now, instead of at the handle's first use. A rename moves only open items.
func (h *handle) openItem() error {
	_, err := h.Seek(0, io.SeekEnd)
	return err
}

// hasLostData reports whether rclone has dropped the item, because its object changed while it was open. Data
// written to such an item would never be uploaded.
func (h *handle) hasLostData() bool {
	return !h.item.Exists() && !vfscache.IsDetached(h.item.GetName())
}

// prepareChange keeps a half-done change of a pending file out of the store. It comes before a write or a truncation
// at the offset.
func (h *handle) prepareChange(offset int64) (isRewrite bool, err error) {
	h.releasing.Lock()
	defer h.releasing.Unlock()
	size, err := h.Seek(0, io.SeekEnd)
	if err != nil {
		return false, err
	}
	if !h.hasWritten.Load() && h.item.IsDirty() {
		// This cancels the pending upload. rclone would do so only after the change, which the upload may have read.
		h.item.Dirty()
	}
	if offset == atEnd || offset == size {
		return false, nil
	}
	return true, h.markRewritten()
}

// markRewritten does nothing until the file's first change, when rclone saves the metadata that has to be marked.
func (h *handle) markRewritten() error {
	if h.hasRewritten.Load() || !h.item.IsDirty() {
		return nil
	}
	err := cache().MarkRewritten(h.file.system.inCache(h.item.GetName()))
	h.hasRewritten.Store(err == nil)
	return err
}

func (h *handle) Write(ctx context.Context, request *fuse.WriteRequest, reply *fuse.WriteResponse) error {
	offset := request.Offset
	if request.FileFlags&fuse.OpenAppend != 0 {
		offset = atEnd
	}
	isRewrite, err := h.prepareChange(offset)
	if err == nil {
		err = h.FileHandle.Write(ctx, request, reply)
	}
	if err == nil && isRewrite {
		err = h.markRewritten()
	}
	err = toErrno(err)
	h.ranOutOfSpace.Store(err == syscall.ENOSPC)
	if err == nil && !h.hasWritten.Load() {
		if h.hasLostData() {
			return syscall.ESTALE
		}
		h.hasWritten.Store(true)
	}
	return err
}

// toErrno reports a full cache as ENOSPC. rclone would report EIO.
func toErrno(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return syscall.ENOSPC
	}
	return err
}

// Release retries until the file is ready to upload. It can take its time, because no caller waits for it.
//
// At the last close, rclone downloads the rest of a changed file, but tries only once. After a failure it
// never uploads the file, and deletes it at the next open.
func (h *handle) Release(ctx context.Context, request *fuse.ReleaseRequest) error {
	h.isClosing.Store(true)
	for delay := time.Second; h.mayWrite; delay = min(2*delay, maxRetryDelay) {
		err := h.prepareUpload()
		if err == nil {
			break
		}
		fs.Errorf(h.file.Path(), "cannot prepare a changed file for upload; will try again: %v", err)
		time.Sleep(delay)
	}
	defer h.file.system.locks.lockShared(h.file.Path)()
	defer h.file.system.handles.Delete(h)
	h.releasing.Lock()
	defer h.releasing.Unlock()
	err := h.FileHandle.Release(ctx, request)
	if h.mayWrite {
		hastenLargeUpload(h.item.GetName(), h.file.Size())
	}
	return err
}

// prepareUpload downloads the missing parts of a changed file, or sets the file aside. Only the last writer
// does this. No other writer may open the file meanwhile, because the download could overwrite a write in
// progress.
func (h *handle) prepareUpload() error {
	system := h.file.system
	defer system.locks.lockExclusive(func() (string, string) { return h.item.GetName(), h.item.GetName() })()
	name := h.item.GetName()
	others := system.findHandles(func(other *handle) bool { return other.item == h.item && other.mayWrite && !other.isClosing.Load() })
	if len(others) > 0 || !h.item.IsDirty() || !h.item.Exists() {
		return nil
	}
	if h.replacesObject.Load() && h.ranOutOfSpace.Load() {
		return system.setAside(name, vfscache.CacheFull)
	}
	err := system.downloadRest(h.item)
	if err == errObjectChanged {
		return system.setAside(name, vfscache.ObjectChanged)
	}
	return err
}
