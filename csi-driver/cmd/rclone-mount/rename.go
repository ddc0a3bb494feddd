// The parts of a rename that need no FUSE node.

package main

import (
	"context"
	"syscall"
	"time"

	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/operations"
	"github.com/rclone/rclone/fs/walk"
	"github.com/rclone/rclone/vfs"
)

// The kernel reports a close only after close() has returned, so a rename can arrive first. It waits this
// long.
const closeTime = 2 * time.Second

var renameErrors = map[error]syscall.Errno{
	vfs.ENOENT: syscall.ENOENT, fs.ErrorObjectNotFound: syscall.ENOENT, fs.ErrorDirNotFound: syscall.ENOENT,
	vfs.EEXIST: syscall.EEXIST, fs.ErrorDirExists: syscall.EEXIST,
	vfs.EPERM: syscall.EPERM, fs.ErrorPermissionDenied: syscall.EPERM,
	vfs.ENOTEMPTY: syscall.ENOTEMPTY, fs.ErrorDirectoryNotEmpty: syscall.ENOTEMPTY,
	vfs.EROFS: syscall.EROFS, fs.ErrorIsDir: syscall.EISDIR,
}

// moveFolder replaces rclone's own loop, which hangs once the store has refused a few objects.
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
