// Locks on paths, so that a rename holds up only the files that it moves.

package main

import (
	"slices"
	"sync"
)

type pathLocks struct {
	mutex   sync.Mutex
	changed *sync.Cond
	// What renames and downloads hold or wait for, each with all that is below it; and what other calls hold.
	excluded, used map[string]int
}

func newPathLocks() *pathLocks {
	l := &pathLocks{excluded: map[string]int{}, used: map[string]int{}}
	l.changed = sync.NewCond(&l.mutex)
	return l
}

// use waits until nobody has a path to itself. It asks for the path anew after each wait.
func (l *pathLocks) use(path func() string) (unlock func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for {
		if now := path(); !overlap(l.excluded, now) {
			l.used[now]++
			return func() { l.release(l.used, now) }
		}
		l.changed.Wait()
	}
}

// exclude waits until it has both paths to itself. New calls on them wait behind it.
func (l *pathLocks) exclude(paths func() (from, to string)) (unlock func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	from, to := paths()
	for overlap(l.excluded, from, to) {
		l.changed.Wait()
		from, to = paths()
	}
	l.excluded[from]++
	l.excluded[to]++
	for overlap(l.used, from, to) {
		l.changed.Wait()
	}
	return func() { l.release(l.excluded, from, to) }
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
