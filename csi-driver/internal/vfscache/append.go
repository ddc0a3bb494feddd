// Files that were open for appending at a crash. They are uploaded with the data that was written so far.

package vfscache

import (
	"bytes"
	"errors"
	"io"
	"os"
)

// spareBytes leaves room for the folders of files that are set aside later.
const spareBytes = 16 << 20

var errDiffers = errors.New("the file does not begin with its object")

// filler receives the object's bytes, and writes the missing ones to the file. The file must match the object
// as far as it was downloaded, and hold only zeros after that.
type filler struct {
	file     *os.File
	progress func()
	offset   int64
	// True once the downloaded part has ended.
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
