// Replacing a file on a WebDAV or SFTP server in one step, as a bucket does.
//
// rclone alone writes a WebDAV file in place, and deletes it if the upload fails. On both kinds of server it
// also deletes a file before it renames another over it.

package main

import (
	"context"
	"errors"
	"regexp"
	"slices"

	"github.com/rclone/rclone/fs"
)

// An upload has this suffix, after a hash, until it is complete.
const partialSuffix = ".mountwarden"

var partialName = regexp.MustCompile(`\.[0-9a-f]{8}` + regexp.QuoteMeta(partialSuffix) + `$`)

// fileServer wraps a remote that has real folders, and renames.
type fileServer struct {
	fs.Fs
}

func newFileServer(ctx context.Context, remote fs.Fs) fileServer {
	fs.GetConfig(ctx).PartialSuffix = partialSuffix
	features := remote.Features()
	features.PartialUploads = true
	move, moveWhole := features.Move, features.DirMove
	features.Move = func(ctx context.Context, object fs.Object, to string) (fs.Object, error) {
		// WebDAV would delete a folder that another client has made under that name.
		if _, err := remote.NewObject(ctx, to); err != nil && !errors.Is(err, fs.ErrorObjectNotFound) {
			return nil, err
		}
		return move(ctx, object, to)
	}
	features.DirMove = func(ctx context.Context, mounted fs.Fs, from, to string) error {
		err := moveWhole(ctx, remote, from, to)
		if errors.Is(err, fs.ErrorDirExists) {
			if err = mounted.Rmdir(ctx, to); err == nil {
				err = moveWhole(ctx, remote, from, to)
			}
		}
		return err
	}
	return fileServer{remote}
}

func isPartial(entry fs.DirEntry) bool {
	_, isObject := entry.(fs.Object)
	return isObject && partialName.MatchString(entry.Remote())
}

// List hides the uploads that are under way, or were cut short.
func (s fileServer) List(ctx context.Context, folder string) (fs.DirEntries, error) {
	entries, err := s.Fs.List(ctx, folder)
	return slices.DeleteFunc(entries, isPartial), err
}

// Rmdir also removes a folder that holds only what List hides.
func (s fileServer) Rmdir(ctx context.Context, folder string) error {
	entries, err := s.Fs.List(ctx, folder)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return !isPartial(entry) }) {
		return fs.ErrorDirectoryNotEmpty
	}
	if err := entries.ForObjectError(func(partial fs.Object) error { return partial.Remove(ctx) }); err != nil {
		return err
	}
	return s.Fs.Rmdir(ctx, folder)
}
