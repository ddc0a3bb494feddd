// One download: its stream, and the blocks ahead of its reader.

package readahead

import (
	"context"
	"io"
	"slices"
	"sync"
	"time"
)

const (
	// A reader that stops before this many bytes costs only one request.
	proof = 1 << 20
	// The blocks reach at most this many times as far as the reader has come, so little is fetched in vain.
	growth = 4
)

// Source is the version of an object that a download began with. Its requests fail once the object has changed.
// Offsets count from the download's start.
type Source interface {
	// Part requests a block.
	Part(ctx context.Context, offset, end int64) (io.ReadCloser, error)
	// Rest requests a stream.
	Rest(ctx context.Context, offset int64) (io.ReadCloser, error)
}

type download struct {
	ctx    context.Context
	pool   *Pool
	source Source
	length int64
	idle   *time.Timer

	mutex  sync.Mutex
	offset int64
	// The stream stays open while blocks overtake it. If the object is replaced or deleted, only the stream can
	// still deliver it.
	stream       io.ReadCloser
	streamOffset int64
	streamUsed   time.Time
	// In order, with no gaps.
	blocks []*block
	// The bytes read since the download was last idle.
	run                  int64
	isSharer, hasGivenUp bool
}

// SpeedUp returns a reader of the same bytes as stream, which is expected to have this length.
func (p *Pool) SpeedUp(ctx context.Context, stream io.ReadCloser, length int64, source Source) io.ReadCloser {
	d := &download{ctx: ctx, pool: p, source: source, length: length, stream: stream}
	d.idle = time.AfterFunc(p.idleTime, func() {
		d.mutex.Lock()
		defer d.mutex.Unlock()
		d.leavePool()
	})
	return d
}

func (d *download) Read(into []byte) (count int, err error) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.idle.Stop()
	defer d.idle.Reset(d.pool.idleTime)
	d.keepStreamAlive()
	d.fetchAhead()
	if d.awaitBlock() {
		count = d.readBlock(into)
	} else {
		count, err = d.readStream(into)
	}
	d.offset += int64(count)
	d.run += int64(count)
	return count, err
}

// keepStreamAlive renews an overtaken stream, or else returns to it. A server drops a stream that is not read.
func (d *download) keepStreamAlive() {
	if len(d.blocks) > 0 && d.streamOffset < d.offset && time.Since(d.streamUsed) > d.pool.idleTime {
		if d.renewStream(); d.streamOffset < d.offset {
			d.giveUp()
		}
	}
}

func (d *download) giveUp() {
	d.hasGivenUp = true
	d.leavePool()
}

func (d *download) fetchAhead() {
	if d.length <= proof+BlockSize || d.hasGivenUp {
		return
	}
	if !d.isSharer {
		d.isSharer = true
		d.pool.addSharers(1)
	}
	share := d.pool.share()
	// In a crowd, the reader would take long to use these up, and the crowd needs the memory.
	d.keepOnly(2*share + 1)
	// The stream keeps the reader busy until the first block arrives.
	next := d.offset + BlockSize
	if len(d.blocks) > 0 {
		next = d.blocks[len(d.blocks)-1].end
	}
	for ; d.run >= proof && len(d.blocks) < share && next < min(d.length, d.offset+growth*d.run); next += BlockSize {
		data := d.pool.take()
		if data == nil {
			return
		}
		d.blocks = append(d.blocks, fetch(d.ctx, d.source, next, min(next+BlockSize, d.length), data))
	}
}

// awaitBlock reports whether the first block has the next bytes.
func (d *download) awaitBlock() bool {
	if len(d.blocks) == 0 || d.offset < d.blocks[0].offset {
		return false
	}
	if <-d.blocks[0].done; d.blocks[0].err != nil {
		d.giveUp()
	}
	return !d.hasGivenUp
}

func (d *download) readBlock(into []byte) int {
	first := d.blocks[0]
	count := copy(into, first.data[d.offset-first.offset:first.end-first.offset])
	if d.offset+int64(count) == first.end {
		first.release(d.pool)
		d.blocks = slices.Delete(d.blocks, 0, 1)
	}
	return count
}

func (d *download) readStream(into []byte) (int, error) {
	if d.streamOffset < d.offset {
		if d.offset == d.length {
			return 0, io.EOF
		}
		d.renewStream()
		skipped, err := io.CopyN(io.Discard, d.stream, d.offset-d.streamOffset)
		if d.streamOffset += skipped; err != nil {
			return 0, err
		}
	}
	if len(d.blocks) > 0 {
		into = into[:min(int64(len(into)), d.blocks[0].offset-d.offset)]
	}
	count, err := d.stream.Read(into)
	d.streamOffset += int64(count)
	d.streamUsed = time.Now()
	return count, err
}

// renewStream moves the stream to the reader's offset, if the source allows it.
func (d *download) renewStream() {
	if stream, err := d.source.Rest(d.ctx, d.offset); err == nil {
		d.stream.Close()
		d.stream, d.streamOffset = stream, d.offset
	}
	d.streamUsed = time.Now()
}

func (d *download) keepOnly(count int) {
	for len(d.blocks) > count {
		go d.blocks[len(d.blocks)-1].release(d.pool)
		d.blocks = slices.Delete(d.blocks, len(d.blocks)-1, len(d.blocks))
	}
}

func (d *download) leavePool() {
	d.keepOnly(0)
	if d.isSharer {
		d.pool.addSharers(-1)
	}
	d.run, d.isSharer = 0, false
}

func (d *download) Close() error {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.idle.Stop()
	d.leavePool()
	return d.stream.Close()
}
