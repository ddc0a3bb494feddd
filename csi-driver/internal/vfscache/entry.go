// Package vfscache reads the cache folder of `rclone mount`, and makes it safe to start rclone on after a crash.
//
// rclone keeps each file's data under vfs/, and a note about it under vfsMeta/. At its start it uploads
// every file whose note says Dirty, though it saves the note only at a file's open, first change and close.
package vfscache

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	dataFolder = "vfs"
	noteFolder = "vfsMeta"

	detachedPrefix = ".mountwarden-detached-"
)

// Cache is the folder that rclone's --cache-dir names.
type Cache string

// note is what rclone saves about a file.
type note struct {
	// At a close rclone gives the data this time too. A later write changes the data's alone.
	ModTime time.Time
	// Of the last open, write or close.
	ATime time.Time
	Size  int64
	// The parts of the data that were written or downloaded. The rest is holes.
	Rs []extent
	// Of the object that the file began as: its size, time and hash. Empty for a new file.
	Fingerprint string
	Dirty       *bool
}

type extent struct {
	Pos, Size int64
}

type entry struct {
	cache Cache
	// REMOTE/ROOT/NAME, as below both folders.
	path string
	// Either may be missing. A note that is half written, or in an unknown form, is nil too.
	data fs.FileInfo
	note *note
}

func (e entry) dataFile() string { return filepath.Join(string(e.cache), dataFolder, e.path) }
func (e entry) noteFile() string { return filepath.Join(string(e.cache), noteFolder, e.path) }

func (e entry) isClean() bool {
	return e.note != nil && !*e.note.Dirty
}

func (e entry) isDirty() bool {
	return e.note != nil && *e.note.Dirty
}

// isClosed says whether the data is all there, and was not changed after rclone saved the note at a close.
func (e entry) isClosed() bool {
	if !e.isDirty() || e.data == nil || !e.data.ModTime().Equal(e.note.ModTime) || e.data.Size() != e.note.Size {
		return false
	}
	return e.note.Size == 0 || len(e.note.Rs) > 0 && e.note.Rs[0].Pos == 0 && e.note.Rs[0].Size >= e.note.Size
}

// DetachedName is a new name for a file that was deleted or replaced while it is open.
func DetachedName() string {
	return detachedPrefix + rand.Text()
}

// IsDetached says whether a path ends with such a name.
func IsDetached(path string) bool {
	return strings.HasPrefix(filepath.Base(path), detachedPrefix)
}

// Remove deletes the data and the note of a file, given as REMOTE/ROOT/NAME.
func (c Cache) Remove(path string) error {
	return entry{cache: c, path: path}.remove()
}

// MarkOpen keeps such a file from passing for closed until rclone does close it.
func (c Cache) MarkOpen(path string) {
	if e, err := c.read(path); err == nil && e.isClosed() {
		os.Chtimes(e.dataFile(), time.Time{}, e.note.ModTime.Add(time.Nanosecond))
	}
}

// paths lists the entries. rclone may be changing them meanwhile.
func (c Cache) paths() ([]string, error) {
	found := map[string]bool{}
	for _, folder := range []string{dataFolder, noteFolder} {
		top := filepath.Join(string(c), folder)
		err := filepath.WalkDir(top, func(file string, item fs.DirEntry, err error) error {
			if err == nil && !item.IsDir() {
				found[file[len(top)+1:]] = true
			}
			return unlessMissing(err)
		})
		if err != nil {
			return nil, err
		}
	}
	return slices.Sorted(maps.Keys(found)), nil
}

func (c Cache) read(path string) (entry, error) {
	e := entry{cache: c, path: path}
	text, noteErr := os.ReadFile(e.noteFile())
	if parsed := new(note); json.Unmarshal(text, parsed) == nil && parsed.Dirty != nil {
		e.note = parsed
	}
	var dataErr error
	e.data, dataErr = os.Lstat(e.dataFile())
	return e, errors.Join(unlessMissing(noteErr), unlessMissing(dataErr))
}

// each skips the entries that rclone has dropped since they were listed.
func (c Cache) each(visit func(entry) error) error {
	paths, err := c.paths()
	for _, path := range paths {
		e, err := c.read(path)
		if err == nil && (e.data != nil || e.note != nil) {
			err = visit(e)
		}
		if err != nil {
			return err
		}
	}
	return err
}

func (e entry) saveNote() error {
	text, err := json.Marshal(e.note)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(e.noteFile()), 0o700); err != nil {
		return err
	}
	return os.WriteFile(e.noteFile(), text, 0o600)
}

// The data goes first: a note alone is harmless, but data alone would be set aside.
func (e entry) remove() error {
	if err := unlessMissing(os.Remove(e.dataFile())); err != nil {
		return err
	}
	return unlessMissing(os.Remove(e.noteFile()))
}

func move(from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	return os.Rename(from, to)
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
