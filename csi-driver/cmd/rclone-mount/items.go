// rclone's cache items. An item is rclone's state for one cached file, and all handles of that file share it.

package main

import (
	"context"
	"errors"
	"io"

	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/operations"
	"github.com/rclone/rclone/lib/ranges"
	"github.com/rclone/rclone/vfs"
	rclonecache "github.com/rclone/rclone/vfs/vfscache"
)

var errObjectChanged = errors.New("the object has changed")

// itemsOf returns nil if there is no cache.
func itemsOf(tree *vfs.VFS) *rclonecache.Cache {
	return *privateField[*rclonecache.Cache](tree, "cache")
}

func download(object fs.Object, part ranges.Range, item *rclonecache.Item) error {
	data, err := operations.Open(context.Background(), object, &fs.RangeOption{Start: part.Pos, End: part.End() - 1})
	if err != nil {
		return err
	}
	defer data.Close()
	_, err = io.CopyN(io.NewOffsetWriter(holeWriter{item}, part.Pos), data, part.Size)
	return err
}

// holeWriter writes only the bytes that the item lacks.
type holeWriter struct{ item *rclonecache.Item }

func (h holeWriter) WriteAt(data []byte, offset int64) (int, error) {
	written, _, err := h.item.WriteAtNoOverwrite(data, offset)
	return written, err
}
