// The file system: rclone's own FUSE nodes, with the calls that change files wrapped so that a rename knows of them.

package main

import (
	"context"
	"path"
	"sync"
	"sync/atomic"
	"syscall"

	"bazil.org/fuse"
	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/cmd/mount"
	"github.com/rclone/rclone/cmd/mountlib"
	"github.com/rclone/rclone/lib/encoder"
	"github.com/rclone/rclone/vfs"
)

type fileSystem struct {
	*mount.FS
	server *fusefs.Server
	locks  *pathLocks
	// Of *handle: those that may write.
	writers sync.Map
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
	return &fileSystem{FS: mount.NewFS(tree, options), server: server, locks: newPathLocks()}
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

func (s *fileSystem) hasWriter(matches func(*vfs.File) bool) bool {
	for writer := range s.writers.Range {
		if matches(writer.(*handle).file.File.File) {
			return true
		}
	}
	return false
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
	_, err := d.add(request.Name, func() (fusefs.Node, error) { return nil, d.Dir.Remove(ctx, request) })
	return err
}

func (f file) Open(ctx context.Context, request *fuse.OpenRequest, reply *fuse.OpenResponse) (fusefs.Handle, error) {
	unlock, err := f.system.change(f.File.File, "")
	if err != nil {
		return nil, err
	}
	defer unlock()
	opened, err := f.File.Open(ctx, request, reply)
	if err != nil {
		return nil, forCaller(err)
	}
	return f.track(opened, !request.Flags.IsReadOnly()), nil
}

func (f file) inCache() string {
	return path.Join(cacheRoot(f.Fs()), encoder.OS.FromStandardPath(f.CachePath()))
}

func (f file) track(inner fusefs.Handle, mayWrite bool) *handle {
	opened := &handle{FileHandle: inner.(*mount.FileHandle), file: f, mayWrite: mayWrite}
	if mayWrite {
		f.system.writers.Store(opened, true)
	}
	return opened
}

func (f file) Setattr(ctx context.Context, request *fuse.SetattrRequest, reply *fuse.SetattrResponse) error {
	isThis := func(other *vfs.File) bool { return other == f.File.File }
	defer f.system.locks.use(f.Path)()
	if f.system.hasRenamedFolder.Load() && !f.system.hasWriter(isThis) && f.system.isLeftBehind(f.File.File) {
		return syscall.ESTALE
	}
	err := f.File.Setattr(ctx, request, reply)
	// rclone saves a new time just as it saves a close.
	if (request.Valid.Mtime() || request.Valid.MtimeNow()) && f.system.hasWriter(isThis) {
		cache().MarkOpen(f.inCache())
	}
	return forCaller(err)
}

