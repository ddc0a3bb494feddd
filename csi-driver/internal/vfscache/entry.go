package vfscache

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	dataFolder     = "vfs"
	metadataFolder = "vfsMeta"

	detachedPrefix = ".mountwarden-detached-"

	replacesAttribute = "user.mountwarden.replaces"
)

type extent struct {
	Pos, Size int64
}

// entry is one file of the cache.
type entry struct {
	cache Cache
	// REMOTE/ROOT/NAME, relative to both the data folder and the metadata folder.
	path string
	// Either may be nil. Metadata that is truncated or has an unknown format is nil too.
	data     fs.FileInfo
	metadata *metadata
}

func (e entry) dataFile() string     { return filepath.Join(string(e.cache), dataFolder, e.path) }
func (e entry) metadataFile() string { return filepath.Join(string(e.cache), metadataFolder, e.path) }

func (e entry) isClean() bool {
	return e.metadata != nil && !*e.metadata.Dirty
}

func (e entry) isDirty() bool {
	return e.metadata != nil && *e.metadata.Dirty
}

// isClosed reports whether the data is complete, and unchanged since rclone saved the metadata at a close.
func (e entry) isClosed() bool {
	if !e.isDirty() || e.data == nil || !e.data.ModTime().Equal(e.metadata.ModTime) || e.data.Size() != e.metadata.Size {
		return false
	}
	return e.metadata.Size == 0 || len(e.metadata.Rs) > 0 && e.metadata.Rs[0].Pos == 0 && e.metadata.Rs[0].Size >= e.metadata.Size
}

// DetachedName returns a unique name for an open file that was deleted or replaced.
func DetachedName() string {
	return detachedPrefix + rand.Text()
}

// IsDetached reports whether a path ends with a name from [DetachedName].
func IsDetached(path string) bool {
	return strings.HasPrefix(filepath.Base(path), detachedPrefix)
}

func (e entry) saveMetadata() error {
	text, err := json.Marshal(e.metadata)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(e.metadataFile()), 0o700); err != nil {
		return err
	}
	return os.WriteFile(e.metadataFile(), text, 0o600)
}

// remove deletes the data first. Leftover metadata is harmless, but leftover data would be set aside.
func (e entry) remove() error {
	if err := ignoreMissing(os.Remove(e.dataFile())); err != nil {
		return err
	}
	return ignoreMissing(os.Remove(e.metadataFile()))
}

func move(from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	return os.Rename(from, to)
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// beganAsAppend relies on rclone saving the new extent with the old size at a first write past the end.
func (e entry) beganAsAppend() bool {
	if !e.isDirty() || e.metadata.Size == 0 || len(e.metadata.Rs) == 0 {
		return false
	}
	last := e.metadata.Rs[len(e.metadata.Rs)-1]
	end := last.Pos + last.Size
	return last.Pos <= e.metadata.Size && e.metadata.Size < end && end <= e.data.Size()
}

func (e entry) setAside(batch string, reason Reason) error {
	relative := filepath.Join(setAsideFolder, batch, string(reason), e.withoutRemote())
	to := filepath.Join(string(e.cache), relative)
	// The same file may exist under two names of the remote.
	for exists(to) {
		to += "~"
	}
	if err := move(e.dataFile(), to); err != nil {
		return fmt.Errorf("cannot set %q aside: %w", e.path, err)
	}
	log.Printf("%q is not uploaded, but kept as %q; see `mountwarden set-aside list`", e.withoutRemote(), relative)
	return e.remove()
}

func (e entry) sync() error {
	file, err := os.Open(e.dataFile())
	if err != nil {
		return err
	}
	defer file.Close()
	sum, err := checksum(file)
	if err != nil {
		return err
	}
	if now, err := file.Stat(); err != nil || version(now) != version(e.data) {
		return err
	}
	// Without a checksum, the file is set aside after a power cut.
	if unix.Fsetxattr(int(file.Fd()), checksumAttribute, []byte(version(e.data)+sum), 0) != nil {
		return nil
	}
	metadata, err := os.Open(e.metadataFile())
	if err != nil {
		return err
	}
	defer metadata.Close()
	if err := file.Sync(); err != nil {
		return err
	}
	return metadata.Sync()
}

// attribute returns an extended attribute of the data, or an empty text.
func (e entry) attribute(name string) string {
	value := make([]byte, 256)
	length, err := unix.Getxattr(e.dataFile(), name, value)
	if err != nil {
		return ""
	}
	return string(value[:length])
}

// storedChecksum returns an empty text unless the data's current version has a checksum.
func (e entry) storedChecksum() string {
	if sum, isCurrent := strings.CutPrefix(e.attribute(checksumAttribute), version(e.data)); isCurrent {
		return sum
	}
	return ""
}

func (e entry) hasChecksum(sum string) (bool, error) {
	file, err := os.Open(e.dataFile())
	if err != nil {
		return false, err
	}
	defer file.Close()
	found, err := checksum(file)
	return found == sum, err
}

// wasWrittenAfterMetadata relies on a clean file having the mtime of its metadata, or that of its object.
func (e entry) wasWrittenAfterMetadata() bool {
	modified := e.data.ModTime()
	return !modified.Equal(e.metadata.ModTime) && !strings.Contains(e.metadata.Fingerprint, modified.UTC().String())
}

// withoutRemote returns the file's path in the store, such as BUCKET/PREFIX/NAME.
func (e entry) withoutRemote() string {
	_, rest, _ := strings.Cut(e.path, "/")
	return rest
}

func (e entry) nameBelow(root string) (string, bool) {
	if root == "" {
		return e.withoutRemote(), true
	}
	return strings.CutPrefix(e.withoutRemote(), root+"/")
}

// mayReplace reports whether the store still has the version that the file was meant to replace.
func (e entry) mayReplace(object Object, isStored bool) bool {
	switch {
	case !isStored:
		return e.metadata.Fingerprint == ""
	case e.isClosed() && object.Size == e.metadata.Size && object.ModTime.Equal(e.metadata.ModTime):
		// The object is this file. The upload finished just before rclone died.
		return true
	case e.metadata.Fingerprint != "":
		return object.matches(e.metadata.Fingerprint)
	case object.matches(e.attribute(replacesAttribute)):
		return true
	}
	// A new file was renamed over an object, and the cache has no record of that object.
	return !object.Uploaded.IsZero() && object.Uploaded.Add(clockMargin).Before(e.metadata.ATime)
}
