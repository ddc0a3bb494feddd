//go:build guest

// Tests that no object is damaged while the daemon runs.

package profiletest

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"
)

var overS3 = quickOr("rclone-s3 s3fs", "s3")

func TestAnOverwriteAndAReadWorkWhereETagsAreNoMD5(t *testing.T) {
	each(t, overS3, func(t *testing.T, profile string) {
		m := newVolume(newStore(t), profile)
		m.store.hasOpaqueETags.Store(true)
		m.put("read", "stored")
		m.put("small", "old")
		m.put("large", "old")
		// Make rclone use a multipart upload too.
		m.settings.Profiles[profile].Env["RCLONE_S3_UPLOAD_CUTOFF"] = literal("10M")
		m.start()
		large := noise(26 << 20)
		equal(t, "the read", m.read("read"), "stored")
		m.write("small", "new")
		m.write("large", large)
		waitUntil(t, "the uploads", func() bool { return m.stored("small") != "old" && m.stored("large") != "old" })
		equal(t, "deletions", m.store.count(http.MethodDelete), 0)
		m.flush()
		equal(t, "the small object", m.stored("small"), "new")
		equal(t, "the large object", m.stored("large"), large)
		ok(t, os.Rename(m.path("small"), m.path("moved")))
		equal(t, "the moved object", m.stored("moved"), "new")
		equal(t, "uploads in parts", m.store.count(http.MethodPost) > 0, true)
	})
}

func TestTheStoreChecksWhatItReceives(t *testing.T) {
	each(t, overS3, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.store.corruptsUploads.Store(true)
		m.hold("file", os.O_CREATE, noise(1000)).Close()
		waitUntil(t, "the upload to be refused", func() bool {
			return m.store.count(http.MethodPut) > 0 && (profile == "s3fs" || strings.Contains(m.log(), "Failed to copy"))
		})
		equal(t, "the object", m.stored("file"), missing)
	})
}

func TestAnObjectThatAnotherNodeWritesDuringAnUploadIsNotDeleted(t *testing.T) {
	t.Parallel()
	m := mounted(t, "rclone-s3")
	m.store.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodHead && m.store.count(http.MethodPut) > 0 {
			m.store.put("file", "another node's")
		}
		return false
	}))
	m.write("file", "ours")
	waitUntil(t, "the upload's end", func() bool { return m.store.count(http.MethodDelete) > 0 || m.report().Files == 0 })
	equal(t, "deletions", m.store.count(http.MethodDelete), 0)
	equal(t, "the object", m.stored("file"), "another node's")
}

func TestAChangeArrivesThoughTheStoreFailedAtItsClose(t *testing.T) {
	each(t, overHTTP, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("log", old)
		file := m.start().hold("log", os.O_APPEND, "more")
		m.store.intercept.Store(new(func(reply http.ResponseWriter, _ *http.Request) bool {
			reply.WriteHeader(http.StatusForbidden)
			return true
		}))
		ok(t, file.Close())
		waitUntil(t, "the download to fail", func() bool {
			return strings.Contains(m.log(), "will try again") || strings.Contains(m.log(), "failed to download missing")
		})
		m.store.intercept.Store(nil)
		m.flush()
		equal(t, "the object", m.stored("log"), old+"more")
	})
}

func TestAnUploadThatFailsLeavesTheOldObject(t *testing.T) {
	each(t, overHTTP, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("file", "old")
		m.start().store.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
			if isUpload(request) {
				reply.WriteHeader(http.StatusForbidden)
			}
			return isUpload(request)
		}))
		m.write("file", "new")
		waitUntil(t, "the upload to fail", func() bool { return strings.Contains(m.log(), "failed to upload") })
		equal(t, "the object", m.stored("file"), "old")
	})
}

func TestAKillDuringAnUploadLeavesTheOldFileAndNoTrace(t *testing.T) {
	t.Parallel()
	m := volumeOf(t, "sftp")
	m.put("sub/file", "old")
	m.put("stray/file.0123abcd.mountwarden", "left by another node")
	content := noise(8 << 20)
	m.start().write("sub/file", content)
	m.store.delay.Store(int64(200 * time.Millisecond))
	waitUntil(t, "the upload to begin", func() bool { return len(m.store.names()) > 2 || m.stored("sub/file") != "old" })
	m.kill()
	m.store.delay.Store(0)
	equal(t, "the file after the kill", m.stored("sub/file"), "old")
	m.restart()
	equal(t, "the file", m.stored("sub/file"), content)
	equal(t, "files that show", len(must(os.ReadDir(m.path("stray")))), 0)
	ok(t, os.Remove(m.path("stray")))
	equal(t, "the files", fmt.Sprint(m.store.names()), "[sub/file]")
}

func TestAPendingFileDoesNotReplaceAFolder(t *testing.T) {
	each(t, "webdav sftp", func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.writePending("name", "ours")
		m.put("name/file", "theirs")
		m.store.refusesWrites.Store(false)
		waitUntil(t, "the upload to fail", func() bool { return strings.Contains(m.log(), "is a directory") || m.report().Files == 0 })
		m.restart()
		equal(t, "the folder's file", m.stored("name/file"), "theirs")
		m.hasSetAside(stringMap{"object-changed/name": "ours"})
	})
}
