package readahead

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

var content = func() []byte {
	data := make([]byte, 20*BlockSize+12345)
	rand.NewChaCha8([32]byte{}).Read(data)
	return data
}()

type server struct {
	parts, streams           atomic.Int32
	hasChanged, ignoresRange atomic.Bool
}

func (s *server) reply(offset, end int64) (io.ReadCloser, error) {
	if s.hasChanged.Load() {
		return nil, errors.New("changed")
	} else if s.ignoresRange.Load() {
		offset, end = 0, int64(len(content))
	}
	return io.NopCloser(bytes.NewReader(content[offset:end])), nil
}

func (s *server) Part(_ context.Context, offset, end int64) (io.ReadCloser, error) {
	s.parts.Add(1)
	return s.reply(offset, end)
}

func (s *server) Rest(_ context.Context, offset int64) (io.ReadCloser, error) {
	s.streams.Add(1)
	return s.reply(offset, int64(len(content)))
}

// reader checks each byte that it reads.
type reader struct {
	server
	t        *testing.T
	download io.ReadCloser
	offset   int
}

func open(t *testing.T, pool *Pool) *reader {
	r := &reader{t: t}
	r.download = pool.SpeedUp(t.Context(), io.NopCloser(bytes.NewReader(content)), int64(len(content)), r)
	t.Cleanup(func() { r.download.Close() })
	return r
}

// read returns once all requests are answered.
func (r *reader) read(count int) {
	r.t.Helper()
	for end := r.offset + count; r.offset < end; {
		// This size does not divide a block.
		got := make([]byte, min(100_000, end-r.offset))
		if _, err := io.ReadFull(r.download, got); err != nil || !bytes.HasPrefix(content[r.offset:], got) {
			r.t.Fatalf("misread at %d: %v", r.offset, err)
		}
		r.offset += len(got)
	}
	synctest.Wait()
}

func (r *reader) finish() {
	r.t.Helper()
	r.read(len(content) - r.offset)
	if count, err := r.download.Read(make([]byte, 1)); count != 0 || err != io.EOF {
		r.t.Fatalf("got %d bytes and %v at the end", count, err)
	}
}

func (r *reader) held() int { return len(r.download.(*download).blocks) }

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func withPool(t *testing.T, test func(*testing.T, *Pool)) {
	synctest.Test(t, func(t *testing.T) { test(t, NewPool(8, func() bool { return true })) })
}

func TestOnlyALongReadFetchesBlocksAndEachOnlyOnce(t *testing.T) {
	withPool(t, func(t *testing.T, pool *Pool) {
		r := open(t, pool)
		r.read(proof)
		expect(t, "requests of a short read", r.parts.Load(), 0)
		r.read(1)
		expect(t, "the first blocks", r.held(), 1)
		r.finish()
		expect(t, "blocks", r.parts.Load(), 19)
		expect(t, "further streams", r.streams.Load(), 0)
		expect(t, "blocks in use", pool.taken, 0)
	})
}

func TestReadersShareThePoolAndACrowdUsesItsStreams(t *testing.T) {
	withPool(t, func(t *testing.T, pool *Pool) {
		readers := []*reader{open(t, pool), open(t, pool)}
		readers[0].read(3 * BlockSize)
		expect(t, "the blocks of a lone reader", readers[0].held(), 8)
		readers[1].read(3 * BlockSize)
		expect(t, "blocks in use", pool.taken, 8)
		for _, r := range readers {
			r.read(5*BlockSize + proof + 1)
			expect(t, "the blocks of each of two", r.held(), 4)
		}
		for range 3 {
			readers = append(readers, open(t, pool))
			readers[len(readers)-1].read(1)
		}
		for _, r := range readers {
			r.read(2 * BlockSize)
		}
		expect(t, "the blocks of five", pool.taken, 0)
		for _, r := range readers {
			r.finish()
		}
	})
}

func TestAnIdleOrClosedDownloadGivesUpItsBlocks(t *testing.T) {
	withPool(t, func(t *testing.T, pool *Pool) {
		r := open(t, pool)
		r.read(3 * BlockSize)
		time.Sleep(pool.idleTime)
		synctest.Wait()
		expect(t, "blocks and sharers when idle", pool.taken+pool.sharers, 0)
		r.read(3 * BlockSize)
		expect(t, "blocks after the pause", pool.taken, 8)
		r.download.Close()
		synctest.Wait()
		expect(t, "blocks and sharers after the close", pool.taken+pool.sharers, 0)
	})
}

func TestAnOvertakenStreamIsRenewedAndOutlastsAChange(t *testing.T) {
	withPool(t, func(t *testing.T, pool *Pool) {
		r := open(t, pool)
		for range 4 {
			r.read(2 * BlockSize)
			time.Sleep(pool.idleTime / 2)
		}
		expect(t, "further streams", r.streams.Load(), 1)
		r.hasChanged.Store(true)
		r.finish()
	})
}

func TestASlowReaderOfAChangedObjectReturnsToItsStreamBeforeTheServerDropsIt(t *testing.T) {
	withPool(t, func(t *testing.T, pool *Pool) {
		r := open(t, pool)
		r.read(3 * BlockSize)
		r.hasChanged.Store(true)
		for range 3 {
			time.Sleep(pool.idleTime / 2)
			r.read(1)
		}
		expect(t, "the stream's offset", int(r.download.(*download).streamOffset), r.offset)
		r.finish()
	})
}

func TestAServerThatIgnoresRangesIsReadThroughTheStream(t *testing.T) {
	withPool(t, func(t *testing.T, pool *Pool) {
		r := open(t, pool)
		r.ignoresRange.Store(true)
		r.finish()
	})
}

func TestNoBlockIsFetchedWithoutRoom(t *testing.T) {
	withPool(t, func(t *testing.T, pool *Pool) {
		pool.hasRoom = func() bool { return false }
		r := open(t, pool)
		r.finish()
		expect(t, "blocks", r.parts.Load(), 0)
	})
}
