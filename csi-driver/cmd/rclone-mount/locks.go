// Locks on paths, so that a rename holds up only the files that it moves.

package main

import (
	"slices"
	"sync"
)

type pathLocks struct {
	mutex   sync.Mutex
	changed *sync.Cond
	// What renames hold or wait for, each with all that is below it; and what other calls hold.
	renamed, used map[string]int
}

func newPathLocks() *pathLocks {
	l := &pathLocks{renamed: map[string]int{}, used: map[string]int{}}
	l.changed = sync.NewCond(&l.mutex)
	return l
}

// use waits until no rename is moving a path. It asks for the path anew after each wait.
func (l *pathLocks) use(path func() string) (unlock func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for {
		if now := path(); !overlap(l.renamed, now) {
			l.used[now]++
			return func() { l.release(l.used, now) }
		}
		l.changed.Wait()
	}
}

// rename waits until it has both paths to itself. New calls on them wait behind it.
func (l *pathLocks) rename(paths func() (from, to string)) (unlock func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	from, to := paths()
	for overlap(l.renamed, from, to) {
		l.changed.Wait()
		from, to = paths()
	}
	l.renamed[from]++
	l.renamed[to]++
	for overlap(l.used, from, to) {
		l.changed.Wait()
	}
	return func() { l.release(l.renamed, from, to) }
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
