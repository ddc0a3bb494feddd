// Writing a tree as an archive that depends only on its names, permissions and contents.

package pack

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
)

// WriteTar writes the tree, parents first. No entry lies below a link, and every link is relative
// and stays inside, wherever the archive is unpacked.
func (t *Tree) WriteTar(ctx context.Context, to io.Writer) error {
	archive := tar.NewWriter(cancellable{ctx, to})
	for _, name := range slices.Sorted(maps.Keys(t.entries)) {
		if err := t.write(archive, t.entries[name]); err != nil {
			return fmt.Errorf("cannot pack %s: %w", name, err)
		}
	}
	return archive.Close()
}

func (t *Tree) write(archive *tar.Writer, entry entry) (err error) {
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
	file, err := os.Open(t.onDisk(entry.path))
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
