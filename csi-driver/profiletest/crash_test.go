//go:build guest

// Tests that after a crash or a power cut, rclone uploads only what the application had closed.

package profiletest

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

var old = repeat('o', 1<<20)

func TestAFileThatWasOpenAtACrashIsSetAside(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		for _, name := range []string{"longer", "shorter", "truncated", "in place", "reopened", "appended and changed", "gap"} {
			m.put(name, old)
		}
		m.put("empty", "")
		m.start()
		m.writePending("reopened", old+"closed")
		ok(t, m.hold("longer", os.O_TRUNC, repeat('n', 3<<20)).Sync())
		m.hold("shorter", os.O_TRUNC, "n")
		m.hold("truncated", os.O_TRUNC, "")
		m.hold("in place", 0, "n")
		m.hold("empty", os.O_TRUNC, "half")
		m.hold("new", os.O_CREATE, "half")
		m.hold("new and empty", os.O_CREATE, "")
		m.hold("touched", os.O_CREATE, "half")
		ok(t, os.Chtimes(m.path("touched"), time.Now(), time.Now()))
		m.hold("reopened", os.O_TRUNC, old+"cl")
		changed := m.hold("appended and changed", 0, "")
		must(changed.WriteAt([]byte("more"), 1<<20))
		must(changed.WriteAt([]byte("n"), 10))
		must(m.hold("gap", 0, "").WriteAt([]byte("far"), 4<<20))
		m.killPending()
		m.restart()

		equal(t, "the objects", fmt.Sprint(m.store.names()), "[appended and changed empty gap in place longer reopened shorter truncated]")
		for _, name := range m.store.names() {
			want := map[bool]string{false: old}[name == "empty"]
			equal(t, name, m.stored(name), want)
			equal(t, "reading "+name, m.read(name), want)
		}
		m.hasSetAside(stringMap{
			"not-closed/longer": repeat('n', 3<<20), "not-closed/shorter": "n", "not-closed/in place": "n" + repeat(0, 1<<20-1),
			"not-closed/empty": "half", "not-closed/new": "half", "not-closed/touched": "half", "not-closed/reopened": old + "cl",
			"not-closed/appended and changed": repeat(0, 10) + "n" + repeat(0, 1<<20-11) + "more",
			"not-closed/gap":                  repeat(0, 4<<20) + "far",
		})
	})
}

func TestAClosedFileAndAnOpenAppendArriveAfterACrash(t *testing.T) {
	each(t, withRclone+" opaque", func(t *testing.T, profile string) {
		m := volumeOf(t, strings.Replace(profile, "opaque", "rclone-s3", 1))
		m.store.hasOpaqueETags.Store(profile == "opaque")
		odd := "sub/ résumé\n*[1].txt"
		if !strings.Contains(m.profile, "s3") {
			odd = "sub/ résumé *[1].txt"
		}
		for _, name := range []string{"overwritten", "in place", "log", "cached log", "replaced", odd} {
			m.put(name, old+"end")
		}
		m.start()
		m.write("cached log", "first\n")
		m.flush()
		m.store.refusesWrites.Store(true)
		m.hold("log", os.O_APPEND, "one\n").WriteString("two\n")
		m.hold("cached log", os.O_APPEND, "second\n")
		m.hold("in place", 0, "n").Close()
		m.awaitClose("in place")
		m.writePending("overwritten", "new")
		m.writePending("new", "new")
		m.writePending("empty", "")
		// rclone shows a control character as its Unicode control picture.
		m.write(strings.Replace(odd, "\n", "␊", 1), "new")
		for _, content := range []string{"replaced twice", "new"} {
			m.writePending("temporary", content)
			m.rename("temporary", "replaced")
		}
		equal(t, "pending files", m.report().Files, 8)
		m.killPending()
		m.restart()

		for name, want := range (stringMap{
			"overwritten": "new", "new": "new", "empty": "", odd: "new", "replaced": "new", "temporary": missing,
			"in place": "n" + old[1:] + "end", "log": old + "endone\ntwo\n", "cached log": "first\nsecond\n",
		}) {
			equal(t, name, m.stored(name), want)
		}
		m.hasSetAside(nil)
	})
}

