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
	tree := newTree(root)
	finder := &finder{tree: tree, libraryPath: libraryPath}
	for _, program := range programs {
		if err := finder.addProgram(program, 0); err != nil {
			return nil, err
		}
	}
	for _, file := range files {
		if err := tree.addAll(file, map[string]bool{}); err != nil {
			return nil, err
		}
	}
	return tree, tree.addIfPresent(caBundles...)
}

type finder struct {
	tree        *Tree
	libraryPath []string
	// The loader of the latest dynamic program. A library that is listed after a program is that program's
	// plug-in.
	loader *loader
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
		for _, interpreter := range interpreters(line) {
			if err := f.addProgram(interpreter, depth+1); err != nil {
				return fmt.Errorf("the script %s: %w", file, err)
			}
		}
		return nil
	}

	program, err := readObject(f.tree.onDisk(found.path))
	if err != nil {
		return Unsuitable(fmt.Sprintf("%s is not a program (%v); list it in Files", file, err))
	}
	if program.interpreter != "" {
		if f.loader, err = newLoader(f.tree, program.interpreter, f.libraryPath); err != nil {
			return fmt.Errorf("the interpreter of %s: %w", file, err)
		}
		// $ORIGIN is the program's folder after symbolic links are resolved.
		file = found.path
	}
	if f.loader != nil && (program.interpreter != "" || len(program.needed) > 0) {
		return f.loader.addLibraries(file, program)
	}
	if len(program.needed) > 0 {
		return Unsuitable(file + " is a library; list it after the program that loads it")
	}
	return nil
}

func (f *finder) lookUp(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, folder := range programFolders {
		file := path.Join(folder, name)
		if found, _, err := f.tree.resolve(file); err == nil && found.mode.IsRegular() && found.mode&0o111 != 0 {
			return file, nil
		}
	}
	return "", fmt.Errorf("%q is not in %s; add it to the image, or give its absolute path",
		name, strings.Join(programFolders, ":"))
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
