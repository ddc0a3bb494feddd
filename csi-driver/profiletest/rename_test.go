//go:build guest

// Tests that a rename with pending uploads moves everything or fails.

package profiletest

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"
)

func (m *mount) rename(from, to string) {
	m.Helper()
	ok(m.T, os.Rename(m.path(from), m.path(to)))
}

func TestAFolderIsMovedWholeWhileItsUploadsAreUnderWay(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.store.delay.Store(int64(50 * time.Millisecond))
		ok(t, os.MkdirAll(m.path("t/sub"), 0o777))
		var want []string
		for i := range 12 {
			m.write(fmt.Sprintf("t/sub/%02d", i), "new")
			want = append(want, fmt.Sprintf("u/sub/%02d", i))
			time.Sleep(250 * time.Millisecond)
		}
		log := m.hold("t/zlog", os.O_CREATE, "one")
		m.rename("t", "u")
		must(log.WriteString("two"))
		ok(t, log.Close())
		ok(t, m.hold("u/sub/00", os.O_APPEND, "er").Close())
		m.flush()
		equal(t, "the objects", fmt.Sprint(m.store.names()), fmt.Sprint(append(want, "u/zlog")))
		equal(t, "the files", m.stored("u/zlog")+m.stored("u/sub/00"), "onetwonewer")
	})
}

func TestAFolderWhoseUploadsFailStaysWhereItIs(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		ok(t, os.Mkdir(m.path("t"), 0o777))
		m.writePending("t/file", "new")
		equal(t, "the rename failed", errors.Is(os.Rename(m.path("t"), m.path("u")), syscall.EIO), true)
		// Renaming a single file needs no store.
		m.rename("t/file", "t/moved")
		m.store.refusesWrites.Store(false)
		m.flush()
		equal(t, "the objects", fmt.Sprint(m.store.names()), "[t/moved]")
	})
}

func TestNothingIsWrittenUnderTheOldNameThroughAFolderThatWasOpen(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("t/sub/old", "old")
		below := must(os.OpenRoot(m.start().path("t/sub")))
		defer below.Close()
		must(below.Stat("old"))
		m.rename("t", "u")
		// Each of these calls may fail.
		below.WriteFile("old", []byte("new"), 0o666)
		below.WriteFile("new", []byte("new"), 0o666)
		m.flush()
		equal(t, "under the old name", m.stored("t/sub/old")+m.stored("t/sub/new"), missing+missing)
	})
}

func TestAPendingUploadDoesNotUndoARenameOntoItsFile(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("source", "moved")
		m.start().write("file", "replaced")
		m.awaitClose("file")
		m.rename("source", "file")
		m.flush()
		equal(t, "the object", m.stored("file"), "moved")
		equal(t, "the file", m.read("file"), "moved")
	})
}

func TestAChangedFileNeverShowsItsOldContentUnderItsNewName(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("source", "old")
		m.start().write("source", "new")
		m.awaitClose("source")
		m.rename("source", "file")
		equal(t, "the object", m.stored("file"), "new")
	})
}

func TestAFileThatIsRenamedDuringItsUploadLeavesNoObjectBehind(t *testing.T) {
	each(t, overHTTP, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		arrived := make(chan bool)
		announce := sync.OnceFunc(func() {
			close(arrived)
			time.Sleep(time.Second)
		})
		m.store.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
			// On S3, the object has arrived and the daemon does not know it yet.
			isStored := m.store.upstream == admin.Endpoint && isUpload(request)
			if isStored {
				m.store.forward(reply, request)
			}
			if isUpload(request) {
				announce()
			}
			return isStored
		}))
		m.write("temporary", "new")
		<-arrived
		m.rename("temporary", "file")
		m.flush()
		equal(t, "the objects", fmt.Sprint(m.store.names()), "[file]")
	})
}
