// Showing the time of an object's upload as its modification time. An S3 listing has that time, but the time that
// rclone stores costs a request for each file.
//
// rclone's --use-server-modtime would also change how the cache tells versions apart, and it would then mistake its
// own uploads for another node's.

package main

import (
	"context"
	"os"
	"reflect"
	"time"

	"bazil.org/fuse"
	"github.com/rclone/rclone/fs/config/flags"
)

var showsUploadTimes = flags.BoolP("upload-times", "", false, "Show when an S3 object was uploaded, not its stored modification time", "")

// uploaded uses reflection, because rclone makes a request before it tells.
func (o bucketObject) uploaded() *time.Time {
	return (*time.Time)(reflect.ValueOf(o.Object).Elem().FieldByName("lastModified").Addr().UnsafePointer())
}

// SetModTime copies the object onto itself, which counts as an upload.
func (o bucketObject) SetModTime(ctx context.Context, modified time.Time) error {
	err := o.Object.SetModTime(ctx, modified)
	if err == nil {
		*o.uploaded() = time.Now()
	}
	return err
}

func (f file) Attr(ctx context.Context, attributes *fuse.Attr) error {
	object, isInBucket := f.DirEntry().(bucketObject)
	if !*showsUploadTimes || !isInBucket || f.system.items != nil && f.system.items.DirtyItem(f.CachePath()) != nil {
		return f.File.Attr(ctx, attributes)
	}
	// Only listings have fractions of a second, and the time must not depend on how the object was found.
	uploaded, size, options := object.uploaded().Truncate(time.Second), uint64(f.Size()), &f.VFS().Opt
	*attributes = fuse.Attr{
		Valid: f.system.entryTime, Nlink: 1, Uid: options.UID, Gid: options.GID, Mode: f.Mode() &^ os.ModeAppend,
		Size: size, Blocks: (size + 511) / 512, Atime: uploaded, Mtime: uploaded, Ctime: uploaded,
	}
	return nil
}
