// Files that were open for appending at a crash. They are published as far as they got.

package vfscache

import (
	"bytes"
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Room for the folders of the files that are set aside afterwards.
const spareBytes = 16 << 20

var errDiffers = errors.New("the file does not begin with its object")

// At a first write that is past the end, rclone saves a note with the new extent and the old size.
func (e entry) beganAsAppend() bool {
	if !e.isDirty() || e.note.Size == 0 || len(e.note.Rs) == 0 {
		return false
	}
	last := e.note.Rs[len(e.note.Rs)-1]
	end := last.Pos + last.Size
	return last.Pos <= e.note.Size && e.note.Size < end && end <= e.data.Size()
}

// completeAppend fills in the part that rclone would have downloaded at the close, and notes the file as
// closed. It returns false if the application has changed that part too, or left a gap after it.
func (r recovery) completeAppend(e entry, name string, object Object) (isAppend bool, err error) {
	file, err := os.OpenFile(e.dataFile(), os.O_RDWR, 0)
	if err != nil {
		return false, err
	}
	defer file.Close()
	gap, err := unix.Seek(int(file.Fd()), e.note.Size, unix.SEEK_HOLE)
	if err != nil {
		return false, err
	}
	var disk syscall.Statfs_t
	if err := syscall.Statfs(string(r.cache), &disk); err != nil {
		return false, err
	}
	missing := e.data.Size() - e.data.Sys().(*syscall.Stat_t).Blocks*512
	if object.Size != e.note.Size || gap < e.data.Size() || int64(disk.Bavail)*disk.Bsize < missing+spareBytes {
		return false, nil
	}

	filler := &filler{file: file, progress: r.showProgress}
	err = r.store.Download(name, filler)
	if filler.differs || err == nil && filler.offset != object.Size {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	e.note.Size, e.note.Rs = e.data.Size(), []extent{{0, e.data.Size()}}
	e.note.ModTime = time.Now()
	if err := os.Chtimes(e.dataFile(), time.Time{}, e.note.ModTime); err != nil {
		return false, err
	}
	return true, e.saveNote()
}

// filler takes the object. The file must have its bytes as far as they were downloaded, and then only zeros.
type filler struct {
	file     *os.File
	progress func()
	offset   int64
	// Past the part that was downloaded.
	isFilling bool
	differs   bool
	local     []byte
}

func (f *filler) Write(stored []byte) (int, error) {
	f.progress()
	f.local = append(f.local[:0], stored...)
	if _, err := f.file.ReadAt(f.local, f.offset); err != nil {
		f.differs = err == io.EOF
		return 0, err
	}
	downloaded := bytes.TrimRight(f.local, "\x00")
	if f.differs = !bytes.HasPrefix(stored, downloaded) || f.isFilling && len(downloaded) > 0; f.differs {
		return 0, errDiffers
	}
	if !bytes.Equal(f.local, stored) {
		f.isFilling = true
		if _, err := f.file.WriteAt(stored, f.offset); err != nil {
			return 0, err
		}
	}
	f.offset += int64(len(stored))
	return len(stored), nil
}
