// Package pack finds the files that programs need in order to run, and writes them as a tar.
package pack

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
)

// caBundles lists where distributions keep the CA bundle, and the links through which OpenSSL finds it.
var caBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt",
	"/etc/ssl/ca-bundle.pem",
	"/etc/ssl/cert.pem",
	"/etc/pki/tls/certs/ca-bundle.crt",
	"/etc/pki/tls/cert.pem",
	"/usr/lib/ssl/cert.pem",
}

// programFolders is a runtime's PATH. Using it instead of the driver's PATH ensures that a name also works as
// argv[0].
var programFolders = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}

// Unsuitable is the error for a file that can never be part of a runtime.
type Unsuitable string

func (u Unsuitable) Error() string { return string(u) }

// Collect returns the programs with their dependencies, the files, and the CA bundle. It resolves every path
// and symbolic link as if root were /.
func Collect(root string, programs, files, libraryPath []string) (*Tree, error) {
	finder := &finder{tree: newTree(root), searchPath: programFolders, libraryPath: libraryPath}
	return finder.tree, finder.collect(programs, files)
}

type finder struct {
	tree                    *Tree
	searchPath, libraryPath []string
	// The programs and scripts that have been added, by the paths at which they were found.
	programs []string
	// The loader of each dynamic program. A library that is listed after a program is that program's plug-in.
	loaders []*loader
}

func (f *finder) collect(programs, files []string) error {
	for _, program := range programs {
		if err := f.addProgram(program, 0); err != nil {
			return err
		}
	}
	for _, file := range files {
		if err := f.tree.addAll(file, map[string]bool{}); err != nil {
			return err
		}
	}
	return f.tree.addIfPresent(caBundles...)
}

// maxScriptDepth is the kernel's limit on nested interpreters.
const maxScriptDepth = 5

func (f *finder) addProgram(name string, depth int) error {
	file, err := f.lookUp(name)
	if err != nil {
		return err
	}
	found, err := f.tree.add(file)
	if err != nil {
		return err
	}
	head, err := f.tree.read(found, 256)
	if err != nil {
		return err
	}
	if line, ok := strings.CutPrefix(head, "#!"); ok && depth < maxScriptDepth {
		f.programs = append(f.programs, file)
		for _, interpreter := range interpreters(line) {
			if err := f.addProgram(interpreter, depth+1); err != nil {
				return fmt.Errorf("the script %s: %w", file, err)
			}
		}
		return nil
	}

	program, err := readObject(f.tree.onDisk(found.path))
	if err != nil {
		return Unsuitable(fmt.Sprintf("%s is not a program (%v); list it among the files", file, err))
	}
	if program.interpreter == "" && len(program.needed) > 0 {
		if len(f.loaders) == 0 {
			return Unsuitable(file + " is a library; list it after the program that loads it")
		}
		return f.loaders[len(f.loaders)-1].addLibraries(file, program)
	}
	f.programs = append(f.programs, file)
	if program.interpreter == "" {
		return nil
	}
	loader, err := newLoader(f.tree, program.interpreter, f.libraryPath)
	if err != nil {
		return fmt.Errorf("the interpreter of %s: %w", file, err)
	}
	f.loaders = append(f.loaders, loader)
	// $ORIGIN is the program's folder after symbolic links are resolved.
	return loader.addLibraries(found.path, program)
}

func (f *finder) lookUp(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, folder := range f.searchPath {
		file := path.Join(folder, name)
		if found, _, err := f.tree.resolve(file); err == nil && found.mode.IsRegular() && found.mode&0o111 != 0 {
			return file, nil
		}
	}
	return "", fmt.Errorf("%q is not in %s; add it to the image, or give its absolute path",
		name, strings.Join(f.searchPath, ":"))
}

// interpreters returns what a #! line runs: its first word and, for env, the program after that.
func interpreters(text string) []string {
	line, _, _ := strings.Cut(text, "\n")
	words := strings.Fields(line)
	if len(words) > 0 && path.Base(words[0]) == "env" {
		for _, word := range words[1:] {
			if !strings.HasPrefix(word, "-") && !strings.Contains(word, "=") {
				return []string{words[0], word}
			}
		}
	}
	return words[:min(1, len(words))]
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, errSupplied)
}
