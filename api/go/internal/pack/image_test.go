// Small synthetic images. Their ELF files contain only what a loader reads.

package pack

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
)

// image maps paths to contents, or to "-> TARGET" for links.
type image map[string]string

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (i image) write(t *testing.T) string {
	root := t.TempDir()
	for name, content := range i {
		file := filepath.Join(root, name)
		must(t, os.MkdirAll(filepath.Dir(file), 0o755))
		if target, ok := strings.CutPrefix(content, "-> "); ok {
			must(t, os.Symlink(target, file))
		} else {
			must(t, os.WriteFile(file, []byte(content), 0o755))
		}
	}
	return root
}

type elfFile struct {
	interpreter, needs, rpath, runpath string
	foreign                            bool
}

// String returns the file's bytes. It has no sections, and its addresses differ from its offsets.
func (f elfFile) String() string {
	const base, headerSize, segmentSize = 0x10000, 64, 56
	const textOffset = headerSize + 3*segmentSize
	text := f.interpreter + "\x00"
	dynamic := []elf.Dyn64{{Tag: int64(elf.DT_STRTAB), Val: base + textOffset}}
	for i, words := range []string{f.needs, f.rpath, f.runpath} {
		for _, word := range strings.Fields(words) {
			tag := []elf.DynTag{elf.DT_NEEDED, elf.DT_RPATH, elf.DT_RUNPATH}[i]
			dynamic = append(dynamic, elf.Dyn64{Tag: int64(tag), Val: uint64(len(text))})
			text += word + "\x00"
		}
	}
	dynamicOffset := uint64(textOffset + len(text))
	segments := []elf.Prog64{
		{Type: uint32(elf.PT_LOAD), Vaddr: base, Filesz: dynamicOffset},
		{Type: uint32(elf.PT_INTERP), Off: textOffset, Filesz: uint64(len(f.interpreter))},
		{Type: uint32(elf.PT_DYNAMIC), Off: dynamicOffset, Filesz: uint64(16 * len(dynamic))},
	}
	header := elf.Header64{Machine: uint16(elf.EM_X86_64), Version: 1, Phoff: headerSize, Phentsize: segmentSize, Phnum: 3}
	copy(header.Ident[:], "\x7fELF\x02\x01\x01")
	if f.foreign {
		header.Machine = uint16(elf.EM_AARCH64)
	}
	var data bytes.Buffer
	for _, part := range []any{header, segments, []byte(text), dynamic} {
		binary.Write(&data, binary.LittleEndian, part)
	}
	return data.String()
}

func archiveOf(t *testing.T, tree *Tree) []byte {
	var data bytes.Buffer
	must(t, tree.WriteTar(t.Context(), &data))
	return data.Bytes()
}

// listing returns an archive's files and links. It also checks the rules that every archive must follow.
func listing(t *testing.T, data []byte) string {
	t.Helper()
	var names []string
	folders := map[string]bool{".": true}
	for archive := tar.NewReader(bytes.NewReader(data)); ; {
		entry, err := archive.Next()
		if err == io.EOF {
			return strings.Join(names, " ")
		}
		must(t, err)
		name := path.Clean(entry.Name)
		if !filepath.IsLocal(name) || !folders[path.Dir(name)] {
			t.Errorf("%s is not in a folder that came before it", name)
		}
		switch entry.Typeflag {
		case tar.TypeDir:
			folders[name] = true
		case tar.TypeSymlink:
			names = append(names, name+"->"+entry.Linkname)
		case tar.TypeReg:
			names = append(names, name)
		default:
			t.Errorf("%s has the type %c", name, entry.Typeflag)
		}
	}
}
