// The dependencies of one program as a flat list, for the project's own build tools.

package pack

import (
	"fmt"
	"slices"
)

// File is a file of an image.
type File struct {
	// Path is where a process in the image opens the file. It may lead through symbolic links.
	Path string
	// OnDisk is where this machine has the file's contents.
	OnDisk string
}

// Locate finds a file in root. It resolves symbolic links as if root were /.
func Locate(root, file string) (File, error) {
	tree := newTree(root)
	found, _, err := tree.resolve(file)
	return File{Path: file, OnDisk: tree.onDisk(found.path)}, err
}

// Dependencies returns the interpreter and the shared libraries that a program needs from root. The program itself
// may be elsewhere on disk. dlopened names further libraries that it loads at run time.
func Dependencies(root string, program File, dlopened ...string) (files []File, err error) {
	object, err := readObject(program.OnDisk)
	if err != nil {
		return nil, fmt.Errorf("%s is not a program: %w", program.Path, err)
	}
	if object.interpreter == "" {
		return nil, nil
	}
	loader, err := newLoader(newTree(root), object.interpreter, nil)
	if err != nil {
		return nil, fmt.Errorf("the interpreter of %s: %w", program.Path, err)
	}
	object.needed = append(object.needed, dlopened...)
	libraries, err := loader.neededLibraries(program.Path, object)
	if err != nil {
		return nil, err
	}
	for _, path := range slices.Concat([]string{object.interpreter}, libraries) {
		file, err := Locate(root, path)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	return files, nil
}
