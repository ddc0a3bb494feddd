// What becomes of each file that an earlier rclone left: it is uploaded, dropped or set aside.

package vfscache

import (
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Store is the remote that rclone is about to mount.
type Store interface {
	// Stat leaves out the objects that do not exist.
	Stat(names []string) (map[string]Object, error)
	Download(name string, to io.Writer) error
}

// Object is a file in the store.
type Object struct {
	Size    int64
	ModTime time.Time
	// When the store received it, by the store's clock. Zero if the store does not say.
	Uploaded time.Time
	Hash     string
}

const (
	objectsPerStat = 256
	// Stores give times in whole seconds, by a clock of their own.
	clockMargin = 3 * time.Second
)

type recovery struct {
	cache        Cache
	store        Store
	remote, root string
	batch        string
	rebooted     bool
}

// Recover leaves only those files for rclone to upload that are whole, and whose objects have not changed.
// rclone must not be running. It can be run again after a failure or a kill. folder is the store's own in
// the cache: REMOTE/ROOT.
func (c Cache) Recover(store Store, folder string) error {
	if err := c.exemptNotesFromQuota(); err != nil {
		return err
	}
	rebooted, err := c.wasRebooted()
	if err != nil {
		return err
	}
	remote, root, _ := strings.Cut(folder, "/")
	r := recovery{c, store, remote, root, newBatch(), rebooted}
	candidates, err := r.triage()
	if err == nil {
		err = r.compareWithStore(candidates)
	}
	if err != nil {
		return err
	}
	return c.markBoot()
}

// triage deals with all that needs no store, and returns the rest.
func (r recovery) triage() (candidates []entry, err error) {
	var entries []entry
	if err := r.cache.each(func(e entry) error { entries = append(entries, e); return nil }); err != nil {
		return nil, err
	}
	// A rename moves the data first, so a kill can leave it under another file's note.
	isOrphan := func(e entry) bool { return e.isDirty() && e.data == nil }
	notesMayLie := r.rebooted || slices.ContainsFunc(entries, isOrphan)
	var orphans []entry
	for _, e := range entries {
		r.showProgress()
		var why Reason
		switch {
		case e.data == nil:
			orphans = append(orphans, e)
			continue
		case e.isClean() && !(notesMayLie && e.wasWrittenAfterItsNote()):
			// Its data may have changed just before the note would have, and must not be built on.
			err = e.remove()
		case IsDetached(e.path):
			why = ObjectChanged
		case e.isClosed():
			if why, err = r.checkWhole(e); why == "" {
				candidates = append(candidates, e)
			}
		case e.data.Size() == 0 && (e.note == nil || e.note.Size == 0):
			log.Printf("%q was open and still empty, and is not uploaded", e.path)
			err = e.remove()
		case r.rebooted:
			why = notSynced
		case e.beganAsAppend():
			candidates = append(candidates, e)
		default:
			why = notClosed
		}
		if err == nil && why != "" {
			err = e.setAside(r.batch, why)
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

// A clean file has the time of its note, or that of its object.
func (e entry) wasWrittenAfterItsNote() bool {
	modified := e.data.ModTime()
	return !modified.Equal(e.note.ModTime) && !strings.Contains(e.note.Fingerprint, modified.UTC().String())
}

// checkWhole gives no reason for a closed file whose data can be trusted.
func (r recovery) checkWhole(e entry) (Reason, error) {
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
			if err := r.settle(e, objects); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r recovery) settle(e entry, objects map[string]Object) error {
	name, isOurs := e.nameBelow(r.root)
	if !isOurs {
		return e.setAside(r.batch, otherDestination)
	}
	object, isStored := objects[name]
	if !e.mayReplace(object, isStored) {
		return e.setAside(r.batch, ObjectChanged)
	}
	if !e.isClosed() {
		if isAppend, err := r.completeAppend(e, name, object); err != nil {
			return fmt.Errorf("cannot complete %q: %w", e.path, err)
		} else if !isAppend {
			return e.setAside(r.batch, notClosed)
		}
	}

	// The remote's name ends with a hash of its settings, and rclone looks only under the present one.
	moved := e
	if moved.path = filepath.Join(r.remote, r.root, name); moved.path == e.path {
		return nil
	}
	if exists(moved.dataFile()) {
		return e.setAside(r.batch, ObjectChanged)
	}
	if err := moved.saveNote(); err != nil {
		return err
	}
	if err := move(e.dataFile(), moved.dataFile()); err != nil {
		return err
	}
	return e.remove()
}

// withoutRemote is the file's path in the store, such as BUCKET/PREFIX/NAME.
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

// mayReplace says whether the store still has what the file was to replace.
func (e entry) mayReplace(object Object, isStored bool) bool {
	switch {
	case !isStored:
		return e.note.Fingerprint == ""
	case e.isClosed() && object.Size == e.note.Size && object.ModTime.Equal(e.note.ModTime):
		// It is this very file: the upload had arrived when rclone died.
		return true
	case e.note.Fingerprint != "":
		return object.matches(e.note.Fingerprint)
	}
	// A new file that was renamed over an object has no fingerprint of that.
	return !object.Uploaded.IsZero() && object.Uploaded.Add(clockMargin).Before(e.note.ATime)
}

// BeganAs says whether an open file, given as REMOTE/ROOT/NAME, is a copy of this version of its object.
func (c Cache) BeganAs(path string, object Object) bool {
	e, _ := c.read(path)
	// rclone may be saving the note just now.
	return e.note == nil || object.matches(e.note.Fingerprint)
}

// A fingerprint is SIZE[,TIME][,HASH]. A hash decides, since `touch` changes the time alone.
func (o Object) matches(fingerprint string) bool {
	parts := slices.DeleteFunc(strings.Split(fingerprint, ","), func(part string) bool { return part == "" })
	known := []string{o.Hash, o.ModTime.UTC().String(), o.Uploaded.UTC().String()}
	return len(parts) > 1 && parts[0] == strconv.FormatInt(o.Size, 10) && slices.Contains(known, parts[len(parts)-1])
}

// The agent gives a start more time for as long as its cache changes.
func (r recovery) showProgress() {
	os.Chtimes(string(r.cache), time.Time{}, time.Now())
}
