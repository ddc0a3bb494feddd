// Package readahead speeds up long downloads with parallel requests, inside one memory budget for all of them.
//
// A download begins as one stream. Once it proves long, the blocks ahead of its reader are fetched in parallel.
// Blocks are only ever a shortcut: without room for them, or if one fails, the stream goes on.
package readahead

import (
	"sync"
	"time"
)

const (
	// BlockSize is the size of one request, and of its buffer.
	BlockSize = 2 << 20
	// MostRequests is for one file. More would only load the store.
	MostRequests = 32
)

type buffer = [BlockSize]byte

// Pool shares its blocks evenly among the downloads that are being read.
type Pool struct {
	size    int
	hasRoom func() bool
	// After this time an unread download gives up its blocks, and an unread stream is renewed.
	idleTime time.Duration
	buffers  sync.Pool

	mutex          sync.Mutex
	taken, sharers int
}

// NewPool returns a pool of size blocks. It hands out none while hasRoom returns false.
func NewPool(size int, hasRoom func() bool) *Pool {
	return &Pool{size: size, hasRoom: hasRoom, idleTime: 5 * time.Second, buffers: sync.Pool{New: func() any { return new(buffer) }}}
}

func (p *Pool) addSharers(count int) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.sharers += count
}

// share returns how many blocks each sharer may hold.
func (p *Pool) share() int {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	// One block at a time would be slower than the stream.
	if p.size < 2*p.sharers {
		return 0
	}
	return min(p.size/p.sharers, MostRequests)
}

// take returns nil if no block is free.
func (p *Pool) take() *buffer {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.taken >= p.size || !p.hasRoom() {
		return nil
	}
	p.taken++
	return p.buffers.Get().(*buffer)
}

func (p *Pool) give(data *buffer) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.taken--
	p.buffers.Put(data)
}
