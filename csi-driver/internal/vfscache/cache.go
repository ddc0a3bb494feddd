// Package vfscache reads the cache folder of `rclone mount`, and makes it safe for rclone to use after a
// crash.
//
// rclone keeps each file's data under vfs/, and its metadata under vfsMeta/. At its start, it uploads every
// file whose metadata says Dirty. But it saves the metadata only at a file's open, first change and close.
package vfscache

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Cache is the folder that rclone's --cache-dir names.
type Cache string

// metadata is what rclone saves about a file.
type metadata struct {
	// At a close, rclone also sets the data's mtime to this. A later write changes only the data's mtime.
	ModTime time.Time
	// The time of the last open, write or close.
	ATime time.Time
	Size  int64
	// The parts of the data that were written or downloaded. The rest is holes.
	Rs []extent
	// The size, time and hash of the original object. Empty for a new file.
	Fingerprint string
	Dirty       *bool
}

// Remove deletes a file's data and metadata. path is REMOTE/ROOT/NAME.
func (c Cache) Remove(path string) error {
	return entry{cache: c, path: path}.remove()
}

// MarkOpen keeps a file from looking closed until rclone closes it. path is REMOTE/ROOT/NAME.
func (c Cache) MarkOpen(path string) {
	if e, err := c.read(path); err == nil && e.isClosed() {
		os.Chtimes(e.dataFile(), time.Time{}, e.metadata.ModTime.Add(time.Nanosecond))
	}
}

// MarkRewritten keeps an open file from looking like an append until rclone closes it. path is REMOTE/ROOT/NAME.
func (c Cache) MarkRewritten(path string) error {
	e, err := c.read(path)
	if err != nil || e.data == nil || !e.beganAsAppend() {
		return err
	}
	// The file may have been renamed meanwhile, so its metadata must not be created anew.
	file, err := os.OpenFile(e.metadataFile(), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return ignoreMissing(err)
	}
	e.metadata.Size = e.data.Size()
	return errors.Join(json.NewEncoder(file).Encode(e.metadata), file.Close())
}

// MarkReplaces records the fingerprint of the object that a new file was renamed over. rclone keeps none. If
// that fails, a crash may set the file aside.
func (c Cache) MarkReplaces(path, fingerprint string) {
	unix.Setxattr(entry{cache: c, path: path}.dataFile(), replacesAttribute, []byte(fingerprint), 0)
}

// Replaces returns what MarkReplaces has recorded.
func (c Cache) Replaces(path string) string {
	return entry{cache: c, path: path}.attribute(replacesAttribute)
}

// paths lists the entries. rclone may change them concurrently.
func (c Cache) paths() ([]string, error) {
	found := map[string]bool{}
	for _, folder := range []string{dataFolder, metadataFolder} {
		top := filepath.Join(string(c), folder)
		err := filepath.WalkDir(top, func(file string, item fs.DirEntry, err error) error {
			if err == nil && !item.IsDir() {
				found[file[len(top)+1:]] = true
			}
			return ignoreMissing(err)
		})
		if err != nil {
			return nil, err
		}
	}
	return slices.Sorted(maps.Keys(found)), nil
}

func (c Cache) read(path string) (entry, error) {
	e := entry{cache: c, path: path}
	text, metadataErr := os.ReadFile(e.metadataFile())
	if parsed := new(metadata); json.Unmarshal(text, parsed) == nil && parsed.Dirty != nil {
		e.metadata = parsed
	}
	var dataErr error
	e.data, dataErr = os.Lstat(e.dataFile())
	return e, errors.Join(ignoreMissing(metadataErr), ignoreMissing(dataErr))
}

// each skips the entries that rclone has dropped since they were listed.
func (c Cache) each(visit func(entry) error) error {
	paths, err := c.paths()
	for _, path := range paths {
		e, err := c.read(path)
		if err == nil && (e.data != nil || e.metadata != nil) {
			err = visit(e)
		}
		if err != nil {
			return err
		}
	}
	return err
}

