package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"syscall"

	"bazil.org/fuse"
	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/vfs"
)

// file wraps an rclone node. It is a value type, so that two wrappers of the same node compare equal.
type file struct {
	*mount.File
	system *fileSystem
}

func (f file) Open(ctx context.Context, request *fuse.OpenRequest, reply *fuse.OpenResponse) (fusefs.Handle, error) {
	unlock, err := f.system.lockForChange(f.File.File, "")
	if err != nil {
		return nil, err
	}
	defer unlock()
	mayWrite := !request.Flags.IsReadOnly()
	if mayWrite && f.system.items != nil && f.system.items.InUse(f.CachePath()) {
		if err := f.forgetStaleItem(); err != nil {
			return nil, toErrno(err)
		}
	}
	opened, err := f.File.Open(ctx, request, reply)
	if err != nil {
		return nil, toErrno(err)
	}
	return f.track(opened, mayWrite), nil
}

// forgetStaleItem keeps a writer from sharing an item with readers of an older version of the object.
func (f file) forgetStaleItem() error {
	item := f.system.items.Item(f.CachePath())
	if item.IsDirty() {
		return nil
	}
	// rclone compares the item with its object only at an open, and then drops stale data.
	probe, err := f.File.File.Open(os.O_RDONLY)
	if err != nil {
		return err
	}
	_, err = probe.Seek(0, io.SeekEnd)
	if err = errors.Join(err, probe.Close()); err != nil || item.Exists() {
		return err
	}
	return f.system.forget(f.CachePath())
}

func (f file) track(inner fusefs.Handle, mayWrite bool) fusefs.Handle {
	opened := &handle{FileHandle: inner.(*mount.FileHandle), file: f, mayWrite: mayWrite}
	if _, isCached := opened.Handle.(*vfs.RWFileHandle); !isCached {
		return inner
	}
	opened.item = f.system.items.Item(f.CachePath())
	f.system.handles.Store(opened, true)
	return opened
}

func (f file) Setattr(ctx context.Context, request *fuse.SetattrRequest, reply *fuse.SetattrResponse) (err error) {
	defer f.system.locks.lockShared(f.Path)()
	writers := f.system.writers(func(other *vfs.File) bool { return other == f.File.File })
	if f.system.hasRenamedFolder.Load() && len(writers) == 0 && f.system.isStale(f.File.File) {
		return syscall.ESTALE
	}
	if request.Valid.Size() {
		err = f.truncate(ctx, request, reply, writers)
	} else {
		err = f.File.Setattr(ctx, request, reply)
	}
	// After a change of mtime, rclone's metadata looks as if the file were closed.
	if (request.Valid.Mtime() || request.Valid.MtimeNow()) && len(writers) > 0 {
		cache().MarkOpen(f.system.inCache(f.CachePath()))
	}
	return toErrno(err)
}

// truncate serves a Setattr that has a size.
func (f file) truncate(ctx context.Context, request *fuse.SetattrRequest, reply *fuse.SetattrResponse, writers []*handle) error {
	// An open with O_TRUNC arrives here. If the cache fills up, the partial file must not replace its object.
	if request.Size == 0 && f.DirEntry() != nil && len(writers) == 1 {
		if err := cache().ReserveSetAside(); err != nil {
			return err
		}
		writers[0].replacesObject.Store(true)
	}
	for _, writer := range writers {
		// The writer's release may have just finished.
		if _, err := writer.prepareChange(int64(request.Size)); err != nil && err != vfs.ECLOSED {
			return err
		}
	}
	if request.Valid.Handle() || f.system.items == nil || f.system.items.DirtyItem(f.CachePath()) == nil {
		return f.File.Setattr(ctx, request, reply)
	}
	// A pending file needs a writer. Without one, rclone goes by the object's size, and fails if there is no object.
	writer, err := f.File.File.Open(os.O_WRONLY)
	if err != nil {
		return err
	}
	return cmp.Or(f.File.Setattr(ctx, request, reply), writer.Close())
}
