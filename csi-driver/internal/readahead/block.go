// One request for a part that lies ahead of the reader.

package readahead

import (
	"context"
	"errors"
	"io"
)

type block struct {
	offset, end int64
	data        *buffer
	cancel      context.CancelFunc
	// err is set before done is closed.
	done chan struct{}
	err  error
}

func fetch(ctx context.Context, source Source, offset, end int64, data *buffer) *block {
	ctx, cancel := context.WithCancel(ctx)
	b := &block{offset: offset, end: end, data: data, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(b.done)
		b.err = b.fill(ctx, source)
	}()
	return b
}

func (b *block) fill(ctx context.Context, source Source) error {
	body, err := source.Part(ctx, b.offset, b.end)
	if err != nil {
		return err
	}
	defer body.Close()
	if _, err := io.ReadFull(body, b.data[:b.end-b.offset]); err != nil {
		return err
	}
	if _, err := io.ReadFull(body, make([]byte, 1)); err != io.EOF {
		return errors.New("the server has ignored the range")
	}
	return nil
}

// release returns the buffer once the request no longer writes to it.
func (b *block) release(to *Pool) {
	b.cancel()
	<-b.done
	to.give(b.data)
}
