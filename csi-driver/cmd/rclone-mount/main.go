// Command rclone-mount is `rclone mount` for the shipped stores, built from rclone's own packages and with all of
// its flags. It also makes and removes the folders of claims.
//
// It adds three protections against damaged objects. It checks the cache after a crash. It syncs pending
// files to disk. It keeps renames and uploads from racing.
package main

import (
	"context"
	"fmt"
	"log"
	"math"
	"path/filepath"
	"time"

	"bazil.org/fuse"
	fusefs "bazil.org/fuse/fs"
	"github.com/rclone/rclone/cmd"
	"github.com/rclone/rclone/cmd/mountlib"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/config"
	"github.com/rclone/rclone/fs/fshttp"
	"github.com/rclone/rclone/lib/encoder"
	"github.com/rclone/rclone/vfs"
	"github.com/rclone/rclone/vfs/vfscommon"
	"github.com/spf13/cobra"

	"mountwarden.invalid/csi-driver/internal/remote"
	"mountwarden.invalid/csi-driver/internal/vfscache"
)

// Most files are uploaded within this interval, and so are never synced.
const syncInterval = 5 * time.Second

func main() {
	// Importing rclone's mount package has registered rclone's own command.
	cmd.Root.RemoveCommand(cmd.Root.Commands()...)
	var loader *loader
	command := mountlib.NewMountCommand("mount", false, func(tree *vfs.VFS, target string, options *mountlib.Options) (<-chan error, func() error, error) {
		if err := loader.finish(tree); err != nil {
			return nil, nil, fmt.Errorf("cannot resume the pending uploads: %w", err)
		}
		return serve(tree, loader, target, options)
	})
	command.PreRun = func(command *cobra.Command, args []string) {
		cmd.CheckArgs(2, 2, command, args)
		// rclone repeats a clean-up at twice this interval, so with 0 it would spin.
		vfscommon.Opt.DirCacheTime = max(vfscommon.Opt.DirCacheTime, fs.Duration(time.Second))
		var err error
		if loader, err = prepare(args[0]); err != nil {
			fs.Fatal(nil, err.Error())
		}
	}
	cmd.Root.AddCommand(
		folderCommand("mkdir", "Make a folder, or check a bucket.", makeFolder),
		folderCommand("purge", "Remove a folder and all that is in it.", purge))
	cmd.Main()
}

func prepare(path string) (*loader, error) {
	ctx := context.Background()
	if err := applySecrets(remote.Name(path)); err != nil {
		return nil, err
	}
	store, err := openStore(impatient(ctx), path)
	if err != nil {
		return nil, fmt.Errorf("cannot list %s; %w", path, err)
	}
	// Azure's remotes share one transport, which would keep the short timeouts.
	fshttp.ResetTransport()
	loader, err := newLoader(ctx, path)
	if err != nil {
		return nil, err
	}
	if err := cache().Recover(store, cacheRoot(loader)); err != nil {
		return nil, fmt.Errorf("cannot check the pending uploads: %w", err)
	}
	return loader, nil
}

func cache() vfscache.Cache {
	return vfscache.Cache(config.GetCacheDir())
}

// cacheRoot is the remote's folder in the cache.
func cacheRoot(remote fs.Info) string {
	return filepath.Clean(encoder.OS.FromStandardPath(remote.Name() + "/" + remote.Root()))
}

func serve(tree *vfs.VFS, remote *loader, target string, options *mountlib.Options) (<-chan error, func() error, error) {
	if err := mountlib.CheckAllowNonEmpty(target, options); err != nil {
		return nil, nil, err
	}
	chosen := []fuse.MountOption{fuse.Subtype("rclone"), fuse.FSName(options.DeviceName), fuse.MaxReadahead(uint32(options.MaxReadAhead))}
	// From 9 pending reads on, the kernel would count us as congested, and ask for one page at a time.
	chosen = append(chosen, fuse.CongestionThreshold(math.MaxUint16))
	for _, flag := range []struct {
		isSet  bool
		option fuse.MountOption
	}{
		{options.AllowOther, fuse.AllowOther()},
		{options.AsyncRead, fuse.AsyncRead()},
		{options.DefaultPermissions, fuse.DefaultPermissions()},
		{options.WritebackCache, fuse.WritebackCache()},
		{tree.Opt.ReadOnly, fuse.ReadOnly()},
	} {
		if flag.isSet {
			chosen = append(chosen, flag.option)
		}
	}
	connection, err := fuse.Mount(target, chosen...)
	if err != nil {
		return nil, nil, err
	}
	server, ended := fusefs.New(connection, nil), make(chan error, 1)
	go func() {
		defer connection.Close()
		ended <- server.Serve(newFileSystem(tree, remote, options, server))
	}()
	go syncPending()
	return ended, func() error { tree.Shutdown(); return fuse.Unmount(target) }, nil
}

func syncPending() {
	for range time.Tick(syncInterval) {
		if len(queuedUploads()) == 0 {
			continue
		}
		if err := cache().SyncClosed(); err != nil {
			log.Printf("cannot sync the pending files, so a power cut would set them aside: %v", err)
		}
	}
}
