//go:build guest

// Tests that s3fs and sshfs, which keep no pending files, tell a writer when its data was not stored.

package profiletest

import (
	"cmp"
	"os"
	"syscall"
	"testing"
)

// startFull mounts a volume that has an empty file, and whose server takes no more data.
func (m *mount) startFull() *mount {
	if root, hasFiles := m.store.objects.(files); hasFiles {
		folder := root.file(m.store.prefix)
		check(syscall.Mount("tmpfs", folder, "tmpfs", 0, "size=4096"))
		m.Cleanup(func() { syscall.Unmount(folder, syscall.MNT_DETACH) })
		m.put("filler", repeat('f', 4096))
	}
	m.put("file", "")
	m.start().store.refusesWrites.Store(true)
	return m
}

// A child inherits its parent's files, closes them at its exec, and ignores the result.
func TestAChildsCloseDoesNotHideAFailedWrite(t *testing.T) {
	each(t, "s3fs sshfs", func(t *testing.T, profile string) {
		file := must(os.OpenFile(volumeOf(t, profile).startFull().path("file"), os.O_WRONLY, 0))
		_, err := file.WriteString("new")
		syscall.Close(must(syscall.Dup(int(file.Fd()))))
		if cmp.Or(err, file.Sync(), file.Close()) == nil {
			t.Error("the write, the fsync and the close succeeded, though nothing was stored")
		}
	})
}

func TestOnlyWithAsyncWritesDoesAWriteReturnBeforeTheServerAnswers(t *testing.T) {
	t.Parallel()
	for value, want := range map[string][2]bool{"false": {true, false}, "true": {false, true}} {
		m := volumeOf(t, "sshfs")
		m.attributes["asyncWrites"] = value
		m.startFull()
		// Another test's child would take the error with its close.
		syscall.ForkLock.RLock()
		file := must(os.OpenFile(m.path("file"), os.O_WRONLY, 0))
		_, err := file.WriteString("new")
		failed := [2]bool{err != nil, file.Close() != nil}
		syscall.ForkLock.RUnlock()
		equal(t, "whether the write and the close failed, with asyncWrites "+value, failed, want)
	}
}
