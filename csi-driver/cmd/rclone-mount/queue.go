// rclone's upload queue, which is available only through its remote-control calls.

package main

import (
	"context"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rclone/rclone/fs"
	"github.com/rclone/rclone/fs/config/flags"
	"github.com/rclone/rclone/fs/rc"
	"github.com/rclone/rclone/vfs/vfscache/writeback"
)

const pollInterval = 10 * time.Millisecond

var largeWriteBack = flags.DurationP("vfs-write-back-large", "", 0, "If set, --vfs-write-back for files from --multi-thread-cutoff on", "")

func queuedUploads() []writeback.QueueInfo {
	// Without a cache there is no queue.
	reply, _ := rc.Calls.Get("vfs/queue").Fn(context.Background(), rc.Params{})
	queue, _ := reply["queue"].([]writeback.QueueInfo)
	return queue
}

func uploadsAtOrBelow(paths ...string) []writeback.QueueInfo {
	return slices.DeleteFunc(queuedUploads(), func(upload writeback.QueueInfo) bool {
		return !slices.ContainsFunc(paths, func(path string) bool { return isAtOrBelow(upload.Name, path) })
	})
}

func isAtOrBelow(name, path string) bool {
	return strings.HasPrefix(name+"/", path+"/")
}

// schedule has no effect on an upload that has already begun.
func schedule(upload writeback.QueueInfo, after time.Duration) {
	rc.Calls.Get("vfs/queue-set-expiry").Fn(context.Background(), rc.Params{"id": int64(upload.ID), "expiry": after.Seconds()})
}

// hastenLargeUpload is for a file that was just closed.
func hastenLargeUpload(path string, size int64) {
	if *largeWriteBack > 0 && size >= int64(fs.GetConfig(context.Background()).MultiThreadCutoff) {
		for _, upload := range uploadsAtOrBelow(path) {
			schedule(upload, *largeWriteBack)
		}
	}
}

// finishUploads moves the uploads at or below the paths to the front of the queue, and waits for them. It
// returns EIO if one of them fails.
func finishUploads(ctx context.Context, paths ...string) error {
	failures := map[writeback.Handle]int{}
	for {
		uploads := uploadsAtOrBelow(paths...)
		if len(uploads) == 0 {
			return nil
		}
		for _, upload := range uploads {
			failed := upload.Tries
			if upload.Uploading {
				failed = max(0, failed-1)
			}
			if before, isKnown := failures[upload.ID]; !isKnown {
				failures[upload.ID] = failed
				schedule(upload, -time.Hour)
			} else if failed > before {
				return syscall.EIO
			}
		}
		if err := pause(ctx); err != nil {
			return err
		}
	}
}

// postponeUpload keeps a file's upload from starting. isPostponed is false if the file has no waiting upload.
func postponeUpload(path string) (upload writeback.QueueInfo, isPostponed bool) {
	isWaiting := func() bool {
		uploads := uploadsAtOrBelow(path)
		if len(uploads) != 1 || uploads[0].Uploading {
			return false
		}
		upload = uploads[0]
		return true
	}
	if !isWaiting() {
		return upload, false
	}
	schedule(upload, 24*time.Hour)
	if !isWaiting() {
		schedule(upload, 0)
		return upload, false
	}
	return upload, true
}

// pause returns EINTR if the request's caller is interrupted.
func pause(ctx context.Context) error {
	select {
	case <-time.After(pollInterval):
		return nil
	case <-ctx.Done():
		return syscall.EINTR
	}
}
