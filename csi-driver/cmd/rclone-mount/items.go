// rclone's cache items: its state for each cached file, which all handles of that file share.

package main

import (
	"context"
	"errors"
	"io"
	"path"
	"reflect"

	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/operations"
	"github.com/rclone/rclone/lib/encoder"
	"github.com/rclone/rclone/lib/ranges"
	"github.com/rclone/rclone/vfs"
	rclonecache "github.com/rclone/rclone/vfs/vfscache"

	"mountwarden.invalid/csi-driver/internal/vfscache"
)

var errObjectChanged = errors.New("the object has changed")

// itemsOf is nil without a cache. rclone exports the type and its methods, but not the field.
func itemsOf(tree *vfs.VFS) *rclonecache.Cache {
	return (*rclonecache.Cache)(reflect.ValueOf(tree).Elem().FieldByName("cache").UnsafePointer())
}

func (s *fileSystem) inCache(name string) string {
	return path.Join(cacheRoot(s.VFS.Fs()), encoder.OS.FromStandardPath(name))
}

// openItems readies the handles of a file for a change of its name. It is false if there are none.
func (s *fileSystem) openItems(name string) (isOpen bool, err error) {
	for _, h := range s.findHandles(func(h *handle) bool { return h.item.GetName() == name }) {
		isOpen, err = true, errors.Join(err, h.openItem())
	}
	return isOpen, forCaller(err)
}

// detach gives an open item a name that no file has. Its close would otherwise save its note over that
// of the next file with its name.
func (s *fileSystem) detach(name string) (detached string, err error) {
	detached = vfscache.DetachedName()
	return detached, s.items.Rename(name, detached, nil)
}

// forget leaves an item to the handles that have it.
func (s *fileSystem) forget(name string) error {
	detached, err := s.detach(name)
	if err != nil {
		return err
	}
	return cache().Remove(s.inCache(detached))
}

func (s *fileSystem) setAside(name string, why vfscache.Reason) error {
	if err := cache().SetAside(s.inCache(name), why); err != nil {
		return err
	}
	return s.forget(name)
}

// downloadRest fills the holes of an item from the object that it began as.
func (s *fileSystem) downloadRest(item *rclonecache.Item) error {
	size, err := item.GetSize()
	missing := func() ranges.Range { return item.FindMissing(ranges.Range{Size: size}) }
	if err != nil || missing().IsEmpty() || !item.WrittenBack() {
		return err
	}
	object, err := s.unchangedObject(item.GetName())
	if err != nil {
		return err
	}
	for size = min(size, object.Size()); !missing().IsEmpty(); {
		if err := download(object, missing(), item); err != nil {
			return err
		}
	}
	_, err = s.unchangedObject(item.GetName())
	return err
}

func (s *fileSystem) unchangedObject(name string) (fs.Object, error) {
	ctx := context.Background()
	object, err := s.VFS.Fs().NewObject(ctx, name)
	if errors.Is(err, fs.ErrorObjectNotFound) {
		return nil, errObjectChanged
	} else if err != nil {
		return nil, err
	}
	found, err := describe(ctx, object)
	if err == nil && !cache().BeganAs(s.inCache(name), found) {
		err = errObjectChanged
	}
	return object, err
}

func download(object fs.Object, part ranges.Range, item *rclonecache.Item) error {
	data, err := operations.Open(context.Background(), object, &fs.RangeOption{Start: part.Pos, End: part.End() - 1})
	if err != nil {
		return err
	}
	defer data.Close()
	_, err = io.CopyN(io.NewOffsetWriter(holes{item}, part.Pos), data, part.Size)
	return err
}

// holes takes only the bytes that the item lacks.
type holes struct{ item *rclonecache.Item }

func (h holes) WriteAt(data []byte, offset int64) (int, error) {
	written, _, err := h.item.WriteAtNoOverwrite(data, offset)
	return written, err
}
