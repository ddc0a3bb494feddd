// Proof that a file came whole through a power cut. rclone syncs nothing, so afterwards a closed file may
// have its size and time, and yet hold old or zeroed blocks.

package vfscache

import (
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// An extended attribute follows its file through a rename. It holds a version of the data, and that version's checksum.
const checksumAttribute = "user.mountwarden.checksum"

const bootFolder = "boot"

// SyncClosed checksums the closed files that wait for their upload, and writes them to disk.
// It vouches for them, so it must come after Recover.
func (c Cache) SyncClosed() error {
	return c.each(func(e entry) error {
		if !e.isClosed() || e.storedChecksum() != "" {
			return nil
		}
		return unlessMissing(e.sync())
	})
}

func (e entry) sync() error {
	file, err := os.Open(e.dataFile())
	if err != nil {
		return err
	}
	defer file.Close()
	sum, err := checksum(file)
	if err != nil {
		return err
	}
	if now, err := file.Stat(); err != nil || version(now) != version(e.data) {
		return err
	}
	// Where that fails, the file is set aside after a power cut.
	if unix.Fsetxattr(int(file.Fd()), checksumAttribute, []byte(version(e.data)+sum), 0) != nil {
		return nil
	}
	note, err := os.Open(e.noteFile())
	if err != nil {
		return err
	}
	defer note.Close()
	if err := file.Sync(); err != nil {
		return err
	}
	return note.Sync()
}

// storedChecksum is empty unless there is one for the data's present version.
func (e entry) storedChecksum() string {
	value := make([]byte, 128)
	length, err := unix.Getxattr(e.dataFile(), checksumAttribute, value)
	if err != nil {
		return ""
	}
	if sum, isCurrent := strings.CutPrefix(string(value[:length]), version(e.data)); isCurrent {
		return sum
	}
	return ""
}

func (e entry) hasChecksum(sum string) (bool, error) {
	file, err := os.Open(e.dataFile())
	if err != nil {
		return false, err
	}
	defer file.Close()
	found, err := checksum(file)
	return found == sum, err
}

func checksum(data io.Reader) (string, error) {
	hash := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	_, err := io.Copy(hash, data)
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

func version(data os.FileInfo) string {
	return fmt.Sprintf("%d %d ", data.ModTime().UnixNano(), data.Size())
}

// bootMarker names the kernel and the disk that hold the cache's unwritten pages. It is a folder, so
// that a cache with no files counts as empty.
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

// markBoot returns once the marker is on disk, so that no power cut can leave files without one.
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

func exists(file string) bool {
	_, err := os.Lstat(file)
	return err == nil
}
