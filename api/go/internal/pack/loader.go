// Finding shared libraries in the same way as the loaders of glibc and musl.

package pack

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
)

// glibcModules are the libraries that glibc loads with dlopen. It needs libgcc_s to cancel a thread, which
// libfuse does at every unmount. Before version 2.34, it needs the others to look up a host or a user.
var glibcModules = []string{"libgcc_s.so.1", "libnss_dns.so.2", "libnss_files.so.2"}

// musl's loader provides all of these libraries itself.
var partOfMusl = regexp.MustCompile(`^lib(c|pthread|rt|m|dl|util|xnet)\.`)

const maxConfigBytes = 1 << 20

type loader struct {
	tree        *Tree
	musl        bool
	libraryPath []string
	system      []string
	// The folder of the loader's own file, which most loaders search by default.
	home string
	// The library names that have been found. A loader searches for each name only once.
	loaded map[string]bool
	// The first match for each of those names, in the order in which they were found.
	libraries []string
}

// dependent is an ELF file whose libraries have not been found yet.
type dependent struct {
	*object
	path string
	// The RPATH folders of the files that loaded this one.
	inherited []string
	// The program may never load this file, so a missing library is not an error.
	optional bool
}

func newLoader(tree *Tree, interpreter string, libraryPath []string) (*loader, error) {
	found, err := tree.add(interpreter)
	if err != nil {
		return nil, err
	}
	name := path.Base(interpreter)
	l := &loader{tree: tree, libraryPath: libraryPath, home: path.Dir(found.path), loaded: map[string]bool{name: true}}
	if l.musl = strings.HasPrefix(name, "ld-musl-"); l.musl {
		config := path.Join(path.Dir(interpreter), "../etc", strings.TrimSuffix(name, ".so.1")+".path")
		l.system = []string{"/lib", "/usr/local/lib", "/usr/lib"}
		if text, ok := l.readConfig(config); ok {
			l.system = strings.FieldsFunc(text, func(c rune) bool { return c == ':' || c == '\n' })
		}
		return l, tree.addIfPresent(config)
	}
	l.system = slices.Concat(l.configuredFolders("/etc/ld.so.conf", map[string]bool{}),
		tree.glob("/lib/*-linux-gnu*"), tree.glob("/usr/lib/*-linux-gnu*"),
		[]string{"/lib64", "/usr/lib64", "/lib", "/usr/lib", l.home})
	// The loader learns the folders of ld.so.conf only from the cache.
	return l, tree.addIfPresent("/etc/ld.so.cache", "/etc/nsswitch.conf")
}

func (l *loader) readConfig(file string) (string, bool) {
	found, _, err := l.tree.resolve(file)
	if err != nil {
		return "", false
	}
	text, err := l.tree.read(found, maxConfigBytes)
	return text, err == nil
}

func (l *loader) configuredFolders(file string, seen map[string]bool) (folders []string) {
	if seen[file] {
		return nil
	}
	seen[file] = true
	text, _ := l.readConfig(file)
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		words := strings.Fields(line)
		if len(words) == 0 || words[0] != "include" {
			folders = append(folders, words...)
			continue
		}
		for _, pattern := range words[1:] {
			if !path.IsAbs(pattern) {
				pattern = path.Join(path.Dir(file), pattern)
			}
			for _, included := range l.tree.glob(pattern) {
				folders = append(folders, l.configuredFolders(included, seen)...)
			}
		}
	}
	return folders
}

// addLibraries searches breadth first, as a loader does. The order decides whose RUNPATH finds a library.
func (l *loader) addLibraries(file string, program *object) error {
	dependents := []dependent{{object: program, path: file}}
	if err := l.addNeeded(dependents); err != nil || l.musl {
		return err
	}
	modules := &object{class: program.class, machine: program.machine, needed: glibcModules}
	return l.addNeeded([]dependent{{object: modules, path: file, optional: true}})
}

// neededLibraries returns the paths of the libraries that a program lists, directly or not. Unlike addLibraries,
// it leaves out the modules that glibc loads with dlopen.
func (l *loader) neededLibraries(file string, program *object) ([]string, error) {
	// glibc lists its loader as a library too.
	clear(l.loaded)
	err := l.addNeeded([]dependent{{object: program, path: file}})
	return l.libraries, err
}

func (l *loader) addNeeded(queue []dependent) error {
	for ; len(queue) > 0; queue = queue[1:] {
		parent := queue[0]
		for _, name := range parent.needed {
			if l.loaded[name] || l.musl && partOfMusl.MatchString(name) {
				continue
			}
			libraries := l.search(name, parent)
			if len(libraries) == 0 && !parent.optional {
				return fmt.Errorf("%s needs %s, which is in none of its library folders; add it to the image", parent.path, name)
			}
			for _, library := range libraries {
				if _, err := l.tree.add(library.path); err != nil {
					return err
				}
				l.loaded[name] = true
			}
			if len(libraries) > 0 {
				l.libraries = append(l.libraries, libraries[0].path)
			}
			queue = append(queue, libraries...)
		}
	}
	return nil
}

// search returns the file that a library name resolves to. In glibc's system folders it returns every match,
// because the loader's choice depends on its cache and on how it was built.
func (l *loader) search(name string, parent dependent) (matches []dependent) {
	var first, inherited []string
	switch {
	case l.musl:
		inherited = slices.Concat(parent.expand(parent.runpath), parent.expand(parent.rpath), parent.inherited)
		first = slices.Concat(l.libraryPath, inherited, l.system)
	case len(parent.runpath) > 0:
		inherited = parent.inherited
		first = slices.Concat(l.libraryPath, parent.expand(parent.runpath))
	default:
		inherited = slices.Concat(parent.expand(parent.rpath), parent.inherited)
		first = slices.Concat(inherited, l.libraryPath)
	}
	try := func(file string) bool {
		found, _, err := l.tree.resolve(file)
		if err != nil || !found.mode.IsRegular() {
			return false
		}
		library, err := readObject(l.tree.onDisk(found.path))
		if err != nil || library.class != parent.class || library.machine != parent.machine {
			return false
		}
		matches = append(matches, dependent{library, file, inherited, parent.optional || len(matches) > 0})
		return true
	}
	if strings.Contains(name, "/") {
		try(parent.expand([]string{name})[0])
		return matches
	}
	// path.Join would be wrong here, because `..` after a symbolic link does not lead to the link's folder.
	if !slices.ContainsFunc(first, func(folder string) bool { return try(folder + "/" + name) }) && !l.musl {
		for _, folder := range l.system {
			try(folder + "/" + name)
		}
	}
	return matches
}

func (u dependent) expand(paths []string) (expanded []string) {
	origin := u.path[:strings.LastIndex(u.path, "/")]
	replacer := strings.NewReplacer("$ORIGIN", origin, "${ORIGIN}", origin)
	for _, text := range paths {
		expanded = append(expanded, replacer.Replace(text))
	}
	return expanded
}
