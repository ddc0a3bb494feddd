// Per-path locks, so that a rename blocks only the files that it moves.

package main

import (
	"slices"
	"sync"
)

type pathLocks struct {
	mutex   sync.Mutex
	changed *sync.Cond
	// Counts by path. Renames and downloads hold or await exclusive locks, and other calls hold shared locks.
	// A lock covers everything below its path.
	exclusive, shared map[string]int
}

func newPathLocks() *pathLocks {
	l := &pathLocks{exclusive: map[string]int{}, shared: map[string]int{}}
	l.changed = sync.NewCond(&l.mutex)
	return l
}

// lockShared waits until no exclusive lock overlaps the path. It calls path again after each wait, because a
// rename may have changed it.
func (l *pathLocks) lockShared(path func() string) (unlock func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for {
		if now := path(); !overlap(l.exclusive, now) {
			l.shared[now]++
			return func() { l.release(l.shared, now) }
		}
		l.changed.Wait()
	}
}

// lockExclusive waits until no other lock overlaps either path. New shared locks queue behind it.
func (l *pathLocks) lockExclusive(paths func() (from, to string)) (unlock func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	from, to := paths()
	for overlap(l.exclusive, from, to) {
		l.changed.Wait()
		from, to = paths()
	}
	l.exclusive[from]++
	l.exclusive[to]++
	for overlap(l.shared, from, to) {
		l.changed.Wait()
	}
	return func() { l.release(l.exclusive, from, to) }
}

func (l *pathLocks) release(held map[string]int, paths ...string) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, path := range paths {
		if held[path]--; held[path] == 0 {
			delete(held, path)
		}
	}
	l.changed.Broadcast()
}

func overlap(held map[string]int, paths ...string) bool {
	for other := range held {
		if slices.ContainsFunc(paths, func(path string) bool { return isAtOrBelow(path, other) || isAtOrBelow(other, path) }) {
			return true
		}
	}
	return false
}
