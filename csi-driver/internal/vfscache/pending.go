// What a running rclone has yet to upload. The notes know more than its upload queue, which a changed
// file joins only after it was closed and the rest of it downloaded.

package vfscache

import (
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// Pending is in the form that the agent wants from a report command.
type Pending struct {
	Files int64 `json:"pending_files"`
	Bytes int64 `json:"pending_bytes"`
	// How long ago the oldest of those that are closed was closed.
	WaitingSeconds int64 `json:"waiting_seconds"`
	// One of the files.
	Example string `json:"-"`
}

// Pending counts every file that is not known to be uploaded.
func (c Cache) Pending() (pending Pending, err error) {
	err = c.each(func(e entry) error {
		if !e.isClean() && (e.data != nil || !IsDetached(e.path)) {
			pending.Files++
			pending.Example = e.path
			if e.isClosed() {
				pending.WaitingSeconds = max(pending.WaitingSeconds, int64(time.Since(e.note.ATime).Seconds()))
			}
			if e.data != nil {
				pending.Bytes += e.data.Size()
			}
		}
		return nil
	})
	return pending, err
}

// CheckIsRclones keeps a folder in which nothing is pending, because it is the wrong one, from counting as flushed.
func (c Cache) CheckIsRclones() error {
	if _, err := os.Stat(filepath.Join(string(c), noteFolder)); err != nil {
		return fmt.Errorf("%w; give the folder of rclone's --cache-dir", err)
	}
	return nil
}