// ReserveSetAside makes sure that a file can be set aside even when the cache is full.
func (c Cache) ReserveSetAside() error {
	folder := filepath.Join(string(c), setAsideFolder)
	if err := os.Mkdir(folder, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return exemptFolderFromQuota(folder)
}

// SetAside moves a file out of a running rclone's cache. path is REMOTE/ROOT/NAME.
func (c Cache) SetAside(path string, reason Reason) error {
	return entry{cache: c, path: path}.setAside(newBatch(), reason)
}

// SyncClosed checksums the closed files that await upload, and syncs them to disk. The checksum marks a file
// as trusted, so call Recover first.
func (c Cache) SyncClosed() error {
	return c.each(func(e entry) error {
		if !e.isClosed() || e.storedChecksum() != "" {
			return nil
		}
		return ignoreMissing(e.sync())
	})
}

const bootFolder = "boot"

// bootMarker identifies the boot and the disk that hold the cache's unwritten pages. The marker is a folder,
// so that a cache with no files still counts as empty.
func (c Cache) bootMarker() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", err
	}
	var folder syscall.Stat_t
	err = syscall.Stat(string(c), &folder)
	return filepath.Join(string(c), bootFolder, fmt.Sprintf("%s-%d", strings.TrimSpace(string(id)), folder.Dev)), err
}

// wasRebooted is false for a cache of release 0.1.0, which has neither markers nor checksums.
func (c Cache) wasRebooted() (bool, error) {
	boot, err := c.bootMarker()
	return exists(filepath.Dir(boot)) && !exists(boot), err
}

// markBoot syncs the marker, so that a power cut cannot leave files without one.
func (c Cache) markBoot() error {
	boot, err := c.bootMarker()
	if err != nil || exists(boot) {
		return err
	}
	earlier, _ := filepath.Glob(filepath.Join(filepath.Dir(boot), "*"))
	if err := os.MkdirAll(boot, 0o700); err != nil {
		return err
	}
	for _, marker := range earlier {
		os.Remove(marker)
	}
	marker, err := os.Open(boot)
	if err != nil {
		return err
	}
	defer marker.Close()
	return marker.Sync()
}

// Pending is the JSON that the agent expects from a report command.
type Pending struct {
	Files int64 `json:"pending_files"`
	Bytes int64 `json:"pending_bytes"`
	// The time since the oldest closed file was closed.
	WaitingSeconds int64 `json:"waiting_seconds"`
	// The path of one pending file.
	Example string `json:"-"`
}

// Pending counts every file that is not known to be uploaded. It reads the metadata, not rclone's upload queue. A
// changed file joins that queue only after it is closed and fully downloaded.
func (c Cache) Pending() (pending Pending, err error) {
	err = c.each(func(e entry) error {
		if !e.isClean() && (e.data != nil || !IsDetached(e.path)) {
			pending.Files++
			pending.Example = e.path
			if e.isClosed() {
				pending.WaitingSeconds = max(pending.WaitingSeconds, int64(time.Since(e.metadata.ATime).Seconds()))
			}
			if e.data != nil {
				pending.Bytes += e.data.Size()
			}
		}
		return nil
	})
	return pending, err
}

// CheckExists fails for a folder that is not an rclone cache. Such a folder would otherwise count as flushed.
func (c Cache) CheckExists() error {
	if _, err := os.Stat(filepath.Join(string(c), metadataFolder)); err != nil {
		return fmt.Errorf("%w; give the folder of rclone's --cache-dir", err)
	}
	return nil
}

// exemptMetadataFromQuota moves the metadata to project 0, which has no limit. New metadata files inherit it.
func (c Cache) exemptMetadataFromQuota() error {
	folder := filepath.Join(string(c), metadataFolder)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	return filepath.WalkDir(folder, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return leaveProject(path, 0)
	})
}

// Recover leaves a file for rclone to upload only if the file is complete and its object has not changed.
// folder is the store's folder in the cache, REMOTE/ROOT.
//
// rclone must not be running. Recover can be run again after a failure or a kill.
func (c Cache) Recover(store Store, folder string) error {
	if err := c.exemptMetadataFromQuota(); err != nil {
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

// BeganAs reports whether an open file started as a copy of this version of its object. path is
// REMOTE/ROOT/NAME.
func (c Cache) BeganAs(path string, object Object) bool {
	e, _ := c.read(path)
	// rclone may be saving the metadata right now.
	return e.metadata == nil || object.matches(e.metadata.Fingerprint)
}

func exists(file string) bool {
	_, err := os.Lstat(file)
	return err == nil
}
