// Tests of which files are packed with a program.

package pack

import (
	"bytes"
	"cmp"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const glibc, musl = "/lib64/ld.so.2", "/lib/ld-musl-x86_64.so.1"

var plain = elfFile{}.String()

type packing struct {
	image image
	// Separated by spaces. The default program is d.
	programs, files, libraryPath string
}

func (p packing) collect(t *testing.T) (*Tree, error) {
	return Collect(p.image.write(t), strings.Fields(cmp.Or(p.programs, "d")), strings.Fields(p.files), strings.Fields(p.libraryPath))
}

func TestWhatIsPacked(t *testing.T) {
	for name, test := range map[string]struct {
		packing
		want string
	}{
		"a static program and the CA bundle": {packing{image: image{
			"bin/d": plain, "bin/other": plain, "etc/ssl/cert.pem": "-> certs/all.pem", "etc/ssl/certs/all.pem": "",
			"etc/pki/tls/cert.pem": "-> dangling",
		}}, "bin/d etc/ssl/cert.pem->certs/all.pem etc/ssl/certs/all.pem"},

		"glibc with a merged usr": {packing{image: image{
			"lib": "-> usr/lib", "lib64/ld.so.2": "-> /lib/x86_64-linux-gnu/ld.so.2",
			"usr/bin/d":                              elfFile{interpreter: glibc, needs: "liba.so"}.String(),
			"usr/lib/aarch64-linux-gnu/liba.so":      elfFile{foreign: true}.String(),
			"usr/lib/x86_64-linux-gnu/ld.so.2":       plain,
			"usr/lib/x86_64-linux-gnu/liba.so":       "-> liba.so.1",
			"usr/lib/x86_64-linux-gnu/liba.so.1":     elfFile{needs: "libb.so ld.so.2"}.String(),
			"usr/lib/x86_64-linux-gnu/libb.so":       elfFile{needs: "liba.so"}.String(),
			"usr/lib/x86_64-linux-gnu/libgcc_s.so.1": plain,
			"usr/lib/x86_64-linux-gnu/libunused.so":  plain,
		}}, `lib->usr/lib lib64/ld.so.2->../usr/lib/x86_64-linux-gnu/ld.so.2 usr/bin/d usr/lib/x86_64-linux-gnu/ld.so.2
			usr/lib/x86_64-linux-gnu/liba.so->liba.so.1 usr/lib/x86_64-linux-gnu/liba.so.1
			usr/lib/x86_64-linux-gnu/libb.so usr/lib/x86_64-linux-gnu/libgcc_s.so.1`},

		"ld.so.conf, and every match that the cache may name": {packing{image: image{
			glibc: plain, "bin/d": elfFile{interpreter: glibc, needs: "liba.so"}.String(),
			"etc/ld.so.conf": "include ld.so.conf.d/*.conf /etc/ld.so.conf", "etc/ld.so.conf.d/a.conf": "/opt # /old\n",
			"etc/ld.so.cache": "", "opt/liba.so": plain, "old/liba.so": plain, "lib/liba.so": elfFile{needs: "absent.so"}.String(),
		}}, "bin/d etc/ld.so.cache lib/liba.so lib64/ld.so.2 opt/liba.so"},

		"ORIGIN is where the program really is": {packing{image: image{
			glibc: plain, "bin/d": "-> /opt/bin/d", "opt/lib/liba.so": plain, "lib/liba.so": plain,
			"opt/bin/d": elfFile{interpreter: glibc, needs: "liba.so", runpath: "/none:$ORIGIN/../lib"}.String(),
		}}, "bin/d->../opt/bin/d lib64/ld.so.2 opt/bin/d opt/lib/liba.so"},

		"RPATH is inherited, and comes before the library path": {packing{libraryPath: "/env", image: image{
			glibc: plain, "bin/d": elfFile{interpreter: glibc, needs: "liba.so", rpath: "/opt"}.String(),
			"opt/liba.so": elfFile{needs: "libb.so"}.String(), "opt/libb.so": plain, "env/libb.so": plain,
		}}, "bin/d lib64/ld.so.2 opt/liba.so opt/libb.so"},

		"RUNPATH is not inherited, and comes after the library path": {packing{libraryPath: "/env", image: image{
			glibc: plain, "bin/d": elfFile{interpreter: glibc, needs: "liba.so", runpath: "/opt"}.String(),
			"env/liba.so": elfFile{needs: "libb.so"}.String(), "opt/liba.so": plain, "opt/libb.so": plain, "lib/libb.so": plain,
		}}, "bin/d env/liba.so lib/libb.so lib64/ld.so.2"},

		"musl": {packing{image: image{
			musl: plain, "bin/d": elfFile{interpreter: musl, needs: "liba.so libc.musl-x86_64.so.1", runpath: "/opt"}.String(),
			"usr/lib/liba.so": elfFile{needs: "libb.so libc.so"}.String(), "opt/libb.so": plain, "etc/ld.so.cache": "",
		}}, "bin/d lib/ld-musl-x86_64.so.1 opt/libb.so usr/lib/liba.so"},

		"musl with a path file": {packing{image: image{
			musl: plain, "bin/d": elfFile{interpreter: musl, needs: "liba.so"}.String(),
			"etc/ld-musl-x86_64.path": "/none:/opt\n", "opt/liba.so": plain, "lib/liba.so": plain,
		}}, "bin/d etc/ld-musl-x86_64.path lib/ld-musl-x86_64.so.1 opt/liba.so"},

		"a plug-in": {packing{programs: "d /opt/plug.so", image: image{
			glibc: plain, "bin/d": elfFile{interpreter: glibc}.String(),
			"opt/plug.so": elfFile{needs: "liba.so"}.String(), "lib/liba.so": plain,
		}}, "bin/d lib/liba.so lib64/ld.so.2 opt/plug.so"},

		"a script": {packing{image: image{
			"bin/d": "#!/bin/env -S sh -e\nother", "bin/env": plain, "bin/sh": plain, "bin/other": plain,
		}}, "bin/d bin/env bin/sh"},

		"a folder with links of all kinds": {packing{files: "/etc", image: image{
			"bin/d": plain, "etc/a/b": "", "etc/a/loop": "-> ..", "etc/out": "-> ../../../share/c", "share/c": "",
			"etc/dangling": "-> none", "etc/mtab": "-> /proc/mounts", "etc/hosts": "",
		}}, "bin/d etc/a/b etc/a/loop->.. etc/out->../share/c share/c"},
	} {
		t.Run(name, func(t *testing.T) {
			tree, err := test.collect(t)
			must(t, err)
			if got, want := listing(t, archiveOf(t, tree)), strings.Join(strings.Fields(test.want), " "); got != want {
				t.Errorf("\n got %s\nwant %s", got, want)
			}
		})
	}
}

func TestWhatIsRefused(t *testing.T) {
	needy := elfFile{interpreter: glibc, needs: "liba.so"}.String()
	for want, test := range map[string]struct {
		packing
		unsuitable bool
	}{
		"/bin/d needs liba.so":       {packing{image: image{"bin/d": needy, glibc: plain}}, false},
		"the interpreter of /bin/d":  {packing{image: image{"bin/d": needy}}, false},
		`"d" is not in`:              {packing{image: image{"opt/d": plain}}, false},
		"too many levels":            {packing{image: image{"bin/d": plain, "a": "-> a"}, files: "/a"}, false},
		"/bin/d is not a program":    {packing{image: image{"bin/d": "#!/bin/d"}}, true},
		"/bin/d is a library":        {packing{image: image{"bin/d": elfFile{needs: "liba.so"}.String()}}, true},
		"/bin is not a file":         {packing{image: image{"bin/d": plain}, programs: "/bin"}, true},
		"it needs /tmp":              {packing{image: image{"bin/d": plain, "a": "-> tmp/a", "tmp/a": ""}, files: "/a"}, true},
		`"a" is not an absolute pat`: {packing{image: image{"bin/d": plain, "a": ""}, files: "a"}, true},
	} {
		_, err := test.collect(t)
		if err == nil || !strings.Contains(err.Error(), want) || errors.As(err, new(Unsuitable)) != test.unsuitable {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSpecialFilesAreRefused(t *testing.T) {
	root := t.TempDir()
	t.Chdir(root)
	listener, err := net.Listen("unix", "socket")
	must(t, err)
	defer listener.Close()
	if _, err := Collect(root, nil, []string{"/"}, nil); !errors.As(err, new(Unsuitable)) {
		t.Fatalf("got %v", err)
	}
}

func TestTheSameFilesGiveTheSameArchive(t *testing.T) {
	files := image{"bin/d": plain, "bin/e": plain, "etc/" + strings.Repeat("long", 40): "text"}
	pack := func(root string, programs ...string) []byte {
		tree, err := Collect(root, programs, []string{"/etc"}, nil)
		must(t, err)
		return archiveOf(t, tree)
	}
	first, other := pack(files.write(t), "d", "e"), files.write(t)
	must(t, os.Chtimes(filepath.Join(other, "bin/d"), time.Time{}, time.Unix(1e9, 0)))
	if !bytes.Equal(first, pack(other, "e", "d")) {
		t.Error("the archive depends on times or on the order of names")
	}
	must(t, os.Chmod(filepath.Join(other, "bin/d"), 0o700))
	if bytes.Equal(first, pack(other, "d", "e")) {
		t.Error("the archive ignores permissions")
	}
}

func TestDependenciesAreListedByThePathsThatTheLoaderOpens(t *testing.T) {
	root := image{
		"lib": "-> usr/lib", glibc: "-> /lib/ld.so", "usr/lib/ld.so": plain,
		"usr/lib/liba.so": "-> liba.so.1", "usr/lib/liba.so.1": elfFile{needs: "libb.so"}.String(),
		"usr/lib/libb.so": plain, "usr/lib/libplugin.so": plain, "usr/lib/libgcc_s.so.1": plain,
	}.write(t)
	elsewhere := image{"d": elfFile{interpreter: glibc, needs: "liba.so"}.String()}.write(t)
	program := File{Path: "/bin/d", OnDisk: elsewhere + "/d"}
	files, err := Dependencies(root, program, "libplugin.so")
	must(t, err)
	var got []string
	for _, file := range files {
		got = append(got, file.Path+"="+strings.TrimPrefix(file.OnDisk, root+"/usr/lib/"))
	}
	want := "/lib64/ld.so.2=ld.so /lib/liba.so=liba.so.1 /lib/libplugin.so=libplugin.so /lib/libb.so=libb.so"
	if strings.Join(got, " ") != want {
		t.Errorf("\n got %s\nwant %s", got, want)
	}
	if _, err := Dependencies(root, program, "absent.so"); err == nil || !strings.Contains(err.Error(), "needs absent.so") {
		t.Errorf("got %v, want the missing library", err)
	}
}