func TestAnObjectThatHasChangedSinceIsNotReplaced(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		names := []string{"overwritten", "deleted", "log", "replaced"}
		for _, name := range names {
			m.put(name, "sunday")
		}
		m.start()
		m.hold("log", os.O_APPEND, "monday")
		for _, name := range []string{"overwritten", "deleted", "new", "temporary"} {
			m.writePending(name, "monday")
		}
		m.rename("temporary", "replaced")
		m.killPending()
		m.store.remove("deleted")
		for _, name := range []string{"overwritten", "new", "log", "replaced"} {
			m.put(name, "friday")
		}
		m.restart()

		for name, want := range (stringMap{"overwritten": "friday", "new": "friday", "log": "friday", "replaced": "friday", "deleted": missing}) {
			equal(t, name, m.stored(name), want)
		}
		m.hasSetAside(stringMap{
			"object-changed/overwritten": "monday", "object-changed/new": "monday", "object-changed/deleted": "monday",
			"object-changed/log": repeat(0, 6) + "monday", "object-changed/replaced": "monday",
		})
	})
}

func TestAnUploadThatHadJustArrivedIsNoConflict(t *testing.T) {
	t.Parallel()
	m := mounted(t, "rclone-s3")
	arrived := make(chan bool, 100)
	m.store.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodHead && m.store.count(http.MethodPut) > 0 {
			arrived <- true
			<-request.Context().Done()
		}
		return false
	}))
	m.write("file", "new")
	<-arrived
	m.kill()
	m.store.intercept.Store(nil)
	m.restart()
	equal(t, "the object", m.stored("file"), "new")
	m.hasSetAside(nil)
}

func TestAnObjectWithThePendingContentIsNoConflict(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.writePending("file", "new")
		m.killPending()
		m.put("file", "new")
		m.restart()
		equal(t, "the file", m.read("file"), "new")
		m.hasSetAside(nil)
	})
}

// The test simulates the power cut. It damages the cache's files, and renames the boot marker.
func TestAfterAPowerCutOnlyWhatIsProvenWholeIsUploaded(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		synced := []string{"whole", "emptied", "zeroed", "no note", "half a note", "no data"}
		for _, name := range append(synced, "late", "log") {
			m.put(name, old)
		}
		m.start()
		for _, name := range synced {
			m.writePending(name, "new content")
		}
		m.hold("log", os.O_APPEND, "more")
		m.writePending("late", "new content")
		const checksum = "user.mountwarden.checksum"
		for _, name := range append(synced, "late") {
			waitUntil(t, "the sync of "+name, func() bool {
				_, err := syscall.Getxattr(m.cached(name), checksum, nil)
				return err == nil
			})
		}
		m.cutPower()
		check(syscall.Removexattr(m.cached("late"), checksum))
		damage := func(name, content string) {
			before := must(os.Stat(m.cached(name)))
			check(os.WriteFile(m.cached(name), []byte(content), 0o600))
			check(os.Chtimes(m.cached(name), time.Time{}, before.ModTime()))
		}
		damage("emptied", "")
		damage("zeroed", repeat(0, 11))
		check(os.Remove(noteOf(m.cached("no note"))))
		check(os.Truncate(noteOf(m.cached("half a note")), 20))
		check(os.Remove(m.cached("no data")))
		m.restart()

		for _, name := range m.store.names() {
			equal(t, name, m.stored(name), map[bool]string{true: "new content", false: old}[name == "whole"])
		}
		equal(t, "objects", len(m.store.names()), 8)
		m.hasSetAside(stringMap{
			"not-synced/emptied": "", "damaged/zeroed": repeat(0, 11), "not-synced/no note": "new content",
			"not-synced/half a note": "new content", "not-synced/late": "new content", "not-synced/log": repeat(0, 1<<20) + "more",
		})
	})
}

