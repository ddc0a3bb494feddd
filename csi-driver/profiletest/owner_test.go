//go:build guest

// Tests of the attributes that all stores have: owner, modes, links and caches.

package profiletest

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

// shell runs a script in the volume, as a pod's user would.
func (m *mount) shell(uid uint32, script string) (string, error) {
	// That user may not pass through the folders above the runtimes.
	folder := must(os.MkdirTemp("", "pod"))
	defer os.Remove(folder)
	check(syscall.Mount(m.path(""), folder, "", syscall.MS_BIND, ""))
	defer syscall.Unmount(folder, syscall.MNT_DETACH)
	command := exec.Command("/bin/sh", "-ec", `cd "$0"; `+script, folder)
	command.Env = []string{"PATH=/usr/bin:/bin", "LC_ALL=C", "GIT_CONFIG_NOSYSTEM=1", "HOME=/nonexistent"}
	command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
	output, err := command.CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

func (m *mount) runs(uid uint32, script, want string) {
	m.Helper()
	if got, err := m.shell(uid, script); got != want || err != nil {
		m.Errorf("%s: got %q and %v, want %q", script, got, err, want)
	}
}

func TestAPodThatIsNotRootRunsAScriptAndUsesLinksAndGit(t *testing.T) {
	each(t, byStore, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.options = []string{"uid=1000,gid=1000", "allow-other", "--file-mode 0755 --dir-mode=750"}
		m.start().runs(1000, `
			printf '#!/bin/sh\necho ran\n' >script; chmod +x script; ln -s script link; cp -p script copy; ./link
			git init -q -b main --template= .; git config user.name A; git config user.email a@example.test
			git add .; git commit -qm first; echo >>copy; git commit -qam second
			stat -c '%u %g %a' script .`, "ran\n1000 1000 755\n1000 1000 750")
		if output, err := m.shell(2000, "cat script"); err == nil {
			t.Errorf("another user has read the file: %s", output)
		}
		m.flush()
		other := newVolume(m.store, profile)
		other.attributes["uid"], other.attributes["fileMode"] = "1000", "0755"
		other.start().runs(1000, "./link; readlink link; git fsck --strict; git status --short; git log --format=%s", "ran\nscript\nsecond\nfirst")
	})
}

func TestTheModesThatPodsSee(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ fsGroup, options, want string }{
		{"", "", "0 0 666 0 0 777"},
		{"2000", "", "0 2000 660 0 2000 770"},
		{"2000", "gid=0,umask=022", "0 0 644 0 0 755"},
		// With no owner, the modes lock nobody out.
		{"", "file_mode=0755", "0 0 755 0 0 777"},
	} {
		m := volumeOf(t, "s3")
		m.fsGroup, m.options = test.fsGroup, []string{test.options}
		m.put("file", "old")
		if test.options != "gid=0,umask=022" {
			m.start().runs(1000, "echo new >file", "")
		} else if _, err := m.start().shell(1000, "echo new >file"); err == nil {
			t.Error("a user has written to root's file")
		}
		m.runs(0, "echo $(stat -c '%u %g %a' file .)", test.want)
		m.kill()
	}
}

func TestLinksAndFilesReplaceEachOtherAndOutlastACrash(t *testing.T) {
	each(t, byStore, func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.runs(0, "echo old >was-file; echo new >file; ln -s old was-link; ln -s old current; ln -s old gone", "")
		m.flush()
		m.runs(0, "ln -s new link; mv -T link was-file; mv -T file was-link; ln -sfn ../new current; rm gone", "")
		m.flush()
		m.store.refusesWrites.Store(true)
		m.runs(0, "ln -s /pending link; mv link pending", "")
		m.kill()
		const show = "readlink was-file current pending; cat was-link; echo *"
		const want = "new\n../new\n/pending\nnew\ncurrent pending was-file was-link"
		m.start().runs(0, show, want)
		m.killPending()
		m.restart()
		m.runs(0, show, want)
		equal(t, "the objects", fmt.Sprint(m.store.names()), "[current.rclonelink pending.rclonelink was-file.rclonelink was-link]")
		equal(t, "a file with a link's name is refused", errors.Is(os.WriteFile(m.path("a.rclonelink"), nil, 0o666), syscall.EINVAL), true)
		m.hasSetAside(nil)

		m.attributes["symlinks"] = "false"
		m.restart()
		equal(t, "a link is refused", os.Symlink("file", m.path("link")) != nil, true)
	})
}

// Each file's two versions have the same size, and mostly the same second.
func TestAReadCacheOfABucketTellsVersionsApartByTheirHash(t *testing.T) {
	each(t, quickOr("s3", "gcs azure-blob"), func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.attributes["readCache"], m.attributes["dirCacheTime"] = "4Mi", "1s"
		// A folder is listed at its first use, so the first version shows at once.
		files := []string{"a/file", "b/file", "c/file", "d/file"}
		for _, file := range files {
			m.put(file, "")
		}
		m.start()
		for _, file := range files {
			m.put(file, "old")
			equal(t, "the first read", m.read(file), "old")
			m.put(file, "new")
		}
		for _, file := range files {
			waitUntil(t, "the change to show", func() bool {
				m.awaitAllClosed()
				return m.read(file) == "new"
			})
		}
	})
}

// An upload in parts has no MD5 in its ETag, and `cp -p` keeps the time.
func TestAReadCacheSeesAnotherNodesLargeFileOfTheSameSizeAndTime(t *testing.T) {
	t.Parallel()
	reader := volumeOf(t, "s3")
	reader.attributes["readCache"], reader.attributes["dirCacheTime"] = "100Mi", "1s"
	reader.start()
	writer, kept := newVolume(reader.store, "s3").start(), time.Unix(1e9, 0)
	for _, content := range []string{repeat('o', 17<<20), repeat('n', 17<<20)} {
		file := writer.hold("file", os.O_CREATE|os.O_TRUNC, content)
		ok(t, os.Chtimes(writer.path("file"), kept, kept))
		ok(t, file.Close())
		writer.awaitAllClosed()
		writer.flush()
		waitUntil(t, "the version to show", func() bool {
			reader.awaitAllClosed()
			return reader.readsAs("file", content) == nil
		})
	}
}

func TestAReadCacheSparesTheStoreAndSeesChanges(t *testing.T) {
	each(t, byStore, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		content := noise(3 << 20)
		m.put("file", content)
		m.attributes["readCache"], m.attributes["dirCacheTime"] = "4Mi", "1h"
		equal(t, "the first read", m.start().read("file"), content)
		m.awaitAllClosed()
		m.store.isDown.Store(true)
		equal(t, "the read while the store is down", m.read("file"), content)
		m.store.isDown.Store(false)
		m.awaitAllClosed()
		m.flush()

		m.attributes["dirCacheTime"], m.attributes["attrCacheTime"] = "0", "0"
		m.restart()
		equal(t, "the read after a restart", m.read("file"), content)
		m.awaitAllClosed()
		changed := strings.Repeat("n", len(content))
		m.put("file", changed)
		m.put("second", content)
		waitUntil(t, "the new file to show", func() bool { return len(must(os.ReadDir(m.path("")))) == 2 })
		equal(t, "the read after a change", m.read("file"), changed)
		equal(t, "the second file", m.read("second"), content)
		waitUntil(t, "the cache to shrink to its size", func() bool {
			return len(must(os.ReadDir(strings.TrimSuffix(m.cached("second"), "second")))) == 1
		})
		equal(t, "uploads", m.store.count(http.MethodPut), 0)
		m.hasSetAside(nil)
	})
}
