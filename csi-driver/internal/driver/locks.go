// Locks by name, so that a slow volume holds up no other.

package driver

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type locks struct {
	// From a name to a channel that is closed at the unlock.
	held sync.Map
}

// tryLock returns either the way to unlock, or what to wait for.
func (l *locks) tryLock(name string) (unlock func(), freed <-chan struct{}) {
	ours := make(chan struct{})
	if theirs, isHeld := l.held.LoadOrStore(name, ours); isHeld {
		return nil, theirs.(chan struct{})
	}
	return func() {
		l.held.Delete(name)
		close(ours)
	}, nil
}

func (l *locks) lock(ctx context.Context, name string) (unlock func(), err error) {
	for {
		unlock, freed := l.tryLock(name)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, status.Errorf(codes.Aborted, "another call for %s is in flight; retry", name)
		}
	}
}