func TestAFileThatWasCutShortDoesNotEmptyItsObject(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("file", old)
		m.start().writePending("file", "new")
		m.killPending()
		check(os.Truncate(m.cached("file"), 0))
		m.restart()
		equal(t, "the object", m.stored("file"), old)
		m.hasSetAside(stringMap{"not-closed/file": ""})
	})
}

func TestAKillInsideARenameLosesNothing(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.write("file", "old")
		m.flush()
		m.writePending("temporary", "new")
		m.killPending()
		// rclone moves the data first, and the metadata second.
		check(os.Rename(m.cached("temporary"), m.cached("file")))
		m.restart()
		equal(t, "the object", m.stored("file"), "old")
		m.hasSetAside(stringMap{"not-closed/file": "new"})
	})
}

func TestWhileTheStoreIsDownAStartFailsAndTheCacheWaits(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.writePending("file", "new")
		m.killPending()
		// First the whole store is down. Then only the request for the pending file's object fails.
		m.store.isDown.Store(true)
		m.failsToStart("check the endpoint, the bucket and the keys")
		m.store.isDown.Store(false)
		m.store.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
			if strings.HasSuffix(request.URL.Path, "/file") {
				reply.WriteHeader(map[bool]int{true: http.StatusServiceUnavailable, false: http.StatusForbidden}[profile == "rclone-s3"])
			}
			return strings.HasSuffix(request.URL.Path, "/file")
		}))
		if profile != "sftp" {
			m.failsToStart("cannot check the pending uploads")
		}
		m.store.intercept.Store(nil)
		m.restart()
		equal(t, "the object", m.stored("file"), "new")
	})
}

// rclone names its cache's folder after a hash of its S3 settings.
func TestPendingUploadsOutlastAChangeOfSettings(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("file", "old")
		m.start().writePending("file", "new")
		m.killPending()
		m.attributes["memory"] = "512Mi"
		if m.folderAttribute() == "prefix" {
			m.attributes["directoryMarkers"] = "true"
		}
		m.restart()
		equal(t, "the object", m.stored("file"), "new")

		m.writePending("other", "new")
		m.killPending()
		m.put("inner/file", "")
		m.attributes[m.folderAttribute()] += "/inner"
		m.restart()
		equal(t, "the object", m.stored("other"), missing)
		m.hasSetAside(stringMap{"other-destination/other": "new"})
	})
}

func TestAFileCanBeAppendedToAsSoonAsItsPendingUploadHasArrived(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("sub/old", "o")
		m.start().writePending("sub/old", "first")
		m.writePending("sub/new", "first")
		m.kill()
		m.start()
		equal(t, "the pending files", m.read("sub/old")+m.read("sub/new"), "firstfirst")
		m.store.refusesWrites.Store(false)
		m.flush()
		for _, name := range []string{"sub/old", "sub/new"} {
			ok(t, m.hold(name, os.O_APPEND, ",second").Close())
			m.awaitClose(name)
			m.flush()
			equal(t, name, m.stored(name), "first,second")
		}
	})
}

// With one request at a time, 283 files at 250 ms each would exceed the start timeout.
func TestManyPendingFilesAreAskedAboutTogether(t *testing.T) {
	each(t, quickOr("rclone-s3", "s3 gcs azure-blob webdav sftp"), func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.store.refusesWrites.Store(true)
		for i := range 283 {
			m.write(fmt.Sprint("file", i), "new")
		}
		for i := range 283 {
			m.awaitClose(fmt.Sprint("file", i))
		}
		m.kill()
		m.store.delay.Store(int64(250 * time.Millisecond))
		m.start()
		m.store.delay.Store(0)
		m.killPending()
		m.restart()
		equal(t, "objects", len(m.store.names()), 283)
		m.hasSetAside(nil)
	})
}
