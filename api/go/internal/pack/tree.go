// The selected files, each with the folders and links that lead to it.

package pack

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// The agent mounts these paths in every runtime, which hides the archive's own.
var supplied = []string{"/proc", "/sys", "/dev", "/run", "/tmp", "/etc/resolv.conf", "/etc/hosts"}

const errSupplied = Unsuitable("the agent provides that path in a runtime; keep the file elsewhere")

// maxLinks is the kernel's limit on symbolic links in one path.
const maxLinks = 40

// Tree is a subset of an image's files.
type Tree struct {
	root    string
	entries map[string]entry
}

type entry struct {
	// An absolute path. Only its last component may be a symbolic link.
	path string
	mode fs.FileMode
	// A link's final target, in the same form as path.
	target string
}

func newTree(root string) *Tree {
	return &Tree{root: root, entries: map[string]entry{}}
}

func (t *Tree) onDisk(file string) string {
	return filepath.Join(t.root, file)
}

// resolve returns the entry that a path leads to. visited has every entry on the way, including that one.
func (t *Tree) resolve(file string) (found entry, visited []entry, err error) {
	if !path.IsAbs(file) {
		return entry{}, nil, Unsuitable(fmt.Sprintf("%q is not an absolute path", file))
	}
	walk := &walk{tree: t}
	if found, err = walk.follow("/", file); err != nil {
		return entry{}, nil, fmt.Errorf("%s: %w", file, err)
	}
	return found, walk.visited, nil
}

type walk struct {
	tree    *Tree
	visited []entry
	links   int
}

func (w *walk) follow(from, file string) (entry, error) {
	if path.IsAbs(file) {
		from = "/"
	}
	at := entry{path: from, mode: fs.ModeDir}
	for name := range strings.SplitSeq(file, "/") {
		if !at.mode.IsDir() {
			return entry{}, syscall.ENOTDIR
		}
		next := path.Join(at.path, name)
		if name == "" || name == "." || name == ".." {
			at.path = next
			continue
		}
		if slices.Contains(supplied, next) {
			return entry{}, fmt.Errorf("it needs %s, but %w", next, errSupplied)
		}
		info, err := os.Lstat(w.tree.onDisk(next))
		if err != nil {
			return entry{}, err
		}
		step := entry{path: next, mode: info.Mode()}
		if at = step; step.mode.Type() == fs.ModeSymlink {
			if at, err = w.followLink(next); err != nil {
				return entry{}, err
			}
			step.target = at.path
		}
		w.visited = append(w.visited, step)
	}
	return at, nil
}

func (w *walk) followLink(link string) (entry, error) {
	if w.links++; w.links > maxLinks {
		return entry{}, syscall.ELOOP
	}
	text, err := os.Readlink(w.tree.onDisk(link))
	if err != nil {
		return entry{}, err
	}
	return w.follow(path.Dir(link), text)
}

// add adds a file with the folders and links that lead to it. A folder is added without its contents.
func (t *Tree) add(file string) (entry, error) {
	found, visited, err := t.resolve(file)
	if err != nil {
		return entry{}, err
	}
	if !found.mode.IsRegular() && !found.mode.IsDir() {
		return entry{}, Unsuitable(file + " is not a file, a folder or a link")
	}
	for _, step := range visited {
		t.entries[step.path] = step
	}
	return found, nil
}

func (t *Tree) addIfPresent(files ...string) error {
	for _, file := range files {
		if _, err := t.add(file); err != nil && !isAbsent(err) {
			return err
		}
	}
	return nil
}

// addAll adds a file or a whole folder, including the targets of links. It skips dangling links.
func (t *Tree) addAll(file string, seen map[string]bool) error {
	found, err := t.add(file)
	if err != nil || !found.mode.IsDir() || seen[found.path] {
		return err
	}
	seen[found.path] = true
	children, err := os.ReadDir(t.onDisk(found.path))
	if err != nil {
		return err
	}
	for _, child := range children {
		if err := t.addAll(path.Join(found.path, child.Name()), seen); err != nil && !isAbsent(err) {
			return err
		}
	}
	return nil
}

// addLink adds a link that the image lacks, unless the tree has that path already.
func (t *Tree) addLink(link, target string) error {
	found, err := t.add(target)
	if err != nil {
		return err
	}
	folder, err := t.addFolder(path.Dir(link))
	if err != nil {
		return err
	}
	link = path.Join(folder, path.Base(link))
	if _, isTaken := t.entries[link]; !isTaken {
		t.entries[link] = entry{path: link, mode: fs.ModeSymlink | 0o777, target: found.path}
	}
	return nil
}

// addFolder adds a folder that the image may lack, and returns its path with no link in it.
func (t *Tree) addFolder(folder string) (string, error) {
	found, err := t.add(folder)
	if err == nil && !found.mode.IsDir() {
		err = Unsuitable(folder + " is not a folder")
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return found.path, err
	}
	parent, err := t.addFolder(path.Dir(folder))
	if err != nil {
		return "", err
	}
	folder = path.Join(parent, path.Base(folder))
	t.entries[folder] = entry{path: folder, mode: fs.ModeDir | 0o755}
	return folder, nil
}

// openToAll is like `chmod -R a+rX`.
func (t *Tree) openToAll() {
	for name, entry := range t.entries {
		if entry.mode |= 0o444; entry.mode.IsDir() || entry.mode&0o111 != 0 {
			entry.mode |= 0o111
		}
		t.entries[name] = entry
	}
}

// read returns the start of a file.
func (t *Tree) read(file entry, limit int64) (string, error) {
	if !file.mode.IsRegular() {
		return "", Unsuitable(file.path + " is not a file")
	}
	reader, err := os.Open(t.onDisk(file.path))
	if err != nil {
		return "", err
	}
	defer reader.Close()
	text, err := io.ReadAll(io.LimitReader(reader, limit))
	return string(text), err
}

// glob returns the paths that match a pattern in its last component, in order.
func (t *Tree) glob(pattern string) (matches []string) {
	folder, _, err := t.resolve(path.Dir(pattern))
	if err != nil {
		return nil
	}
	children, _ := os.ReadDir(t.onDisk(folder.path))
	for _, child := range children {
		if ok, _ := path.Match(path.Base(pattern), child.Name()); ok {
			matches = append(matches, path.Join(path.Dir(pattern), child.Name()))
		}
	}
	return matches
}

// WriteTar writes the tree, parents first. No entry is below a symbolic link. Every link is relative, and
// stays inside the archive.
func (t *Tree) WriteTar(ctx context.Context, to io.Writer) error {
	archive := tar.NewWriter(cancellable{ctx, to})
	for _, name := range slices.Sorted(maps.Keys(t.entries)) {
		if err := writeEntry(archive, t.entries[name], t.onDisk(name)); err != nil {
			return fmt.Errorf("cannot pack %s: %w", name, err)
		}
	}
	return archive.Close()
}
