// Reading an ELF file's interpreter, libraries and search paths.

package pack

import (
	"debug/elf"
	"errors"
	"io"
	"strings"
)

type object struct {
	class          elf.Class
	machine        elf.Machine
	interpreter    string
	needed         []string
	rpath, runpath []string
}

// readObject reads segments, as a loader does. File.ImportedLibraries reads sections, which a stripped file
// may lack.
func readObject(name string) (*object, error) {
	file, err := elf.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	object := &object{class: file.Class, machine: file.Machine}
	for _, segment := range file.Progs {
		switch segment.Type {
		case elf.PT_INTERP:
			object.interpreter, err = readString(segment, 0)
		case elf.PT_DYNAMIC:
			err = object.readDynamic(file, segment)
		}
		if err != nil {
			return nil, err
		}
	}
	return object, nil
}

func (o *object) readDynamic(file *elf.File, segment *elf.Prog) error {
	data, err := io.ReadAll(segment.Open())
	if err != nil {
		return err
	}
	size, word := 8, file.ByteOrder.Uint64
	if file.Class == elf.ELFCLASS32 {
		size, word = 4, func(data []byte) uint64 { return uint64(file.ByteOrder.Uint32(data)) }
	}
	values := map[elf.DynTag][]uint64{}
	for ; len(data) >= 2*size && elf.DynTag(word(data)) != elf.DT_NULL; data = data[2*size:] {
		tag := elf.DynTag(word(data))
		values[tag] = append(values[tag], word(data[size:]))
	}
	for tag, list := range map[elf.DynTag]*[]string{elf.DT_NEEDED: &o.needed, elf.DT_RPATH: &o.rpath, elf.DT_RUNPATH: &o.runpath} {
		for _, offset := range values[tag] {
			if len(values[elf.DT_STRTAB]) == 0 {
				return errors.New("it has no string table")
			}
			text, err := stringAt(file, values[elf.DT_STRTAB][0]+offset)
			if err != nil {
				return err
			}
			*list = append(*list, strings.Split(text, ":")...)
		}
	}
	return nil
}

func stringAt(file *elf.File, address uint64) (string, error) {
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_LOAD && address >= segment.Vaddr && address-segment.Vaddr < segment.Filesz {
			return readString(segment, int64(address-segment.Vaddr))
		}
	}
	return "", errors.New("its string table is damaged")
}

func readString(segment *elf.Prog, offset int64) (string, error) {
	data, err := io.ReadAll(io.NewSectionReader(segment, offset, 64<<10))
	text, _, _ := strings.Cut(string(data), "\x00")
	return text, err
}
