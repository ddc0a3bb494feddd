// The files that have been chosen, each with the folders and links that lead to it.

package pack

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// What the agent puts into every runtime, over whatever the archive has there.
var supplied = []string{"/proc", "/sys", "/dev", "/run", "/tmp", "/etc/resolv.conf", "/etc/hosts"}

const errSupplied = Unsuitable("the agent supplies that in a runtime; keep the file elsewhere")

// As in the kernel.
const maxLinks = 40

// Tree is a part of an image.
type Tree struct {
	root    string
	entries map[string]entry
}

type entry struct {
	// Absolute, and with no link before its last component.
	path string
	mode fs.FileMode
	// Where a link leads in the end, as such a path.
	target string
}

func (t *Tree) onDisk(file string) string {
	return filepath.Join(t.root, file)
}

// resolve returns what a path leads to, and every entry on the way, itself included.
func (t *Tree) resolve(file string) (found entry, way []entry, err error) {
	if !path.IsAbs(file) {
		return entry{}, nil, Unsuitable(fmt.Sprintf("%q is not an absolute path", file))
	}
	walk := &walk{tree: t}
	if found, err = walk.follow("/", file); err != nil {
		return entry{}, nil, fmt.Errorf("%s: %w", file, err)
	}
	return found, walk.way, nil
}

type walk struct {
	tree  *Tree
	way   []entry
	links int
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
		w.way = append(w.way, step)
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

// add makes a path work in the archive. A folder comes without what is in it.
func (t *Tree) add(file string) (entry, error) {
	found, way, err := t.resolve(file)
	if err != nil {
		return entry{}, err
	}
	if !found.mode.IsRegular() && !found.mode.IsDir() {
		return entry{}, Unsuitable(file + " is not a file, a folder or a link")
	}
	for _, step := range way {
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

// addAll adds a file or a whole folder, with what its links lead to. Links that dangle are left out.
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
