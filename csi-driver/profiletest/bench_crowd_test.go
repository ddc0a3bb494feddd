//go:build guest

// The benchmark of many readers and writers at once. In a guest, the daemon has its real memory limit.

package profiletest

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

var isInGuest = os.Getenv("MOUNTWARDEN_GUEST") != ""

// confine makes the cgroup that the agent would make. Call it only in a guest.
func (m *mount) confine() {
	check(m.replan())
	m.cgroup = must(os.Open(must(os.MkdirTemp("/sys/fs/cgroup", "daemon"))))
	check(os.WriteFile(m.cgroup.Name()+"/memory.max", fmt.Append(nil, m.memoryLimit()), 0))
	check(os.WriteFile(m.cgroup.Name()+"/memory.oom.group", []byte("1"), 0))
}

func (m *mount) cgroupCounter(file, name string) (value int) {
	_, rest, _ := strings.Cut("\n"+string(must(os.ReadFile(m.cgroup.Name()+"/"+file))), "\n"+name+" ")
	must(fmt.Sscan(rest, &value))
	return value
}

// memoryStall is how long some thread of the daemon has waited for memory.
func (m *mount) memoryStall() time.Duration {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(m.cgroup.Name()+"/memory.pressure"))), "total=")
	var microseconds time.Duration
	must(fmt.Sscan(rest, &microseconds))
	return microseconds * time.Microsecond
}

// idleShare returns the share of all cores' time that was idle during work.
func idleShare(work func()) float64 {
	read := func() (uptime, idle float64) {
		must(fmt.Sscan(string(must(os.ReadFile("/proc/uptime"))), &uptime, &idle))
		return uptime, idle
	}
	began, idleBefore := read()
	work()
	ended, idle := read()
	return (idle - idleBefore) / (ended - began) / float64(runtime.NumCPU())
}

// swallowUploads makes the proxy accept uploads in parts by itself. SeaweedFS would take the daemon's CPU for them.
func (s *store) swallowUploads() {
	next := *s.intercept.Load()
	s.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodGet || !strings.Contains(request.URL.Path, "/written") {
			return next(reply, request)
		}
		io.Copy(io.Discard, request.Body)
		reply.Header().Set("ETag", `"part"`)
		reply.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
		reply.WriteHeader(http.StatusOK)
		if request.Method == http.MethodPost {
			io.WriteString(reply, "<Result><UploadId>upload</UploadId></Result>")
		}
		return true
	}))
}

// crowd returns the total speed in MiB/s. It reads for this long, and outside a guest also until the uploads have arrived.
func (s *distantStore) crowd(m *mount, content string, readers, writers int, length time.Duration) float64 {
	const step, written = 128 << 10, 16 << 20
	var read atomic.Int64
	data, began := []byte(content[:written]), time.Now()
	goesOn := func() bool { return time.Since(began) < length || !isInGuest && s.arrivals.Load() < int64(writers) }
	readOnce := func(name string) error {
		file, err := os.Open(m.path(name))
		if err != nil {
			return err
		}
		defer file.Close()
		got := make([]byte, step)
		for offset := 0; offset < len(content) && goesOn(); offset += step {
			if _, err := io.ReadFull(file, got); err != nil || string(got) != content[offset:offset+step] {
				return fmt.Errorf("%s was misread at %d: %v", name, offset, err)
			}
			read.Add(step)
			// The readers' page cache would grow to gigabytes.
			if offset%(1<<20) == 0 && offset > 0 {
				unix.Fadvise(int(file.Fd()), 0, int64(offset), unix.FADV_DONTNEED)
			}
		}
		return nil
	}
	ok(m.T, together(readers+writers, func(number int) (err error) {
		if number >= readers {
			return os.WriteFile(m.path(fmt.Sprint("written", number)), data, 0o666)
		}
		for err == nil && goesOn() {
			err = readOnce(numbered("copies", number))
		}
		return err
	}))
	s.awaitArrivals(int64(writers))
	return float64((read.Load()+s.arrivals.Load()*written)>>20) / time.Since(began).Seconds()
}

