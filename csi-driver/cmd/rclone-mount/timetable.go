// The modification times of the latest objects that this node has stored. They are kept in a file, so that they
// outlast the daemon.

package main

import (
	"crypto/sha256"
	"encoding/binary"
	"os"
	"slices"
	"sync"
	"time"
)

const (
	// An entry has half of a key's hash, then seconds and nanoseconds.
	hashSize, entrySize = 16, 32
	// The first byte of a hash picks a page, so the file has at most 256. Each page has its newest entry first.
	pageSize = 4096
)

// timeTable ignores errors, because a file without an entry just shows the time of its upload.
type timeTable struct {
	mutex sync.Mutex
	file  *os.File
}

func openTimeTable(path string) *timeTable {
	file, _ := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	return &timeTable{file: file}
}

func (t *timeTable) pageOf(key string) (hash, page []byte, offset int64) {
	sum := sha256.Sum256([]byte(key))
	page, offset = make([]byte, pageSize), int64(sum[0])*pageSize
	t.file.ReadAt(page, offset)
	return sum[:hashSize], page, offset
}

func (t *timeTable) put(key string, modified time.Time) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	hash, page, offset := t.pageOf(key)
	entry := binary.BigEndian.AppendUint64(hash, uint64(modified.Unix()))
	entry = binary.BigEndian.AppendUint64(entry, uint64(modified.Nanosecond()))
	t.file.WriteAt(append(entry, page[:pageSize-entrySize]...), offset)
}

func (t *timeTable) get(key string) (modified time.Time, isKnown bool) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	hash, page, _ := t.pageOf(key)
	for entry := range slices.Chunk(page, entrySize) {
		if value := entry[hashSize:]; slices.Equal(entry[:hashSize], hash) {
			return time.Unix(int64(binary.BigEndian.Uint64(value)), int64(binary.BigEndian.Uint64(value[8:]))), true
		}
	}
	return time.Time{}, false
}
