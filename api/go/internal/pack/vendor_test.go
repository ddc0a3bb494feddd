// Tests of what is added for a vendor's image.

package pack

import (
	"archive/tar"
	"bytes"
	"cmp"
	"os"
	"strings"
	"testing"
)

func TestWhatIsPackedFromAVendor(t *testing.T) {
	for name, test := range map[string]struct {
		packing
		searchPath, want string
		hasCertificates  bool
	}{
		"users, types and a folder of certificates, but no keys or passwords": {packing: packing{image: image{
			"bin/d": plain, "etc/passwd": "", "etc/shadow": "", "etc/mime.types": "", "etc/ssl/private/key": "",
			"etc/ssl/certs/1a.0": "-> /usr/share/ca/a.crt", "usr/share/ca/a.crt": "", "etc/ssl/certs/2b.0": "-> dangling",
		}}, want: "bin/d etc/mime.types etc/passwd etc/ssl/certs/1a.0->../../../usr/share/ca/a.crt usr/share/ca/a.crt", hasCertificates: true},

		"the image's PATH comes first": {packing: packing{image: image{"opt/bin/d": plain, "bin/d": plain}},
			searchPath: ":.:bin:/opt/bin/:/bin", want: "opt/bin/d usr/local/bin/d->../../../opt/bin/d"},

		"a path outside PATH keeps its own name": {packing: packing{programs: "//app/d", image: image{
			"app/d": "-> d-1.2", "app/d-1.2": plain, "usr/local": "-> ../var/local", "var/local/other": "",
		}}, want: "app/d->d-1.2 app/d-1.2 usr/local->../var/local var/local/bin/d->../../../app/d-1.2"},

		"a script whose interpreter is on the image's PATH": {packing: packing{image: image{
			"bin/d": "#!/bin/env python\n", "bin/env": plain, "venv/python": plain,
		}}, searchPath: "/venv", want: "bin/d bin/env usr/local/bin/python->../../../venv/python venv/python"},

		"LD_LIBRARY_PATH, and a library's own $ORIGIN": {packing: packing{libraryPath: ". /opt", image: image{
			glibc: plain, "bin/d": elfFile{interpreter: glibc, needs: "liba.so libc.so"}.String(),
			"lib64/liba.so": plain, "lib64/libc.so": plain, "opt/more/libb.so": plain,
			"opt/liba.so": elfFile{needs: "libb.so", runpath: "$ORIGIN/more"}.String(),
		}}, want: `bin/d lib64/ld.so.2 lib64/liba.so->../opt/liba.so lib64/libb.so->../opt/more/libb.so lib64/libc.so
			opt/liba.so opt/more/libb.so usr/lib/liba.so->../../opt/liba.so usr/lib/libb.so->../../opt/more/libb.so
			usr/lib/libc.so->../../lib64/libc.so`},

		"a plug-in is no program": {packing: packing{programs: "d /opt/plugin.so", image: image{
			musl: plain, "bin/d": elfFile{interpreter: musl}.String(), "opt/plugin.so": elfFile{needs: "libc.so"}.String(),
		}}, want: "bin/d lib/ld-musl-x86_64.so.1 opt/plugin.so"},
	} {
		t.Run(name, func(t *testing.T) {
			tree, err := CollectFromVendor(test.image.write(t), strings.Fields(cmp.Or(test.programs, "d")), nil,
				strings.Split(test.searchPath, ":"), strings.Fields(test.libraryPath))
			must(t, err)
			if got, want := listing(t, archiveOf(t, tree)), strings.Join(strings.Fields(test.want), " "); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
			if tree.HasCertificates() != test.hasCertificates {
				t.Errorf("HasCertificates is %v", !test.hasCertificates)
			}
		})
	}
}

func TestAnyUserCanRunWhatOnlyTheVendorsUserCould(t *testing.T) {
	root := image{"bin/d": plain, "etc/passwd": ""}.write(t)
	for file, mode := range map[string]os.FileMode{"/bin": 0o700, "/bin/d": 0o500 | os.ModeSetuid, "/etc": 0o750, "/etc/passwd": 0o600} {
		must(t, os.Chmod(root+file, mode))
	}
	tree, err := CollectFromVendor(root, []string{"d"}, nil, nil, nil)
	must(t, err)
	archive := tar.NewReader(bytes.NewReader(archiveOf(t, tree)))
	for _, want := range []int64{0o755, 0o555, 0o755, 0o644} {
		entry, err := archive.Next()
		must(t, err)
		if entry.Mode != want {
			t.Errorf("%s has the mode %o, want %o", entry.Name, entry.Mode, want)
		}
	}
}
