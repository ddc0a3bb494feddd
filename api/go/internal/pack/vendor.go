// Packing a program from a vendor's image, so that it runs without that image's variables and user.

package pack

import (
	"path"
	"slices"
	"strings"
)

// caFolders lists where TLS libraries look for certificates besides the bundles.
var caFolders = []string{"/etc/ssl/certs", "/etc/pki/tls/certs", "/usr/lib/ssl/certs"}

// commonFiles are read by many daemons, and are small.
var commonFiles = []string{"/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/mime.types"}

// CollectFromVendor is like [Collect] for an image with the given PATH and LD_LIBRARY_PATH. A unit has neither, so
// links put each program on a runtime's PATH, and each library where its loader looks by default.
func CollectFromVendor(root string, programs, files, searchPath, libraryPath []string) (*Tree, error) {
	tree := newTree(root)
	finder := &finder{tree: tree, searchPath: absolute(searchPath, programFolders), libraryPath: absolute(libraryPath)}
	if err := finder.collect(programs, files); err != nil {
		return nil, err
	}
	for _, file := range slices.Concat(commonFiles, caFolders) {
		if err := tree.addAll(file, map[string]bool{}); err != nil && !isAbsent(err) {
			return nil, err
		}
	}
	for _, program := range finder.programs {
		if !slices.Contains(programFolders, path.Dir(program)) {
			if err := tree.addLink(path.Join("/usr/local/bin", path.Base(program)), program); err != nil {
				return nil, err
			}
		}
	}
	if len(finder.libraryPath) > 0 {
		for _, loader := range finder.loaders {
			// Link them all. $ORIGIN is now the link's folder, so a library would not find its own libraries.
			for _, library := range loader.libraries {
				// Debian's loader does not search /lib64, where an image may have a plain copy of it.
				for _, folder := range []string{loader.home, "/usr/lib"} {
					if err := tree.addLink(path.Join(folder, path.Base(library)), library); err != nil {
						return nil, err
					}
				}
			}
		}
	}
	// Root owns every file of a runtime, and the daemon may be another user.
	tree.openToAll()
	return tree, nil
}

// absolute joins lists of folders. It drops repeats, and those that depend on the working directory.
func absolute(lists ...[]string) (folders []string) {
	for _, folder := range slices.Concat(lists...) {
		if path.IsAbs(folder) && !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	return folders
}

// HasCertificates reports whether the tree has a file where TLS libraries look for CAs.
func (t *Tree) HasCertificates() bool {
	for name, entry := range t.entries {
		isInside := func(folder string) bool { return strings.HasPrefix(name, folder+"/") }
		if !entry.mode.IsDir() && (slices.Contains(caBundles, name) || slices.ContainsFunc(caFolders, isInside)) {
			return true
		}
	}
	return false
}
