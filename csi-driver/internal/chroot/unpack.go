// Turning a runtime's archive into a root directory.

package chroot

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
)

const secretsDir = "/run/secrets"

// unpack overwrites what an earlier container has left. Its pod had the same image.
func unpack(archive, folder string) error {
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return err
	}
	defer root.Close()
	for entries := tar.NewReader(file); ; {
		header, err := entries.Next()
		if err == io.EOF {
			return addSystemFiles(root)
		}
		if err == nil {
			err = extract(root, header, entries)
		}
		if err != nil {
			return err
		}
	}
}

func extract(root *os.Root, header *tar.Header, content io.Reader) error {
	name := path.Join(".", header.Name)
	if header.Typeflag == tar.TypeDir {
		return root.MkdirAll(name, 0o755)
	}
	if err := root.MkdirAll(path.Dir(name), 0o755); err != nil {
		return err
	}
	if err := root.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	switch header.Typeflag {
	case tar.TypeSymlink:
		return root.Symlink(header.Linkname, name)
	case tar.TypeLink:
		return root.Link(path.Join(".", header.Linkname), name)
	case tar.TypeReg:
		file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, header.FileInfo().Mode()&0o755)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return errors.Join(err, file.Close())
	}
	return nil
}

// addSystemFiles stands in for what the agent mounts in a runtime.
func addSystemFiles(root *os.Root) error {
	if err := root.RemoveAll("." + secretsDir); err != nil {
		return err
	}
	for folder, mode := range map[string]fs.FileMode{"/dev": 0o755, "/etc": 0o755, "/tmp": 0o777 | fs.ModeSticky, secretsDir: 0o711} {
		if err := errors.Join(root.MkdirAll("."+folder, 0o755), root.Chmod("."+folder, mode)); err != nil {
			return err
		}
	}
	// An unprivileged container cannot make a device, so /dev/null becomes an empty file.
	for _, name := range []string{"/dev/null", "/etc/hosts", "/etc/resolv.conf"} {
		text, err := os.ReadFile(name)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err := root.WriteFile("."+name, text, 0o644); err != nil {
			return err
		}
	}
	return nil
}
