// Command gather copies programs and their shared libraries from a root folder to a tree. See scripts/gather.
package main

import (
	"fmt"
	"io/fs"
	"log"
	"os"
	"path"
	"path/filepath"
	"strings"

	"mountwarden.invalid/api/internal/pack"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("gather: ")
	if len(os.Args) < 4 {
		log.Fatal("usage: gather ROOT TREE FILE...")
	}
	if err := gather(os.Args[1], os.Args[2], os.Args[3:]); err != nil {
		log.Fatal(err)
	}
}

func gather(root, tree string, names []string) error {
	var program pack.File
	for _, name := range names {
		var dlopened []string
		switch {
		case strings.HasPrefix(name, "/etc/"):
			if _, err := copyFromRoot(root, tree, name, 0o644); err != nil {
				return err
			}
			continue
		case path.IsAbs(name):
			var err error
			if program, err = copyFromRoot(root, tree, name, 0o755); err != nil {
				return err
			}
		case program.Path == "":
			return fmt.Errorf("%s is not an absolute path; list a library after the program that loads it", name)
		default:
			dlopened = []string{name}
		}
		dependencies, err := pack.Dependencies(root, program, dlopened...)
		if err != nil {
			return fmt.Errorf("in %s: %w", root, err)
		}
		for _, file := range dependencies {
			if _, err := copyFromRoot(root, tree, file.Path, 0o755); err != nil {
				return err
			}
		}
	}
	return nil
}

// copyFromRoot returns the copy. It keeps a file that the tree already has, and never creates a symbolic link.
func copyFromRoot(root, tree, name string, mode fs.FileMode) (pack.File, error) {
	copied := pack.File{Path: name, OnDisk: filepath.Join(tree, name)}
	if _, err := os.Stat(copied.OnDisk); err == nil {
		return copied, nil
	}
	original, err := pack.Locate(root, name)
	if err != nil {
		return pack.File{}, err
	}
	data, err := os.ReadFile(original.OnDisk)
	if err != nil {
		return pack.File{}, err
	}
	if err := os.MkdirAll(filepath.Dir(copied.OnDisk), 0o755); err != nil {
		return pack.File{}, err
	}
	return copied, os.WriteFile(copied.OnDisk, data, mode)
}
