package main

import (
	"cmp"
	"context"
	"errors"
	"path"
	"strings"
	"syscall"
	"time"

	"bazil.org/fuse"
	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/vfs"
	"github.com/rclone/rclone/vfs/vfscache/writeback"
)

// folder wraps an rclone node. It is a value type, so that two wrappers of the same node compare equal.
type folder struct {
	*mount.Dir
	system *fileSystem
}

func (d folder) Lookup(ctx context.Context, request *fuse.LookupRequest, reply *fuse.LookupResponse) (fusefs.Node, error) {
	return d.system.wrap(d.Dir.Lookup(ctx, request, reply))
}

// add creates an entry in the folder.
func (d folder) add(name string, make func() (fusefs.Node, error)) (fusefs.Node, error) {
	unlock, err := d.system.lockForChange(d.Dir.Dir, name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	return d.system.wrap(make())
}

func (d folder) Mkdir(ctx context.Context, request *fuse.MkdirRequest) (fusefs.Node, error) {
	return d.add(request.Name, func() (fusefs.Node, error) { return d.Dir.Mkdir(ctx, request) })
}

func (d folder) Mknod(ctx context.Context, request *fuse.MknodRequest) (fusefs.Node, error) {
	return d.add(request.Name, func() (fusefs.Node, error) { return d.Dir.Mknod(ctx, request) })
}

func (d folder) Symlink(ctx context.Context, request *fuse.SymlinkRequest) (fusefs.Node, error) {
	// rclone would store a backslash as a slash.
	if strings.Contains(request.Target, `\`) {
		return nil, syscall.EINVAL
	}
	return d.add(request.NewName, func() (fusefs.Node, error) {
		node, err := d.Dir.Symlink(ctx, request)
		if errors.Is(err, vfs.EROFS) {
			return nil, syscall.EROFS
		} else if link, isMade := node.(*mount.File); isMade {
			// A look-up must find this very node.
			link.SetSys(node)
		}
		return node, err
	})
}

func (d folder) Create(ctx context.Context, request *fuse.CreateRequest, reply *fuse.CreateResponse) (node fusefs.Node, opened fusefs.Handle, err error) {
	if d.wouldBeLink(request.Name) {
		return nil, nil, syscall.EINVAL
	}
	// rclone leaves the library's default of a minute, which would hide another node's change for as long.
	reply.EntryValid = d.system.entryTime
	node, err = d.add(request.Name, func() (fusefs.Node, error) {
		inner, innerHandle, err := d.Dir.Create(ctx, request, reply)
		if err == nil {
			opened = file{inner.(*mount.File), d.system}.track(innerHandle, true)
		}
		return inner, err
	})
	return node, opened, err
}

func (d folder) Remove(ctx context.Context, request *fuse.RemoveRequest) error {
	_, err := d.add(request.Name, func() (fusefs.Node, error) {
		name := path.Join(d.Path(), request.Name)
		isOpen, err := d.system.openItems(name)
		if isOpen && err == nil {
			err = d.system.forget(name)
		}
		if err != nil {
			return nil, err
		}
		return nil, d.Dir.Remove(ctx, request)
	})
	return err
}

// Rename moves everything or fails.
//
// rclone moves the objects first, and its cache second. An upload that finishes in between stays under the
// old name. An upload that finishes later replaces the moved object. The files of a moved folder also lose
// their objects, so an open file would be uploaded with zeros in the parts that were never downloaded.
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
	defer d.system.locks.lockExclusive(paths)()
	oldPath, newPath := paths()
	if d.system.hasRenamedFolder.Load() && (d.system.isStale(d.Dir.Dir) || d.system.isStale(to.Dir.Dir)) {
		return syscall.ESTALE
	}
	node, err := d.Stat(name)
	if err != nil {
		return err
	}
	if oldPath == newPath {
		return nil
	}
	if file, isFile := node.(*vfs.File); isFile {
		return d.renameFile(ctx, file, to, newName)
	}
	if err := finishUploads(ctx, oldPath, newPath); err != nil {
		return err
	}
	// A new file has all of its data in the cache, so it may stay open.
	hasObject := func(file *vfs.File) bool { return isAtOrBelow(file.Path(), oldPath) && file.DirEntry() != nil }
	if len(d.system.writers(hasObject)) > 0 {
		return syscall.EBUSY
	}
	d.system.hasRenamedFolder.Store(true)
	return d.Dir.Dir.Rename(name, newName, to.Dir.Dir)
}

func (d folder) renameFile(ctx context.Context, file *vfs.File, to folder, newName string) error {
	// A link is stored under its name and a suffix. So the file that it replaces may have another stored name.
	system, name, oldPath, newPath := d.system, file.Name(), file.CachePath(), path.Join(to.Path(), newName)
	if file.IsSymlink() {
		newPath += fs.LinkSuffix
	} else if to.wouldBeLink(newName) {
		return syscall.EINVAL
	}
	replacedPath, replacedVersion := newPath, ""
	if node, _ := to.Stat(newName); node != nil && node.IsFile() {
		replacedPath, replacedVersion = node.(*vfs.File).CachePath(), system.versionOf(node.(*vfs.File))
	}
	isOpen, err := system.openItems(oldPath)
	replacesOpenFile, otherErr := system.openItems(replacedPath)
	if err = cmp.Or(err, otherErr); err != nil {
		return err
	}
	// A new file needs no upload under its old name, and rclone cancels the replaced file's upload. A stored
	// file is uploaded first, or its old content would show under the new name.
	var upload writeback.QueueInfo
	var isPostponed bool
	if file.DirEntry() == nil {
		upload, isPostponed = postponeUpload(oldPath)
	}
	if isPostponed {
		defer schedule(upload, time.Duration(d.VFS().Opt.WriteBack))
	} else if err := finishUploads(ctx, oldPath, replacedPath); err != nil {
		return err
	}
	move := func() error {
		err := system.remote.whileReplacing(newPath, func() error { return d.Dir.Dir.Rename(name, newName, to.Dir.Dir) })
		if err != nil {
			// rclone has already given the node its new name.
			d.Dir.Dir.Rename(name, name, d.Dir.Dir)
			return err
		}
		if file.DirEntry() == nil {
			cache().MarkReplaces(system.inCache(newPath), replacedVersion)
		}
		if isOpen {
			system.recordNewObject(newPath)
		}
		return nil
	}
	if replacesOpenFile {
		err = to.replaceOpenFile(newName, move)
	} else {
		err = move()
	}
	if err == nil && replacedPath != newPath {
		return system.removeStored(replacedPath)
	}
	return err
}

// wouldBeLink reports whether rclone would take a file of this name for a symbolic link.
func (d folder) wouldBeLink(name string) bool {
	return d.VFS().Opt.Links && strings.HasSuffix(name, fs.LinkSuffix)
}

// replaceOpenFile detaches the replaced file, so that its handles keep working. It undoes that if move fails.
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
