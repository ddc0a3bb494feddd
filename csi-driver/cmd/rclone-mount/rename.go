// A rename moves all that it names, or fails.
//
// rclone moves the objects first, and then what is in its cache. An upload that ends in between stays under
// the old name, and one that ends later replaces what was moved. And the files of a moved folder lose their
// objects, so that an open one would be uploaded with zeros for what was never downloaded.

package main

import (
	"context"
	"errors"
	"path"
	"syscall"
	"time"

	"bazil.org/fuse"
	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/vfs"
)

// The kernel tells of a close only after close has returned, so a rename may overtake it.
const closeTime = 2 * time.Second

var renameErrors = map[error]syscall.Errno{
	vfs.ENOENT: syscall.ENOENT, fs.ErrorObjectNotFound: syscall.ENOENT, fs.ErrorDirNotFound: syscall.ENOENT,
	vfs.EEXIST: syscall.EEXIST, fs.ErrorDirExists: syscall.EEXIST,
	vfs.EPERM: syscall.EPERM, fs.ErrorPermissionDenied: syscall.EPERM,
	vfs.ENOTEMPTY: syscall.ENOTEMPTY, vfs.EROFS: syscall.EROFS,
}

func (d folder) Rename(ctx context.Context, request *fuse.RenameRequest, newParent fusefs.Node) error {
	to, isFolder := newParent.(folder)
	if !isFolder {
		return syscall.ENOTDIR
	}
	err := d.rename(ctx, request.OldName, to, request.NewName)
	for deadline := time.Now().Add(closeTime); err == syscall.EBUSY && time.Now().Before(deadline); {
		if err = pause(ctx); err == nil {
			err = d.rename(ctx, request.OldName, to, request.NewName)
		}
	}
	for known, code := range renameErrors {
		if errors.Is(err, known) {
			return code
		}
	}
	if err == nil {
		// The kernel holds the folder's lock until it has the reply.
		go d.system.server.InvalidateEntry(to, request.NewName)
	}
	return err
}

func (d folder) rename(ctx context.Context, name string, to folder, newName string) error {
	paths := func() (string, string) { return path.Join(d.Path(), name), path.Join(to.Path(), newName) }
	defer d.system.locks.rename(paths)()
	oldPath, newPath := paths()
	if d.system.hasRenamedFolder.Load() && (d.system.isLeftBehind(d.Dir.Dir) || d.system.isLeftBehind(to.Dir.Dir)) {
		return syscall.ESTALE
	}
	node, err := d.Stat(name)
	if err != nil {
		return err
	}
	move := func() error { return d.Dir.Dir.Rename(name, newName, to.Dir.Dir) }

	// A file that was just written needs no upload under its old name. rclone drops that of the file it replaces.
	if node.IsFile() {
		if upload, isPostponed := postponeUpload(oldPath); isPostponed {
			defer schedule(upload, time.Duration(d.VFS().Opt.WriteBack))
			return move()
		}
	}
	if err := finishUploads(ctx, oldPath, newPath); err != nil {
		return err
	}
	if node.IsDir() {
		// An open file that is new has all of its data in the cache.
		hasObject := func(file *vfs.File) bool { return isAtOrBelow(file.Path(), oldPath) && file.DirEntry() != nil }
		if d.system.hasWriter(hasObject) {
			return syscall.EBUSY
		}
		d.system.hasRenamedFolder.Store(true)
	}
	return move()
}
