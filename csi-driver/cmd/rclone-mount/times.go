// Modification times that cost no request. An S3 listing has only the time of an object's upload, so that is
// shown. But a file that this node has stored keeps its own time, since its users have already seen it.
//
// rclone's --use-server-modtime would also change how the cache tells versions apart, and it would then mistake its
// own uploads for another node's.

package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"bazil.org/fuse"
	"github.com/rclone/rclone/backend/s3"
	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/config/flags"
)

var showsUploadTimes = flags.BoolP("upload-times", "", false, "Show when another node's S3 object was uploaded, not its stored modification time", "")

// writtenTimes has the times of the files that this node has stored. It is nil if stored times are shown.
type writtenTimes struct {
	table *timeTable
	// The times of completed uploads in parts, by name. rclone looks each object up next.
	expected sync.Map
}

func newWrittenTimes() *writtenTimes {
	if !*showsUploadTimes {
		return nil
	}
	return &writtenTimes{table: openTimeTable(filepath.Join(string(cache()), "times"))}
}

// record passes on the error of the request that has stored the object.
func (w *writtenTimes) record(object fs.Object, modified time.Time, err error) error {
	if stored, isStored := object.(bucketObject); w != nil && isStored && err == nil {
		w.table.put(stored.versionKey(stored.isHashListed()), modified)
	}
	return err
}

func (w *writtenTimes) expect(name string, modified time.Time) {
	if w != nil {
		w.expected.Store(name, modified)
	}
}

func (w *writtenTimes) recordExpected(name string, object fs.Object, err error) error {
	if w == nil {
		return err
	}
	if modified, isExpected := w.expected.LoadAndDelete(name); isExpected {
		return w.record(object, modified.(time.Time), err)
	}
	return err
}

// uploaded drops the fraction of a second, which only listings have.
func (o bucketObject) uploaded() time.Time {
	return privateField[time.Time](o.Object, "lastModified").Truncate(time.Second)
}

// isHashListed is false for an upload in parts. Its hash is in its metadata, which a listing lacks.
func (o bucketObject) isHashListed() bool {
	return *privateField[string](o.Object, "md5") != "" && (*privateField[map[string]string](o.Object, "meta"))["md5chksum"] == ""
}

// versionKey is best made from the hash, because after a simple upload rclone only guesses the store's time.
func (o bucketObject) versionKey(byHash bool) string {
	version := fmt.Sprint(o.uploaded().Unix())
	if byHash {
		version = *privateField[string](o.Object, "md5")
	}
	return fmt.Sprint(version, " ", o.Size(), " ", o.Remote())
}

func (o bucketObject) shownTime() time.Time {
	o.bucket.fields.RLock()
	defer o.bucket.fields.RUnlock()
	if times := o.bucket.times; times != nil {
		for _, byHash := range []bool{true, false} {
			if modified, isKnown := times.table.get(o.versionKey(byHash)); isKnown {
				return modified
			}
		}
	}
	return o.uploaded()
}

// SetModTime copies the object onto itself. Beside an upload, that could bring the older content back.
func (o bucketObject) SetModTime(ctx context.Context, modified time.Time) error {
	b, name := o.bucket, o.Remote()
	defer b.uploads.lockExclusive(func() (string, string) { return name, name })()
	current, err := b.Fs.NewObject(ctx, name)
	if err == nil {
		err = current.SetModTime(ctx, modified)
	}
	if err == nil && b.times != nil {
		// The copy may have another hash.
		current, err = b.Fs.NewObject(ctx, name)
	}
	if err == nil {
		o.become(current.(*s3.Object))
	}
	return b.times.record(o, modified, err)
}

// hasUnstoredTime reports whether rclone has a time that it will store with an upload, or at the last close.
func (f file) hasUnstoredTime() bool {
	if f.system.items != nil && f.system.items.DirtyItem(f.CachePath()) != nil {
		return true
	}
	mutex := privateField[sync.RWMutex](f.File.File, "mu")
	mutex.RLock()
	defer mutex.RUnlock()
	return !privateField[time.Time](f.File.File, "pendingModTime").IsZero()
}

func (f file) Attr(ctx context.Context, attributes *fuse.Attr) error {
	object, isInBucket := f.DirEntry().(bucketObject)
	if !*showsUploadTimes || !isInBucket || f.hasUnstoredTime() {
		return f.File.Attr(ctx, attributes)
	}
	shown, size, options := object.shownTime(), uint64(f.Size()), &f.VFS().Opt
	*attributes = fuse.Attr{
		Valid: f.system.entryTime, Nlink: 1, Uid: options.UID, Gid: options.GID, Mode: f.Mode() &^ os.ModeAppend,
		Size: size, Blocks: (size + 511) / 512, Atime: shown, Mtime: shown, Ctime: shown,
	}
	return nil
}
