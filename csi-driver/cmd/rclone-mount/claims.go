// The commands that make and remove a claim's folder.

package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/rclone/rclone/cmd"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/fspath"
	"github.com/spf13/cobra"
	"google.golang.org/api/googleapi"

	"mountwarden.invalid/csi-driver/internal/remote"
)

func folderCommand(verb, summary string, run func(context.Context, remote.Name) error) *cobra.Command {
	return &cobra.Command{Use: verb + " REMOTE:PATH", Short: summary, Run: func(command *cobra.Command, args []string) {
		cmd.CheckArgs(1, 1, command, args)
		name := remote.Name(args[0]).AsFolder()
		err := applySecrets(name)
		if err == nil {
			err = run(impatient(context.Background()), name)
		}
		if err != nil {
			fs.Fatalf(nil, "cannot %s %s: %v", verb, name, err)
		}
	}}
}

// makeFolder only checks a bucket, where a prefix needs no making.
func makeFolder(ctx context.Context, name remote.Name) error {
	store, err := openStore(ctx, string(name))
	if errors.Is(err, errNoFolder) {
		return store.remote.Mkdir(ctx, "")
	}
	return err
}

// purge removes a folder and all that is in it. It succeeds if there is no such folder.
func purge(ctx context.Context, name remote.Name) error {
	parsed, err := fspath.Parse(string(name))
	if err != nil {
		return err
	}
	folder := path.Clean(parsed.Path)
	if parsed.ConfigString == "" || folder == "." || folder == "/" || slices.Contains(strings.Split(parsed.Path, "/"), "..") {
		return errors.New("it is not a folder within a store; name the claim's own folder, with no .. in it")
	}
	folder = strings.TrimPrefix(folder, "/")
	switch name.Type() {
	case "sftp":
		return sshServer{name}.purge(path.Clean(parsed.Path))
	case "webdav":
		server, err := fs.NewFs(ctx, parsed.ConfigString+":")
		if err != nil {
			return err
		}
		return purgeCollection(ctx, server, folder)
	case "s3", "gcs", "azureblob":
		bucketName, prefix, _ := strings.Cut(folder, "/")
		if prefix == "" {
			return errors.New("it is the root of a bucket; name the claim's own prefix")
		}
		// Only from above can rclone remove the prefix's own marker.
		bucket, err := fs.NewFs(ctx, parsed.ConfigString+",directory_markers=true:"+bucketName)
		if err != nil {
			return err
		}
		return purgePrefix(ctx, bucket, prefix)
	}
	return fmt.Errorf("its type %q is not one of: s3, gcs, azureblob, webdav, sftp", name.Type())
}

// purgeCollection leaves the work to the server. That may answer a partial failure with a status of success.
func purgeCollection(ctx context.Context, server fs.Fs, folder string) error {
	failure := server.Features().Purge(ctx, folder)
	_, err := server.List(ctx, folder)
	if errors.Is(err, fs.ErrorDirNotFound) {
		return nil
	}
	return errors.Join(errors.New("the server has kept the folder"), failure, err)
}

// purgePrefix deletes one page of the listing at a time. It ends with a listing that has no object.
func purgePrefix(ctx context.Context, bucket fs.Fs, prefix string) error {
	const mostListings = 5
	for range mostListings {
		var objects int
		var markerErr error
		err := bucket.Features().ListR(ctx, prefix, func(page fs.DirEntries) error {
			var found []fs.Object
			var markers []string
			page.ForObject(func(object fs.Object) { found = append(found, object) })
			page.ForDir(func(marker fs.Directory) { markers = append(markers, marker.Remote()) })
			objects += len(found)
			err := forEach(found, func(object fs.Object) error { return ignoreAbsence(object.Remove(ctx)) })
			// A store with real folders refuses to remove one before its objects.
			if failure := forEach(markers, func(marker string) error { return ignoreAbsence(bucket.Rmdir(ctx, marker)) }); failure != nil {
				markerErr = failure
			}
			return err
		})
		if err := ignoreAbsence(err); err != nil {
			return err
		}
		if objects == 0 {
			return errors.Join(markerErr, ignoreAbsence(bucket.Rmdir(ctx, prefix)))
		}
	}
	return errors.New("it still has objects; stop whatever writes to it")
}

func ignoreAbsence(err error) error {
	google, _ := errors.AsType[*googleapi.Error](err)
	if errors.Is(err, fs.ErrorDirNotFound) || errors.Is(err, fs.ErrorObjectNotFound) ||
		google != nil && google.Code == http.StatusNotFound || bloberror.HasCode(err, bloberror.BlobNotFound, bloberror.ContainerNotFound) {
		return nil
	}
	return err
}
