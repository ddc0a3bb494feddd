// Writing a reproducible archive, which depends only on names, permissions and contents.

package pack

import (
	"archive/tar"
	"context"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
)

func writeEntry(archive *tar.Writer, entry entry, onDisk string) (err error) {
	header := &tar.Header{Name: entry.path[1:], Mode: int64(entry.mode.Perm()), Format: tar.FormatGNU}
	switch entry.mode.Type() {
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		return archive.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = filepath.Rel(path.Dir(entry.path), entry.target); err != nil {
			return err
		}
		return archive.WriteHeader(header)
	}
	file, err := os.Open(onDisk)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	header.Typeflag, header.Size = tar.TypeReg, info.Size()
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyN(archive, file, header.Size)
	return err
}

type cancellable struct {
	ctx context.Context
	to  io.Writer
}

func (c cancellable) Write(data []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.to.Write(data)
}
