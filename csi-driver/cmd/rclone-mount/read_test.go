package main

import (
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestAReadThatOverlooksItsBytesIsMadeAgainInAnotherBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var arrived atomic.Bool
		closed := make(chan bool)
		data, err := readOnArrival(make([]byte, 0, 4), arrived.Load, func(into []byte) ([]byte, error) {
			if !arrived.Swap(true) {
				<-closed
				return append(into, "late"...), nil
			}
			return append(into, "good"...), nil
		})
		close(closed)
		if synctest.Wait(); string(data) != "good" || err != nil {
			t.Fatalf("got %q and %v", data, err)
		}
	})
}

func TestASlowReadIsMadeOnceAndKeepsItsError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var reads atomic.Int32
		_, err := readOnArrival(nil, func() bool { return false }, func([]byte) ([]byte, error) {
			reads.Add(1)
			time.Sleep(time.Minute)
			return nil, io.ErrUnexpectedEOF
		})
		if !errors.Is(err, io.ErrUnexpectedEOF) || reads.Load() != 1 {
			t.Fatalf("got %v after %d reads", err, reads.Load())
		}
	})
}
