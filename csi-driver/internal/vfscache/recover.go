// Recovery decides whether each file that an earlier rclone left is uploaded, dropped or set aside.

package vfscache

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Store is the remote that rclone is about to mount.
type Store interface {
	// Stat omits objects that do not exist.
	Stat(names []string) (map[string]Object, error)
	Download(name string, to io.Writer) error
}

// Object is a file in the store.
type Object struct {
	Size    int64
	ModTime time.Time
	// When the store received the object, by the store's clock. Zero if unknown.
	Uploaded time.Time
	Hash     string
}

const (
	objectsPerStat = 256
	// Stores report whole seconds, and their clock may differ from the node's.
	clockMargin = 3 * time.Second
)

type recovery struct {
	cache        Cache
	store        Store
	remote, root string
	batch        string
	rebooted     bool
}

// triage handles the files that can be decided without the store, and returns the rest.
func (r recovery) triage() (candidates []entry, err error) {
	var entries []entry
	if err := r.cache.each(func(e entry) error { entries = append(entries, e); return nil }); err != nil {
		return nil, err
	}
	// A rename moves the data first, so a kill can leave the data paired with another file's metadata.
	isOrphan := func(e entry) bool { return e.isDirty() && e.data == nil }
	metadataMayBeWrong := r.rebooted || slices.ContainsFunc(entries, isOrphan)
	var orphans []entry
	for _, e := range entries {
		r.showProgress()
		var reason Reason
		switch {
		case e.data == nil:
			orphans = append(orphans, e)
			continue
		case e.isClean() && !(metadataMayBeWrong && e.wasWrittenAfterMetadata()):
			// The data may have changed just before the metadata was due to, so it cannot be reused.
			err = e.remove()
		case IsDetached(e.path):
			reason = ObjectChanged
		case e.isClosed():
			if reason, err = r.checkIntegrity(e); reason == "" {
				candidates = append(candidates, e)
			}
		case e.data.Size() == 0 && (e.metadata == nil || e.metadata.Size == 0):
			log.Printf("%q was open and still empty, and is not uploaded", e.path)
			err = e.remove()
		case r.rebooted:
			reason = notSynced
		case e.beganAsAppend():
			candidates = append(candidates, e)
		default:
			reason = notClosed
		}
		if err == nil && reason != "" {
			err = e.setAside(r.batch, reason)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, e := range orphans {
		if err := e.remove(); err != nil {
			return nil, err
		}
	}
	return candidates, nil
}

// checkIntegrity returns an empty reason for a closed file whose data can be trusted.
func (r recovery) checkIntegrity(e entry) (Reason, error) {
	sum := e.storedChecksum()
	if sum == "" && r.rebooted {
		return notSynced, nil
	}
	if sum != "" {
		if matches, err := e.hasChecksum(sum); !matches {
			return damaged, err
		}
	}
	return "", nil
}

func (r recovery) compareWithStore(candidates []entry) error {
	for batch := range slices.Chunk(candidates, objectsPerStat) {
		var names []string
		for _, e := range batch {
			if name, ok := e.nameBelow(r.root); ok {
				names = append(names, name)
			}
		}
		objects, err := r.store.Stat(names)
		if err != nil {
			return err
		}
		for _, e := range batch {
			r.showProgress()
			if err := r.resolve(e, objects); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r recovery) resolve(e entry, objects map[string]Object) error {
	name, isOurs := e.nameBelow(r.root)
	if !isOurs {
		return e.setAside(r.batch, otherDestination)
	}
	object, isStored := objects[name]
	if !e.mayReplace(object, isStored) {
		if hasArrived, err := r.hasArrived(e, name, object); err != nil {
			return fmt.Errorf("cannot compare %q with its object: %w", e.path, err)
		} else if hasArrived {
			return e.remove()
		}
		return e.setAside(r.batch, ObjectChanged)
	}
	if !e.isClosed() {
		if isAppend, err := r.completeAppend(e, name, object); err != nil {
			return fmt.Errorf("cannot complete %q: %w", e.path, err)
		} else if !isAppend {
			return e.setAside(r.batch, notClosed)
		}
	}

	// The remote's name ends with a hash of its settings, and rclone looks only under the current name.
	moved := e
	if moved.path = filepath.Join(r.remote, r.root, name); moved.path == e.path {
		return nil
	}
	if exists(moved.dataFile()) {
		return e.setAside(r.batch, ObjectChanged)
	}
	if err := moved.saveMetadata(); err != nil {
		return err
	}
	if err := move(e.dataFile(), moved.dataFile()); err != nil {
		return err
	}
	return e.remove()
}

// hasArrived reports whether the upload finished just before rclone died, on a store that keeps no exact times.
func (r recovery) hasArrived(e entry, name string, object Object) (bool, error) {
	if !e.isClosed() || object.ModTime.IsZero() || object.Size != e.metadata.Size {
		return false, nil
	}
	file, err := os.Open(e.dataFile())
	if err != nil {
		return false, err
	}
	defer file.Close()
	local, stored := sha256.New(), sha256.New()
	if _, err := io.Copy(io.MultiWriter(local, progress(r.showProgress)), file); err != nil {
		return false, err
	}
	err = r.store.Download(name, io.MultiWriter(stored, progress(r.showProgress)))
	return bytes.Equal(local.Sum(nil), stored.Sum(nil)), err
}

// progress is called for each write.
type progress func()

func (p progress) Write(data []byte) (int, error) {
	p()
	return len(data), nil
}

// matches compares with a fingerprint, SIZE[,TIME][,HASH]. The hash takes precedence, because `touch` changes
// only the time.
func (o Object) matches(fingerprint string) bool {
	parts := slices.DeleteFunc(strings.Split(fingerprint, ","), func(part string) bool { return part == "" })
	known := []string{o.Hash, o.ModTime.UTC().String(), o.Uploaded.UTC().String()}
	return len(parts) > 1 && parts[0] == strconv.FormatInt(o.Size, 10) && slices.Contains(known, parts[len(parts)-1])
}

// showProgress touches the cache, because the agent extends the start timeout while the cache changes.
func (r recovery) showProgress() {
	os.Chtimes(string(r.cache), time.Time{}, time.Now())
}

// completeAppend downloads the part that rclone would have downloaded at the close, and marks the file as
// closed. It returns false if the application also changed that part, or left a gap after it.
func (r recovery) completeAppend(e entry, name string, object Object) (isAppend bool, err error) {
	file, err := os.OpenFile(e.dataFile(), os.O_RDWR, 0)
	if err != nil {
		return false, err
	}
	defer file.Close()
	gap, err := unix.Seek(int(file.Fd()), e.metadata.Size, unix.SEEK_HOLE)
	if err != nil {
		return false, err
	}
	var disk syscall.Statfs_t
	if err := syscall.Statfs(string(r.cache), &disk); err != nil {
		return false, err
	}
	missing := e.data.Size() - e.data.Sys().(*syscall.Stat_t).Blocks*512
	if object.Size != e.metadata.Size || gap < e.data.Size() || int64(disk.Bavail)*disk.Bsize < missing+spareBytes {
		return false, nil
	}

	filler := &filler{file: file, progress: r.showProgress}
	err = r.store.Download(name, filler)
	if filler.differs || err == nil && filler.offset != object.Size {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	e.metadata.Size, e.metadata.Rs = e.data.Size(), []extent{{0, e.data.Size()}}
	e.metadata.ModTime = time.Now()
	if err := os.Chtimes(e.dataFile(), time.Time{}, e.metadata.ModTime); err != nil {
		return false, err
	}
	return true, e.saveMetadata()
}
