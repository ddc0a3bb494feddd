// rclone deletes a file, uploaded or not, if it cannot save the file's metadata at an open. So the metadata
// must not count toward the quota that a writer can use up. The quota on the number of files still limits it.

package vfscache

import (
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// fileAttributes is the kernel's struct fsxattr.
type fileAttributes struct {
	flags   uint32
	_       [2]uint32
	project uint32
	_       [3]uint32
}

const (
	getAttributes = 0x801c581f
	setAttributes = 0x401c5820
	// A folder with this flag accepts no file of another project.
	inheritsProject = 0x200
)

// exemptFolderFromQuota makes new subfolders free of charge. Files that are moved there still count.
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
