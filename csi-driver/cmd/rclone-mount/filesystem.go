// The file system. It wraps rclone's FUSE nodes, so that calls which change files are ordered with renames.

package main

import (
	"context"
	"errors"
	"path"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/cmd/mountlib"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/lib/encoder"
	"github.com/rclone/rclone/lib/ranges"
	"github.com/rclone/rclone/vfs"
	rclonecache "github.com/rclone/rclone/vfs/vfscache"

	"mountwarden.invalid/csi-driver/internal/vfscache"
)

type fileSystem struct {
	*mount.FS
	remote *loader
	server *fusefs.Server
	locks  *pathLocks
	items  *rclonecache.Cache
	// How long the kernel may reuse a look-up.
	entryTime time.Duration
	// A set of *handle.
	handles sync.Map
	// Only after a folder rename can the kernel hold a node that rclone no longer has under that path.
	hasRenamedFolder atomic.Bool
}

func newFileSystem(tree *vfs.VFS, remote *loader, options *mountlib.Options, server *fusefs.Server) *fileSystem {
	return &fileSystem{
		FS: mount.NewFS(tree, options), remote: remote, server: server, locks: newPathLocks(), items: itemsOf(tree),
		entryTime: time.Duration(options.AttrTimeout),
	}
}

func (s *fileSystem) Root() (fusefs.Node, error) {
	return s.wrap(s.FS.Root())
}

func (s *fileSystem) wrap(node fusefs.Node, err error) (fusefs.Node, error) {
	switch inner := node.(type) {
	case *mount.Dir:
		return folder{inner, s}, err
	case *mount.File:
		return file{inner, s}, err
	}
	return node, toErrno(err)
}

func (s *fileSystem) findHandles(matches func(*handle) bool) (found []*handle) {
	for opened := range s.handles.Range {
		if h := opened.(*handle); matches(h) {
			found = append(found, h)
		}
	}
	return found
}

func (s *fileSystem) writers(matches func(*vfs.File) bool) []*handle {
	return s.findHandles(func(h *handle) bool { return h.mayWrite && matches(h.file.File.File) })
}

// lockForChange locks a path against renames. It returns ESTALE for a node that a folder rename has made
// stale, because that node would write under the old name. The kernel then looks the path up again.
func (s *fileSystem) lockForChange(node vfs.Node, name string) (unlock func(), err error) {
	unlock = s.locks.lockShared(func() string { return path.Join(node.Path(), name) })
	if s.hasRenamedFolder.Load() && s.isStale(node) {
		unlock()
		return nil, syscall.ESTALE
	}
	return unlock, nil
}

func (s *fileSystem) isStale(node vfs.Node) bool {
	// Stat also lists a moved folder again, which gives its files their new objects.
	_, err := s.VFS.Stat(node.Path())
	return err == vfs.ENOENT || hasOtherObject(node)
}

func hasOtherObject(node vfs.Node) bool {
	file, isFile := node.(*vfs.File)
	return isFile && file.DirEntry() != nil && file.DirEntry().Remote() != file.CachePath()
}

func (s *fileSystem) inCache(name string) string {
	return path.Join(cacheRoot(s.VFS.Fs()), encoder.OS.FromStandardPath(name))
}

// openItems prepares a file's handles for a rename. isOpen is false if the file has no handles.
func (s *fileSystem) openItems(name string) (isOpen bool, err error) {
	for _, h := range s.findHandles(func(h *handle) bool { return h.item.GetName() == name }) {
		// The handle's release may have just finished.
		if failure := h.openItem(); failure != vfs.ECLOSED {
			isOpen, err = true, errors.Join(err, failure)
		}
	}
	return isOpen, toErrno(err)
}

// detach gives an open item a unique name. Otherwise its close would overwrite the metadata of the next file
// with that name.
func (s *fileSystem) detach(name string) (detached string, err error) {
	detached = vfscache.DetachedName()
	return detached, s.items.Rename(name, detached, nil)
}

// forget removes an item from the cache. Its open handles keep working.
func (s *fileSystem) forget(name string) error {
	detached, err := s.detach(name)
	if err != nil {
		return err
	}
	return cache().Remove(s.inCache(detached))
}

func (s *fileSystem) setAside(name string, reason vfscache.Reason) error {
	if err := cache().SetAside(s.inCache(name), reason); err != nil {
		return err
	}
	return s.forget(name)
}

// downloadRest fills the holes of an item from its original object.
func (s *fileSystem) downloadRest(item *rclonecache.Item) error {
	size, err := item.GetSize()
	missing := func() ranges.Range { return item.FindMissing(ranges.Range{Size: size}) }
	if err != nil || missing().IsEmpty() || !item.WrittenBack() {
		return err
	}
	object, err := s.unchangedObject(item.GetName())
	if err != nil {
		return err
	}
	for size = min(size, object.Size()); !missing().IsEmpty(); {
		if err := download(object, missing(), item); err != nil {
			return err
		}
	}
	_, err = s.unchangedObject(item.GetName())
	return err
}

func (s *fileSystem) unchangedObject(name string) (fs.Object, error) {
	ctx := context.Background()
	object, err := s.VFS.Fs().NewObject(ctx, name)
	if errors.Is(err, fs.ErrorObjectNotFound) {
		return nil, errObjectChanged
	} else if err != nil {
		return nil, err
	}
	found, err := describe(ctx, object)
	if err == nil && !cache().BeganAs(s.inCache(name), found) {
		err = errObjectChanged
	}
	return object, err
}

// versionOf returns the fingerprint of the object that a file's upload, or a rename onto it, would replace.
func (s *fileSystem) versionOf(file *vfs.File) string {
	if object, isStored := file.DirEntry().(fs.Object); isStored {
		return fs.Fingerprint(context.Background(), object, true)
	}
	return cache().Replaces(s.inCache(file.CachePath()))
}

// removeStored removes a file that no longer has a node.
func (s *fileSystem) removeStored(name string) error {
	s.items.Remove(name)
	object, err := s.remote.NewObject(context.Background(), name)
	if err == nil {
		err = object.Remove(context.Background())
	}
	return ignoreAbsence(err)
}

// recordNewObject keeps the copy that a rename made from being mistaken for another node's write.
func (s *fileSystem) recordNewObject(name string) {
	if modified, _ := s.items.Item(name).GetModTime(); !modified.IsZero() {
		s.items.SetModTime(name, modified)
	}
	if len(s.writers(func(file *vfs.File) bool { return file.CachePath() == name })) > 0 {
		cache().MarkOpen(s.inCache(name))
	}
}
