// Per-key locks, so that a slow volume does not block other volumes.

package driver

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type keyedMutex struct {
	// Maps each locked key to a channel that is closed when it is unlocked.
	held sync.Map
}

// tryLock returns the unlock function. If the key is locked, it returns a channel to wait on instead.
func (m *keyedMutex) tryLock(key string) (unlock func(), unlocked <-chan struct{}) {
	done := make(chan struct{})
	if other, isHeld := m.held.LoadOrStore(key, done); isHeld {
		return nil, other.(chan struct{})
	}
	return func() {
		m.held.Delete(key)
		close(done)
	}, nil
}

func (m *keyedMutex) lock(ctx context.Context, key string) (unlock func(), err error) {
	for {
		unlock, unlocked := m.tryLock(key)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-unlocked:
		case <-ctx.Done():
			return nil, status.Errorf(codes.Aborted, "another call for %s is in flight; retry", key)
		}
	}
}
