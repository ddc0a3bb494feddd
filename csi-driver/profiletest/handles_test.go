//go:build guest

// Tests of files that stay open while their name or their object changes.

package profiletest

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// holdCached opens a file that was just uploaded, and so reads it through rclone's cache.
func (m *mount) holdCached(name, content string) *os.File {
	m.Helper()
	m.write(name, content)
	m.awaitClose(name)
	m.flush()
	reader := must(os.Open(m.path(name)))
	m.Cleanup(func() { reader.Close() })
	must(reader.Read(make([]byte, 1)))
	return reader
}

// awaitAllClosed waits until rclone holds no cached file.
func (m *mount) awaitAllClosed() {
	m.Helper()
	waitUntil(m.T, "rclone to close its files", func() bool {
		return !slices.ContainsFunc(must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", m.daemon.Process.Pid))), func(descriptor string) bool {
			file, _ := os.Readlink(descriptor)
			return strings.HasPrefix(file, m.own("cache")+"/vfs")
		})
	})
}

func TestTheCloseOfAReplacedFileDoesNotLoseItsSuccessor(t *testing.T) {
	for how, replace := range map[string]func(m *mount){
		"by a rename": func(m *mount) {
			m.writePending("temporary", "new")
			m.rename("temporary", "file")
		},
		"after a delete": func(m *mount) {
			ok(m.T, os.Remove(m.path("file")))
			m.writePending("file", "new")
		},
	} {
		t.Run(how, func(t *testing.T) {
			each(t, withRclone, func(t *testing.T, profile string) {
				m := mounted(t, profile)
				reader := m.holdCached("file", "old")
				writer := m.hold("file", os.O_APPEND, "er")
				replace(m)
				ok(t, errors.Join(writer.Close(), reader.Close()))
				m.awaitAllClosed()
				m.killPending()
				m.restart()
				equal(t, "the object", m.stored("file"), "new")
				m.hasSetAside(nil)
				equal(t, "objects", len(m.store.names()), 1)
			})
		})
	}
}

func TestALogThatIsRotatedBeforeItsFirstWriteKeepsItsNewName(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("log", old)
		writer := m.start().hold("log", os.O_APPEND, "")
		m.rename("log", "log.1")
		m.write("log", "fresh")
		must(writer.WriteString("more"))
		ok(t, writer.Close())
		m.awaitAllClosed()
		m.flush()
		equal(t, "the rotated log", m.stored("log.1"), old+"more")
		equal(t, "the new log", m.stored("log"), "fresh")
	})
}

func TestAWriteArrivesThoughAReaderHoldsAnOutdatedCopy(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		reader := m.holdCached("file", "old")
		m.put("file", "another node's")
		waitUntil(t, "the change to show", func() bool { return must(os.Stat(m.path("file"))).Size() > 3 })
		m.write("file", "ours")
		ok(t, reader.Close())
		m.awaitAllClosed()
		m.flush()
		equal(t, "the object", m.stored("file"), "ours")
	})
}

func TestAnAppendIsNotMixedWithAnObjectThatHasChanged(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("log", "old")
		writer := m.start().hold("log", os.O_APPEND, "more")
		m.put("log", "another node's")
		ok(t, writer.Close())
		m.awaitAllClosed()
		m.flush()
		equal(t, "the object", m.stored("log"), "another node's")
		m.hasSetAside(stringMap{"object-changed/log": "\x00\x00\x00more"})
	})
}

func TestARenameThatTheStoreRefusesChangesNothing(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("source", "source")
		m.put("open", "open")
		for _, name := range "abcdefghijklmnopqrstuvwxyz" {
			m.put("t/"+string(name), "")
		}
		writer := m.start().hold("open", os.O_APPEND, "ed")
		m.store.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
			if isRename(request) {
				reply.WriteHeader(http.StatusForbidden)
			}
			return isRename(request)
		}))
		m.store.refusesWrites.Store(profile == "sftp")
		for from, to := range (stringMap{"source": "open", "t": "u"}) {
			equal(t, "the rename of "+from+" failed", errors.Is(os.Rename(m.path(from), m.path(to)), syscall.EIO), true)
		}
		equal(t, "the object that was to be replaced", m.stored("open"), "open")
		m.store.refusesWrites.Store(false)
		m.store.intercept.Store(nil)
		ok(t, errors.Join(writer.Close(), m.hold("source", os.O_APPEND, "d").Close()))
		m.awaitAllClosed()
		m.flush()
		equal(t, "the objects", m.stored("source")+" "+m.stored("open"), "sourced opened")
		equal(t, "objects", len(m.store.names()), 28)
	})
}
