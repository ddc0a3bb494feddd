// One memory budget for all transfers of an S3 daemon. It follows from GOMEMLIMIT, which the profiles set to half
// of the volume's memory. The other half is for the kernel's sockets and the cache's pages.

package main

import (
	"math"
	"runtime/debug"
	"runtime/metrics"

	"golang.org/x/sync/semaphore"

	"mountwarden.invalid/csi-driver/internal/readahead"
)

const (
	defaultHeap = 64 << 20
	// What the daemon needs for itself.
	ownHeap = 16 << 20
)

type budget struct {
	heap    int64
	blocks  *readahead.Pool
	parts   *semaphore.Weighted
	streams *streams
}

func heapLimit() int64 {
	if limit := debug.SetMemoryLimit(-1); limit != math.MaxInt64 {
		return limit
	}
	return defaultHeap
}

func newBudget() *budget {
	b := &budget{heap: heapLimit()}
	// A third is left for garbage.
	blocks := int(max(0, b.heap-ownHeap) * 2 / 3 / readahead.BlockSize)
	b.blocks = readahead.NewPool(blocks, b.hasRoom)
	// A part needs no buffer but that of its connection.
	b.parts = semaphore.NewWeighted(int64(max(4, 2*blocks)))
	// Free streams may take 24 MiB of the default memory. The limited ones need the rest of what sockets may have.
	b.streams = newStreams(b.heap * 3 / 8)
	return b
}

// hasRoom is false while something else fills the heap, such as the listing of a large folder.
func (b *budget) hasRoom() bool {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	return int64(live[0].Value.Uint64()) < b.heap*3/4
}
