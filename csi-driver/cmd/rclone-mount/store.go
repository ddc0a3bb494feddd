// Access to the store for the checks before the mount.

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/fspath"
	"github.com/rclone/rclone/fs/hash"
	"github.com/rclone/rclone/fs/operations"
	"github.com/rclone/rclone/lib/encoder"
	"golang.org/x/sync/errgroup"

	"mountwarden.invalid/csi-driver/internal/vfscache"
)

// parallelism is the number of concurrent requests.
const parallelism = 16

const connectTimeout = 15 * time.Second

var errNoFolder = errors.New("the server has no such folder; check the endpoint and the path, or make the folder")

type store struct {
	ctx    context.Context
	remote fs.Fs
}

// impatient sets short timeouts, so that a store that is down fails early and with its own error.
func impatient(ctx context.Context) context.Context {
	ctx, settings := fs.AddConfig(ctx)
	settings.LowLevelRetries, settings.ConnectTimeout, settings.Timeout = 2, fs.Duration(connectTimeout), fs.Duration(20*time.Second)
	return ctx
}

// openStore makes a request. rclone mounts without any, so with a wrong key a pod would start and get only
// EIO.
func openStore(ctx context.Context, path string) (store, error) {
	parsed, err := fspath.Parse(path)
	if err != nil {
		return store{}, err
	}
	// With markers, an empty folder would look like a missing bucket.
	remote, err := fs.NewFs(ctx, parsed.ConfigString+",directory_markers=false:"+parsed.Path)
	switch {
	case err != nil:
	case remote.Features().BucketBased:
		// Listing an empty prefix costs one request, however large the bucket is.
		_, err = remote.List(ctx, ".mountwarden-check")
	default:
		if _, err = remote.List(ctx, ""); errors.Is(err, fs.ErrorDirNotFound) {
			return store{ctx, remote}, errNoFolder
		}
	}
	if err != nil {
		return store{}, fmt.Errorf("check the endpoint, the bucket and the keys: %w", err)
	}
	return store{ctx, remote}, nil
}

func (s store) Stat(names []string) (map[string]vfscache.Object, error) {
	var lock sync.Mutex
	objects := map[string]vfscache.Object{}
	err := forEach(names, func(name string) error {
		object, err := s.remote.NewObject(s.ctx, encoder.OS.ToStandardPath(name))
		var found vfscache.Object
		switch {
		case errors.Is(err, fs.ErrorObjectNotFound):
			return nil
		case errors.Is(err, fs.ErrorIsDir) || errors.Is(err, fs.ErrorNotAFile):
			// No file began as a folder.
			found, err = vfscache.Object{Size: -1}, nil
		case err == nil:
			found, err = describe(s.ctx, object)
		}
		lock.Lock()
		defer lock.Unlock()
		objects[name] = found
		return err
	})
	return objects, err
}

func describe(ctx context.Context, object fs.Object) (vfscache.Object, error) {
	sum, hashErr := object.Hash(ctx, object.Fs().Hashes().GetOne())
	if errors.Is(hashErr, hash.ErrUnsupported) {
		hashErr = nil
	}
	metadata, err := fs.GetMetadata(ctx, object)
	uploaded, _ := time.Parse(time.RFC3339Nano, metadata["btime"])
	return vfscache.Object{Size: object.Size(), ModTime: object.ModTime(ctx), Uploaded: uploaded, Hash: sum}, errors.Join(hashErr, err)
}

func (s store) Download(name string, to io.Writer) error {
	object, err := s.remote.NewObject(s.ctx, encoder.OS.ToStandardPath(name))
	if err != nil {
		return err
	}
	data, err := operations.Open(s.ctx, object)
	if err != nil {
		return err
	}
	defer data.Close()
	_, err = io.Copy(to, data)
	return err
}

// forEach calls do in parallel. It starts no new call after a failure.
func forEach[T any](items []T, do func(T) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(parallelism)
	for _, item := range items {
		if failed.Err() == nil {
			group.Go(func() error { return do(item) })
		}
	}
	return group.Wait()
}
