// rclone deletes a file, uploaded or not, if it cannot save the file's note at an open. So the notes
// must not count toward the quota that a writer can use up. The quota on the number of files bounds them.

package vfscache

import (
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The kernel's struct fsxattr, and the two calls that take it.
type fileAttributes struct {
	flags   uint32
	_       [2]uint32
	project uint32
	_       [3]uint32
}

const (
	getAttributes = 0x801c581f
	setAttributes = 0x401c5820
	// A folder with this flag takes no file of another project.
	inheritsProject = 0x200
)

// exemptNotesFromQuota puts the notes in project 0, which has no limit and which new notes inherit.
func (c Cache) exemptNotesFromQuota() error {
	notes := filepath.Join(string(c), noteFolder)
	if err := os.MkdirAll(notes, 0o700); err != nil {
		return err
	}
	return filepath.WalkDir(notes, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return leaveProject(path, 0)
	})
}

// exemptFolderFromQuota lets folders be made in it at no cost. Files that are moved there still count.
func exemptFolderFromQuota(folder string) error {
	if err := leaveProject(folder, inheritsProject); err != fs.SkipAll {
		return err
	}
	return nil
}

// leaveProject returns fs.SkipAll on a file system that has no projects.
func leaveProject(path string, flagsToClear uint32) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	var attributes fileAttributes
	if attributes.ioctl(file, getAttributes) != nil {
		return fs.SkipAll
	}
	if attributes.project == 0 {
		return nil
	}
	attributes.project = 0
	attributes.flags &^= flagsToClear
	return attributes.ioctl(file, setAttributes)
}

func (a *fileAttributes) ioctl(file *os.File, request uintptr) error {
	// No library wraps these calls. The kernel reads or writes exactly the 28 bytes of a.
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(unsafe.Pointer(a))); errno != 0 {
		return &fs.PathError{Op: "ioctl", Path: file.Name(), Err: errno}
	}
	return nil
}
