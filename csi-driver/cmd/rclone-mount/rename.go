// A rename moves all that it names, or fails.
//
// rclone moves the objects first, and then what is in its cache. An upload that ends in between stays under
// the old name, and one that ends later replaces what was moved. And the files of a moved folder lose their
// objects, so that an open one would be uploaded with zeros for what was never downloaded.

package main

import (
	"cmp"
	"context"
	"errors"
	"path"
	"syscall"
	"time"

	"bazil.org/fuse"
	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/operations"
	"github.com/rclone/rclone/fs/walk"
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
	defer d.system.locks.exclude(paths)()
	oldPath, newPath := paths()
	if d.system.hasRenamedFolder.Load() && (d.system.isLeftBehind(d.Dir.Dir) || d.system.isLeftBehind(to.Dir.Dir)) {
		return syscall.ESTALE
	}
	node, err := d.Stat(name)
	if err != nil {
		return err
	}
	if oldPath == newPath {
		return nil
	}
	if node.IsFile() {
		return d.renameFile(ctx, name, to, newName)
	}
	if err := finishUploads(ctx, oldPath, newPath); err != nil {
		return err
	}
	// An open file that is new has all of its data in the cache.
	hasObject := func(file *vfs.File) bool { return isAtOrBelow(file.Path(), oldPath) && file.DirEntry() != nil }
	if len(d.system.writers(hasObject)) > 0 {
		return syscall.EBUSY
	}
	d.system.hasRenamedFolder.Store(true)
	return d.Dir.Dir.Rename(name, newName, to.Dir.Dir)
}

func (d folder) renameFile(ctx context.Context, name string, to folder, newName string) error {
	system, oldPath, newPath := d.system, path.Join(d.Path(), name), path.Join(to.Path(), newName)
	isOpen, err := system.openItems(oldPath)
	replacesOpenFile, otherErr := system.openItems(newPath)
	if err = cmp.Or(err, otherErr); err != nil {
		return err
	}
	// A file that was just written needs no upload under its old name. rclone drops that of the file it replaces.
	if upload, isPostponed := postponeUpload(oldPath); isPostponed {
		defer schedule(upload, time.Duration(d.VFS().Opt.WriteBack))
	} else if err := finishUploads(ctx, oldPath, newPath); err != nil {
		return err
	}
	move := func() error {
		err := d.Dir.Dir.Rename(name, newName, to.Dir.Dir)
		if err != nil {
			// rclone has already given the node its new name.
			d.Dir.Dir.Rename(name, name, d.Dir.Dir)
		} else if isOpen {
			system.noteNewObject(newPath)
		}
		return err
	}
	if replacesOpenFile {
		return to.replaceOpenFile(newName, move)
	}
	return move()
}

// replaceOpenFile leaves the file to its handles, unless move fails.
func (d folder) replaceOpenFile(name string, move func() error) error {
	system, itemName := d.system, path.Join(d.Path(), name)
	var object fs.Object
	if node, err := d.Stat(name); err == nil {
		object, _ = node.DirEntry().(fs.Object)
	}
	detached, err := system.detach(itemName)
	if upload, isPostponed := postponeUpload(detached); isPostponed {
		defer schedule(upload, 0)
	}
	if err == nil {
		err = move()
	}
	if err != nil {
		return errors.Join(err, system.items.Rename(detached, itemName, object))
	}
	return cache().Remove(system.inCache(detached))
}

// noteNewObject keeps the copy that a rename made from passing for another node's write.
func (s *fileSystem) noteNewObject(name string) {
	if modified, _ := s.items.Item(name).GetModTime(); !modified.IsZero() {
		s.items.SetModTime(name, modified)
	}
	if len(s.writers(func(file *vfs.File) bool { return file.CachePath() == name })) > 0 {
		cache().MarkOpen(s.inCache(name))
	}
}

// moveFolder stands in for rclone's own loop, which waits for ever once the store has refused a few objects.
func moveFolder(ctx context.Context, remote fs.Fs, from, to string) error {
	tree, err := walk.NewDirTree(ctx, remote, from, true, -1)
	if err != nil {
		return err
	}
	folders := tree.Dirs()
	var objects []fs.Object
	for _, folder := range folders {
		if err := remote.Mkdir(ctx, to+folder[len(from):]); err != nil {
			return err
		}
		tree[folder].ForObject(func(object fs.Object) { objects = append(objects, object) })
	}
	err = forEach(objects, func(object fs.Object) error {
		_, err := operations.Move(ctx, remote, nil, to+object.Remote()[len(from):], object)
		return err
	})
	for i := len(folders) - 1; i >= 0 && err == nil; i-- {
		err = remote.Rmdir(ctx, folders[i])
	}
	return err
}
