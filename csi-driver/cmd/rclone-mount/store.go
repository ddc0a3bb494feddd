// Access to the store for the checks before the mount.

package main

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/fspath"
	"github.com/rclone/rclone/fs/operations"
	"github.com/rclone/rclone/lib/encoder"
	"golang.org/x/sync/errgroup"

	"mountwarden.invalid/csi-driver/internal/vfscache"
)

// parallelism is the number of concurrent requests.
const parallelism = 16

type store struct {
	ctx    context.Context
	remote fs.Fs
}

// openStore makes one request. rclone mounts without any, so with a wrong key a pod would start and get only
// EIO.
func openStore(ctx context.Context, path string) (store, error) {
	// With short timeouts, a store that is down fails the start early and with its own error.
	ctx, settings := fs.AddConfig(ctx)
	settings.LowLevelRetries, settings.ConnectTimeout, settings.Timeout = 2, fs.Duration(15*time.Second), fs.Duration(20*time.Second)
	parsed, err := fspath.Parse(path)
	if err != nil {
		return store{}, err
	}
	// With markers, an empty folder would look like a missing bucket.
	remote, err := fs.NewFs(ctx, parsed.ConfigString+",directory_markers=false:"+parsed.Path)
	if err == nil {
		// Listing an empty prefix costs one request, however large the bucket is.
		_, err = remote.List(ctx, ".mountwarden-check")
	}
	return store{ctx, remote}, err
}

func (s store) Stat(names []string) (map[string]vfscache.Object, error) {
	var lock sync.Mutex
	objects := map[string]vfscache.Object{}
	err := forEach(names, func(name string) error {
		object, err := s.remote.NewObject(s.ctx, encoder.OS.ToStandardPath(name))
		if errors.Is(err, fs.ErrorObjectNotFound) {
			return nil
		} else if err != nil {
			return err
		}
		found, err := describe(s.ctx, object)
		lock.Lock()
		defer lock.Unlock()
		objects[name] = found
		return err
	})
	return objects, err
}

func describe(ctx context.Context, object fs.Object) (vfscache.Object, error) {
	hash, hashErr := object.Hash(ctx, object.Fs().Hashes().GetOne())
	metadata, err := fs.GetMetadata(ctx, object)
	uploaded, _ := time.Parse(time.RFC3339Nano, metadata["btime"])
	return vfscache.Object{Size: object.Size(), ModTime: object.ModTime(ctx), Uploaded: uploaded, Hash: hash}, errors.Join(hashErr, err)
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
