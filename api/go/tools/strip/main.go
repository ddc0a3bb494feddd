// Command strip removes all that a loader does not read from a 64-bit program. Unlike binutils' strip it takes any
// architecture, and ignores the section table, which is damaged in conda-forge's rclone.
package main

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"log"
	"os"
	"slices"
)

// A segment must keep its offset within a page. No architecture has larger pages.
const page = 64 << 10

func main() {
	log.SetFlags(0)
	log.SetPrefix("strip: ")
	if len(os.Args) != 2 {
		log.Fatal("usage: strip PROGRAM")
	}
	program, err := os.ReadFile(os.Args[1])
	if err == nil {
		program, err = strip(program)
	}
	if err == nil {
		err = os.WriteFile(os.Args[1], program, 0o755)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// strip drops the pages that hold no part of a segment.
func strip(program []byte) ([]byte, error) {
	order := binary.LittleEndian
	var header elf.Header64
	if _, err := binary.Decode(program, order, &header); err != nil || string(header.Ident[:6]) != elf.ELFMAG+"\x02\x01" {
		return nil, errors.New("it is not a 64-bit, little-endian ELF file")
	}
	segments := make([]elf.Prog64, header.Phnum)
	if _, err := binary.Decode(program[header.Phoff:], order, segments); err != nil {
		return nil, err
	}

	var stripped []byte
	moved := slices.Clone(segments)
	for start := uint64(0); start < uint64(len(program)); start += page {
		isUsed := func(segment elf.Prog64) bool { return segment.Off < start+page && start < segment.Off+segment.Filesz }
		if slices.ContainsFunc(segments, isUsed) {
			stripped = append(stripped, program[start:min(start+page, uint64(len(program)))]...)
			continue
		}
		for i, segment := range segments {
			if segment.Off >= start+page {
				moved[i].Off -= page
			}
		}
	}

	header.Shoff, header.Shnum, header.Shstrndx = 0, 0, 0
	_, headerErr := binary.Encode(stripped, order, header)
	_, segmentsErr := binary.Encode(stripped[header.Phoff:], order, moved)
	return stripped, errors.Join(headerErr, segmentsErr)
}
