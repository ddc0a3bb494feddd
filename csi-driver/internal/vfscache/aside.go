// Files that are kept on the node, and not uploaded.

package vfscache

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"time"
)

// Reason says why a file is set aside. Each is the name of a folder.
type Reason string

// The reasons, which docs/semantics.md explains.
const (
	CacheFull        Reason = "cache-full"
	ObjectChanged    Reason = "object-changed"
	notClosed        Reason = "not-closed"
	damaged          Reason = "damaged"
	notSynced        Reason = "not-synced"
	otherDestination Reason = "other-destination"
)

// The agent counts and exports what is here.
const setAsideFolder = "set-aside"

func newBatch() string {
	return time.Now().UTC().Format("20060102T150405.000Z")
}

// ReserveSetAside makes sure that a file can be set aside even when the cache is full.
func (c Cache) ReserveSetAside() error {
	folder := filepath.Join(string(c), setAsideFolder)
	if err := os.Mkdir(folder, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return exemptFolderFromQuota(folder)
}

// SetAside takes a file, given as REMOTE/ROOT/NAME, from a running rclone.
func (c Cache) SetAside(path string, why Reason) error {
	return entry{cache: c, path: path}.setAside(newBatch(), why)
}

func (e entry) setAside(batch string, why Reason) error {
	place := filepath.Join(setAsideFolder, batch, string(why), e.withoutRemote())
	to := filepath.Join(string(e.cache), place)
	// The same file may have been left under two of the remote's names.
	for exists(to) {
		to += "~"
	}
	if err := move(e.dataFile(), to); err != nil {
		return fmt.Errorf("cannot set %q aside: %w", e.path, err)
	}
	log.Printf("%q is not uploaded, but kept as %q; see `mountwarden set-aside list`", e.withoutRemote(), place)
	return e.remove()
}
