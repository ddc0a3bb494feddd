//go:build guest

// Loads that both the tests and the benchmark put on a daemon, and the memory that it takes under them.

package profiletest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

const crowdReaders, crowdWriters = 200, 20

var smallFile = noise(16 << 10)

func numbered(folder string, number int) string { return fmt.Sprintf("%s/%03d", folder, number) }

// together runs count calls at once.
func together(count int, do func(number int) error) error {
	var group errgroup.Group
	for number := range count {
		group.Go(func() error { return do(number) })
	}
	return group.Wait()
}

func (s *store) putSmallFiles(folder string, count int) {
	for number := range count {
		s.put(numbered(folder, number), smallFile)
	}
}

// serveCopies makes the proxy simulate a folder of objects with one content. Storing them would take gigabytes.
func (s *store) serveCopies(folder string, count int, content string) {
	prefix, format := s.prefix+"/"+folder+"/", listings[admin.Endpoint]
	var items strings.Builder
	for number := range count {
		fmt.Fprintf(&items, strings.Replace(format.item, "<Size>1<", fmt.Sprint("<Size>", len(content), "<"), 1), numbered(s.prefix+"/"+folder, number), 0)
	}
	s.put(folder+"/first", "")
	s.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
		if request.URL.Query().Get("prefix") == prefix {
			strings.NewReplacer("PREFIX", prefix, "MORE", "false", "NEXT", "", "ITEMS", items.String()).WriteString(reply, format.page)
			return true
		} else if !strings.HasPrefix(request.URL.Path, "/"+bucket+"/"+prefix) {
			return false
		}
		http.ServeContent(reply, request, "", time.Unix(1, 0), strings.NewReader(content))
		return true
	}))
}

// readsAs reads as many bytes as want has, in the steps of cat.
func readsAs(file io.Reader, want string) error {
	got := make([]byte, min(len(want), 128<<10))
	for offset := 0; offset < len(want); offset += len(got) {
		got = got[:min(len(got), len(want)-offset)]
		if _, err := io.ReadFull(file, got); err != nil {
			return err
		} else if string(got) != want[offset:offset+len(got)] {
			return fmt.Errorf("wrong bytes after the offset %d", offset)
		}
	}
	return nil
}

func (m *mount) readsAs(name, want string) error {
	file, err := os.Open(m.path(name))
	if err != nil {
		return err
	}
	return errors.Join(readsAs(file, want), file.Close())
}

// listLong does what ls -l does, and returns the number of files.
func (m *mount) listLong(folder string) int {
	entries := must(os.ReadDir(m.path(folder)))
	for _, entry := range entries {
		must(entry.Info())
	}
	return len(entries)
}

// peakDuring samples a figure while work runs. It leaves the CPU to the work.
func peakDuring(sample func() int, work func()) int {
	done, result := make(chan bool), make(chan int, 1)
	go func() {
		for peak := 0; ; {
			began := time.Now()
			peak = max(peak, sample())
			select {
			case <-done:
				result <- max(peak, sample())
				return
			case <-time.After(max(10*time.Millisecond, 20*time.Since(began))):
			}
		}
	}()
	func() {
		defer close(done)
		work()
	}()
	return <-result
}

func (m *mount) ownMemory() int { return m.memory("RssAnon") }

// memoryWithSockets adds the data in the daemon's sockets, which a cgroup is charged for too.
func (m *mount) memoryWithSockets() int {
	total, store := m.ownMemory(), fmt.Sprintf(":%04X", m.store.server.Listener.Addr().(*net.TCPAddr).Port)
	for line := range bytes.Lines(must(os.ReadFile("/proc/net/tcp"))) {
		if fields := strings.Fields(string(line)); strings.HasSuffix(fields[2], store) {
			var unsent, unread int
			must(fmt.Sscanf(fields[4], "%x:%x", &unsent, &unread))
			total += unsent + unread
		}
	}
	return total
}

func (m *mount) memoryLimit() int { return int(m.plan.Spec.Resources.GetMemoryLimitBytes()) }

// fitsItsMemory leaves a quarter of the limit for the kernel and the program's own pages.
func (m *mount) fitsItsMemory(peak int) {
	m.Helper()
	if m.Logf("%d MiB", peak>>20); peak > m.memoryLimit()*3/4 {
		m.Errorf("the daemon took %d MiB of its %d", peak>>20, m.memoryLimit()>>20)
	}
}
