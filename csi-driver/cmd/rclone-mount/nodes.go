// The file system: rclone's own FUSE nodes, with the calls that change files wrapped so that a rename knows of them.

package main

import (
	"context"
	"errors"
	"io"
	"os"
	"path"
	"sync"
	"sync/atomic"
	"syscall"

	"bazil.org/fuse"
	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/cmd/mountlib"
	"github.com/rclone/rclone/vfs"
	rclonecache "github.com/rclone/rclone/vfs/vfscache"
)

type fileSystem struct {
	*mount.FS
	server *fusefs.Server
	locks  *pathLocks
	items  *rclonecache.Cache
	// Of *handle.
	handles sync.Map
	// Only then can the kernel hold a node that rclone has forgotten under its old path.
	hasRenamedFolder atomic.Bool
}

// Both are values, so that the server finds one node for each of rclone's.
type (
	folder struct {
		*mount.Dir
		system *fileSystem
	}
	file struct {
		*mount.File
		system *fileSystem
	}
)

func newFileSystem(tree *vfs.VFS, options *mountlib.Options, server *fusefs.Server) *fileSystem {
	return &fileSystem{FS: mount.NewFS(tree, options), server: server, locks: newPathLocks(), items: itemsOf(tree)}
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
	return node, forCaller(err)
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

// change locks a path against renames. It fails for a node that a folder's rename has left behind, which
// would write under the old name. The kernel then looks the path up again.
func (s *fileSystem) change(node vfs.Node, name string) (unlock func(), err error) {
	unlock = s.locks.use(func() string { return path.Join(node.Path(), name) })
	if s.hasRenamedFolder.Load() && s.isLeftBehind(node) {
		unlock()
		return nil, syscall.ESTALE
	}
	return unlock, nil
}

func (s *fileSystem) isLeftBehind(node vfs.Node) bool {
	// This also lists a moved folder again, which gives its files their new objects.
	_, err := s.VFS.Stat(node.Path())
	return err == vfs.ENOENT || hasOtherObject(node)
}

func hasOtherObject(node vfs.Node) bool {
	file, isFile := node.(*vfs.File)
	return isFile && file.DirEntry() != nil && file.DirEntry().Remote() != file.CachePath()
}

func (d folder) Lookup(ctx context.Context, request *fuse.LookupRequest, reply *fuse.LookupResponse) (fusefs.Node, error) {
	return d.system.wrap(d.Dir.Lookup(ctx, request, reply))
}

// add makes an entry of the folder.
func (d folder) add(name string, make func() (fusefs.Node, error)) (fusefs.Node, error) {
	unlock, err := d.system.change(d.Dir.Dir, name)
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
	return d.add(request.NewName, func() (fusefs.Node, error) { return d.Dir.Symlink(ctx, request) })
}

func (d folder) Create(ctx context.Context, request *fuse.CreateRequest, reply *fuse.CreateResponse) (node fusefs.Node, opened fusefs.Handle, err error) {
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

func (f file) Open(ctx context.Context, request *fuse.OpenRequest, reply *fuse.OpenResponse) (fusefs.Handle, error) {
	unlock, err := f.system.change(f.File.File, "")
	if err != nil {
		return nil, err
	}
	defer unlock()
	mayWrite := !request.Flags.IsReadOnly()
	if mayWrite && f.system.items != nil && f.system.items.InUse(f.CachePath()) {
		if err := f.forgetStaleItem(); err != nil {
			return nil, forCaller(err)
		}
	}
	opened, err := f.File.Open(ctx, request, reply)
	if err != nil {
		return nil, forCaller(err)
	}
	return f.track(opened, mayWrite), nil
}

// forgetStaleItem keeps a writer from sharing an item with readers of an object that has changed since.
func (f file) forgetStaleItem() error {
	item := f.system.items.Item(f.CachePath())
	if item.IsDirty() {
		return nil
	}
	// An open is where rclone compares the two, and drops the item's data.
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

func (f file) Setattr(ctx context.Context, request *fuse.SetattrRequest, reply *fuse.SetattrResponse) error {
	defer f.system.locks.use(f.Path)()
	writers := f.system.writers(func(other *vfs.File) bool { return other == f.File.File })
	if f.system.hasRenamedFolder.Load() && len(writers) == 0 && f.system.isLeftBehind(f.File.File) {
		return syscall.ESTALE
	}
	// An open with O_TRUNC comes here. If the cache fills up, the file must not replace its object.
	if request.Valid.Size() && request.Size == 0 && f.DirEntry() != nil && len(writers) == 1 {
		if err := cache().ReserveSetAside(); err != nil {
			return forCaller(err)
		}
		writers[0].replacesObject.Store(true)
	}
	err := f.File.Setattr(ctx, request, reply)
	// rclone saves a new time just as it saves a close.
	if (request.Valid.Mtime() || request.Valid.MtimeNow()) && len(writers) > 0 {
		cache().MarkOpen(f.system.inCache(f.CachePath()))
	}
	return forCaller(err)
}
