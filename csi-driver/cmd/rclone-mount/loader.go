// Resuming the uploads that an earlier daemon left pending.
//
// rclone alone asks the store about them one at a time before it mounts. It also does not update its
// directory cache when they finish, so a file that is opened just afterwards has its old size.

package main

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/rclone/rclone/fs"
	remotes "github.com/rclone/rclone/fs/cache"
	"github.com/rclone/rclone/vfs"
	"github.com/rclone/rclone/vfs/vfscache/writeback"
)

// openLinkItself is rclone's private flag o_SYMLINK.
const openLinkItself = 0x4000_0000

// loader wraps the mounted remote. Until finish is called, it finds no object and rclone uploads nothing.
type loader struct {
	fs.Fs
	isLoaded  atomic.Bool
	transfers int
	// The names that a rename is about to replace.
	replaced sync.Map
}

func newLoader(ctx context.Context, path string) (*loader, error) {
	remote, err := fs.NewFs(ctx, path)
	if err != nil {
		return nil, err
	}
	settings := fs.GetConfig(ctx)
	l := &loader{Fs: remote, transfers: settings.Transfers}
	settings.Transfers = 0
	if features := remote.Features(); features.BucketBased {
		features.DirMove = moveFolder
	} else {
		l.Fs = newFileServer(ctx, remote)
	}
	if fs.Type(remote) == "s3" {
		l.Fs = newBucket(ctx, remote)
	} else {
		// With no read-ahead in the heap, sockets may have more. So a single reader is not limited.
		addHook(ctx, remote, newStreams(heapLimit()/2).limit)
	}
	if fs.Type(remote) == "azureblob" {
		addHook(ctx, remote, keepBlobHash)
	}
	remotes.Put(path, l)
	return l, nil
}

func (l *loader) NewObject(ctx context.Context, name string) (fs.Object, error) {
	if _, isReplaced := l.replaced.Load(name); isReplaced || !l.isLoaded.Load() {
		return nil, fs.ErrorObjectNotFound
	}
	return l.Fs.NewObject(ctx, name)
}

// Rmdir accepts that a folder of a bucket may have no marker.
func (l *loader) Rmdir(ctx context.Context, folder string) error {
	return ignoreAbsence(l.Fs.Rmdir(ctx, folder))
}

// whileReplacing hides an object from rclone, which would delete it before it knows that the rename works.
func (l *loader) whileReplacing(name string, rename func() error) error {
	if l.Features().Move != nil {
		l.replaced.Store(name, true)
		defer l.replaced.Delete(name)
	}
	return rename()
}

// finish opens and closes each pending file as an application would, and then lets the uploads begin.
func (l *loader) finish(tree *vfs.VFS) error {
	l.isLoaded.Store(true)
	pending := queuedUploads()
	err := forEach(pending, func(upload writeback.QueueInfo) error {
		name, flags := upload.Name, os.O_RDWR
		if link, isLink := strings.CutSuffix(name, fs.LinkSuffix); isLink && tree.Opt.Links {
			name, flags = link, flags|openLinkItself
		}
		handle, err := tree.OpenFile(name, flags, 0)
		// A folder in the store may hide the file. That must not prevent the mount.
		if errors.Is(err, vfs.EROFS) || errors.Is(err, vfs.ENOENT) || errors.Is(err, vfs.EPERM) {
			return nil
		} else if err != nil {
			return err
		}
		// A handle opens its cached file only when it is first used.
		_, err = handle.Seek(0, io.SeekEnd)
		return errors.Join(err, handle.Close())
	})
	if err != nil {
		return err
	}
	fs.GetConfig(context.Background()).Transfers = l.transfers
	for _, upload := range pending {
		schedule(upload, 0)
	}
	return nil
}
