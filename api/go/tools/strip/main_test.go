package main

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"io"
	"testing"
)

func TestEachSegmentKeepsItsBytesAndItsPlaceInAPage(t *testing.T) {
	// As in conda-forge's rclone, debugging data lies between two segments. More of it follows them.
	segments := []elf.Prog64{{Off: 0, Filesz: page + 1}, {Off: 5*page - 4096, Filesz: 8192}, {Off: 5*page + 24, Filesz: 8}}
	program := make([]byte, 9*page+7)
	for i := range program {
		program[i] = byte(i % 251)
	}
	header := elf.Header64{Version: 1, Phoff: 64, Phentsize: 56, Phnum: 3, Shoff: 8 * page, Shnum: 40, Shstrndx: 36}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	binary.Encode(program, binary.LittleEndian, header)
	binary.Encode(program[header.Phoff:], binary.LittleEndian, segments)

	stripped, err := strip(program)
	if err != nil || len(stripped) != 4*page {
		t.Fatalf("got %d bytes, want the four pages that are in use: %v", len(stripped), err)
	}
	file, err := elf.NewFile(bytes.NewReader(stripped))
	if err != nil {
		t.Fatal(err)
	}
	for i, old := range segments[1:] {
		segment := file.Progs[i+1]
		got, _ := io.ReadAll(segment.Open())
		if !bytes.Equal(got, program[old.Off:][:old.Filesz]) || segment.Off%page != old.Off%page {
			t.Errorf("the segment at %#x is now at %#x, or has other bytes", old.Off, segment.Off)
		}
	}
	if _, err := strip(bytes.Repeat([]byte("#!/bin/sh\n"), 10)); err == nil {
		t.Error("a script was taken for a program")
	}
}
