// Finding shared libraries where the loaders of glibc and musl would.

package pack

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
)

// glibc opens these with dlopen: the first to cancel a thread, which libfuse does at every unmount,
// and the others, before version 2.34, to look up a host or a user.
var glibcModules = []string{"libgcc_s.so.1", "libnss_dns.so.2", "libnss_files.so.2"}

// musl's loader is itself all of these.
var partOfMusl = regexp.MustCompile(`^lib(c|pthread|rt|m|dl|util|xnet)\.`)

const maxConfigBytes = 1 << 20

type loader struct {
	tree        *Tree
	musl        bool
	libraryPath []string
	system      []string
	// The names that have been found. A loader looks for each only once.
	loaded map[string]bool
}

// user is a file whose libraries are still to be found.
type user struct {
	*object
	path string
	// The RPATH folders of those that led to it.
	inherited []string
	// The program may never load it, so what it lacks is no error.
	optional bool
}

func newLoader(tree *Tree, interpreter string, libraryPath []string) (*loader, error) {
	found, err := tree.add(interpreter)
	if err != nil {
		return nil, err
	}
	name := path.Base(interpreter)
	l := &loader{tree: tree, libraryPath: libraryPath, loaded: map[string]bool{name: true}}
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
		[]string{"/lib64", "/usr/lib64", "/lib", "/usr/lib", path.Dir(found.path)})
	// The loader knows the folders of ld.so.conf only through the cache.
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

// addLibraries goes breadth first, as a loader does: that decides whose RUNPATH finds a name.
func (l *loader) addLibraries(file string, program *object) error {
	users := []user{{object: program, path: file}}
	if err := l.addNeeded(users); err != nil || l.musl {
		return err
	}
	modules := &object{class: program.class, machine: program.machine, needed: glibcModules}
	return l.addNeeded([]user{{object: modules, path: file, optional: true}})
}

func (l *loader) addNeeded(queue []user) error {
	for ; len(queue) > 0; queue = queue[1:] {
		by := queue[0]
		for _, name := range by.needed {
			if l.loaded[name] || l.musl && partOfMusl.MatchString(name) {
				continue
			}
			libraries := l.search(name, by)
			if len(libraries) == 0 && !by.optional {
				return fmt.Errorf("%s needs %s, which is in none of its library folders; add it to the image", by.path, name)
			}
			for _, library := range libraries {
				if _, err := l.tree.add(library.path); err != nil {
					return err
				}
				l.loaded[name] = true
			}
			queue = append(queue, libraries...)
		}
	}
	return nil
}

// search returns the file that a name stands for. Among glibc's system folders it returns every
// match, because which of them counts depends on the cache and on how the loader was built.
func (l *loader) search(name string, by user) (matches []user) {
	var first, passedOn []string
	switch {
	case l.musl:
		passedOn = slices.Concat(by.expand(by.runpath), by.expand(by.rpath), by.inherited)
		first = slices.Concat(l.libraryPath, passedOn, l.system)
	case len(by.runpath) > 0:
		passedOn = by.inherited
		first = slices.Concat(l.libraryPath, by.expand(by.runpath))
	default:
		passedOn = slices.Concat(by.expand(by.rpath), by.inherited)
		first = slices.Concat(passedOn, l.libraryPath)
	}
	try := func(file string) bool {
		found, _, err := l.tree.resolve(file)
		if err != nil || !found.mode.IsRegular() {
			return false
		}
		library, err := readObject(l.tree.onDisk(found.path))
		if err != nil || library.class != by.class || library.machine != by.machine {
			return false
		}
		matches = append(matches, user{library, file, passedOn, by.optional || len(matches) > 0})
		return true
	}
	if strings.Contains(name, "/") {
		try(by.expand([]string{name})[0])
		return matches
	}
	// Not path.Join: `..` after a link does not lead to the link's folder.
	if !slices.ContainsFunc(first, func(folder string) bool { return try(folder + "/" + name) }) && !l.musl {
		for _, folder := range l.system {
			try(folder + "/" + name)
		}
	}
	return matches
}

func (u user) expand(paths []string) (expanded []string) {
	origin := u.path[:strings.LastIndex(u.path, "/")]
	replacer := strings.NewReplacer("$ORIGIN", origin, "${ORIGIN}", origin)
	for _, text := range paths {
		expanded = append(expanded, replacer.Replace(text))
	}
	return expanded
}