// cpuTime is the time that a process has run, in user mode and in the kernel.
func cpuTime(pid int) time.Duration {
	const tick, userField = 10 * time.Millisecond, 13
	var user, system time.Duration
	stat := strings.Fields(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)))))
	must(fmt.Sscan(stat[userField]+" "+stat[userField+1], &user, &system))
	return (user + system) * tick
}

type crowdResult struct {
	speed, idle float64
	// The milliseconds of CPU for each MiB. The test itself is the readers, the writers and the store.
	daemonsCPU, testsCPU float64
	peak, oomKills       int
	stall                time.Duration
}

func runCrowd(t *testing.T, c contender, content string, readers, writers int) (r crowdResult) {
	s := newDistantStore(t)
	s.serveCopies("copies", readers, content)
	s.swallowUploads()
	m := c.volume(s.store)
	sample, length := m.memoryWithSockets, 10*time.Second
	if isInGuest {
		m.confine()
		sample = func() int { return m.cgroupCounter("memory.stat", "anon") + m.cgroupCounter("memory.stat", "sock") }
		length *= 2
	}
	m.start()
	if !isInGuest {
		prepareMachine()
	}
	daemon, test, began := cpuTime(m.daemon.Process.Pid), cpuTime(os.Getpid()), time.Now()
	r.idle = idleShare(func() {
		r.peak = peakDuring(sample, func() { r.speed = s.crowd(m, content, readers, writers, length) })
	})
	moved := r.speed * time.Since(began).Seconds()
	r.daemonsCPU = float64((cpuTime(m.daemon.Process.Pid) - daemon).Milliseconds()) / moved
	r.testsCPU = float64((cpuTime(os.Getpid()) - test).Milliseconds()) / moved
	if isInGuest {
		r.oomKills, r.stall = m.cgroupCounter("memory.events", "oom_kill"), m.memoryStall()
	}
	return r
}

// printCrowd prints the run with the median speed, but the highest memory and all OOM kills.
func printCrowd(name string, runs []crowdResult) {
	slices.SortFunc(runs, func(a, b crowdResult) int { return cmp.Compare(a.speed, b.speed) })
	r, peak, oomKills, limited := runs[len(runs)/2], 0, 0, "no limit"
	for _, run := range runs {
		peak, oomKills = max(peak, run.peak), oomKills+run.oomKills
	}
	if isInGuest {
		limited = fmt.Sprintf("%d OOM kills, stalled %.1f s", oomKills, r.stall.Seconds())
	}
	fmt.Printf("| %s | %.1f | %.1f–%.1f | %d | %.1f | %.1f | %.0f%% | %s |\n", name, r.speed, runs[0].speed, runs[len(runs)-1].speed,
		peak>>20, r.daemonsCPU, r.testsCPU, 100*r.idle, limited)
}

func TestBenchCrowd(t *testing.T) {
	content := noise(256 << 20)
	fmt.Println("\n| readers-writers | MiB/s | range | peak MiB with sockets | the daemon's ms/MiB | the test's ms/MiB | idle | under the limit |\n|---|---|---|---|---|---|---|---|")
	for _, count := range []struct{ readers, writers int }{{1, 0}, {crowdReaders, 0}, {crowdReaders, crowdWriters}} {
		results := map[string][]crowdResult{}
		for round := range rounds {
			for _, c := range []contender{ours, doubled} {
				name := fmt.Sprint(c.name, "/", count.readers, "-", count.writers)
				t.Run(fmt.Sprint(name, "/", round), func(t *testing.T) {
					results[name] = append(results[name], runCrowd(t, c, content, count.readers, count.writers))
				})
			}
		}
		for _, name := range slices.Sorted(maps.Keys(results)) {
			printCrowd(name, results[name])
		}
	}
}
