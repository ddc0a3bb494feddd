// One memory budget for all transfers of an S3 daemon. It follows from GOMEMLIMIT, which the profiles set to half
// of the volume's memory. The other half is for the kernel's sockets and the cache's pages.

package main

import (
	"context"
	"math"
	"runtime/debug"
	"runtime/metrics"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"mountwarden.invalid/csi-driver/internal/readahead"
)

const (
	defaultHeap = 64 << 20
	// What the daemon needs for itself.
	ownHeap = 16 << 20
	// The receive buffer that Linux gives to a new socket.
	leastSocketBuffer = 128 << 10
	// No more streams than this have the buffers that the kernel chooses.
	mostFreeStreams = 4
	// A small heap lowers the least buffer, so that this many take half as much as the heap.
	crowd = 256
)

type budget struct {
	heap    int64
	blocks  *readahead.Pool
	parts   *semaphore.Weighted
	streams atomic.Int64
	// How many buffers of the kernel's largest size fit.
	freeStreams int64
}

func newBudget() *budget {
	b := &budget{heap: debug.SetMemoryLimit(-1)}
	if b.heap == math.MaxInt64 {
		b.heap = defaultHeap
	}
	// A third is left for garbage.
	blocks := int(max(0, b.heap-ownHeap) * 2 / 3 / readahead.BlockSize)
	b.blocks = readahead.NewPool(blocks, b.hasRoom)
	// A part needs no buffer but that of its connection.
	b.parts = semaphore.NewWeighted(int64(max(4, 2*blocks)))
	// These streams may take 24 MiB of the default memory. The limited streams need the rest of what sockets may have.
	b.freeStreams = min(mostFreeStreams, b.heap*3/8/largestReceiveBuffer())
	return b
}

// hasRoom is false while something else fills the heap, such as the listing of a large folder.
func (b *budget) hasRoom() bool {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	return int64(live[0].Value.Uint64()) < b.heap*3/4
}

// forStream limits the socket of a reply that waits for its reader. The kernel would let each grow to megabytes,
// and charge them to the daemon.
func (b *budget) forStream(ctx context.Context) context.Context {
	if streams := b.streams.Load(); streams > b.freeStreams {
		return withReceiveBuffer(ctx, int(max(min(leastSocketBuffer, b.heap/2/crowd), b.heap/16/streams)))
	}
	return withGrowingReceiveBuffer(ctx)
}
