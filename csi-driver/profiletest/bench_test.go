//go:build guest

// The benchmark of the data path. Only scripts/bench-data runs it.

package profiletest

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"mountwarden.invalid/csi-driver/internal/config"
)

const (
	rounds = 3
	// The contender with no mount.
	limit = "direct, 8 streams"
)

// contender has no volume if it is the limit.
type contender struct {
	name   string
	volume func(*store) *mount
}

var (
	ours    = contender{"s3", func(s *store) *mount { return newVolume(s, "s3") }}
	doubled = contender{"s3, twice the memory", func(s *store) *mount {
		m := newVolume(s, "s3")
		m.attributes["memory"] = (2 * m.settings.Profiles["s3"].Memory.Default).String()
		return m
	}}
	contenders = []contender{
		{name: limit}, ours, doubled,
		{"rclone-s3", func(s *store) *mount { return newVolume(s, "rclone-s3") }},
		{"rclone-s3 as released", releasedVolume},
		{"s3fs", func(s *store) *mount { return newVolume(s, "s3fs") }},
	}
)

// releasedVolume has the profile and the runtime of the latest release.
func releasedVolume(s *store) *mount {
	root := filepath.Join(trees, "released")
	if os.Mkdir(root, 0o755) == nil {
		check(syscall.Mount(os.Getenv("MOUNTWARDEN_RELEASED"), root, "", syscall.MS_BIND, ""))
		prepareRuntime(root)
	}
	m := newVolume(s, "rclone-s3")
	m.settings = must(config.Parse([]byte("profiles:\n" + profileText(root+"/rclone-s3.yaml"))))
	m.enter("released")
	return m
}

// work is one row of the results.
type work struct {
	name string
	// fill runs once, and ready before each timed run.
	fill        func(*distantStore)
	ready       func(*mount)
	mounted     func(*distantStore, *mount)
	direct      func(*distantStore)
	check       func(*distantStore)
	contestants []contender
}

type result struct {
	seconds                    float64
	requests, downloaded, peak int
}

// run gives the contender a new daemon, and so empty caches.
func (w work) run(s *distantStore, c contender) (r result) {
	timed, sample, settle := func() { w.direct(s) }, func() int { return 0 }, func() {}
	if c.volume != nil {
		m := c.volume(s.store)
		defer os.RemoveAll(m.own("cache"))
		defer m.kill()
		if w.ready != nil {
			w.ready(m)
		} else {
			m.start()
		}
		timed, sample = func() { w.mounted(s, m) }, m.ownMemory
		if flush := m.plan.Spec.Stop.FlushArgv; len(flush) > 0 {
			settle = func() { check(m.command(flush).Run()) }
		}
	}
	prepareMachine()
	s.requests.Store(0)
	s.downloaded.Store(0)
	s.arrivals.Store(0)
	r.peak = peakDuring(sample, func() {
		began := time.Now()
		timed()
		r.seconds = time.Since(began).Seconds()
	})
	settle()
	r.requests, r.downloaded = int(s.requests.Load()), int(s.downloaded.Load())
	if w.check != nil {
		w.check(s)
	}
	return r
}

// prepareMachine finishes the writes of earlier runs, and touches free memory. A virtual machine may get each page
// from its host only at the first use, which takes longer than all that is measured here.
func prepareMachine() {
	syscall.Sync()
	check(syscall.Munmap(must(syscall.Mmap(-1, 0, 1<<30, syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON|syscall.MAP_POPULATE))))
}

func median[T any, V cmp.Ordered](items []T, value func(T) V) V {
	sorted := slices.SortedFunc(slices.Values(items), func(a, b T) int { return cmp.Compare(value(a), value(b)) })
	return value(sorted[len(sorted)/2])
}

// measure lets the contenders take turns, prints their medians, and returns the bars of the chart.
func (w work) measure(t *testing.T) (bars []bar) {
	http.DefaultTransport.(*http.Transport).MaxIdleConnsPerHost = 64
	s := newDistantStore(t)
	w.fill(s)
	playing := slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool { return c.volume == nil && w.direct == nil })
	if w.contestants != nil {
		playing = w.contestants
	}
	results := map[string][]result{}
	for round := range rounds {
		for _, c := range playing {
			t.Run(fmt.Sprint(c.name, "/", round), func(t *testing.T) {
				s.t = t
				results[c.name] = append(results[c.name], w.run(s, c))
			})
		}
	}
	table := fmt.Sprintf("\n| %s | seconds | range | requests | MiB downloaded | peak MiB |\n|---|---|---|---|---|---|\n", w.name)
	for _, c := range playing {
		runs := results[c.name]
		if len(runs) == 0 {
			continue
		}
		slices.SortFunc(runs, func(a, b result) int { return cmp.Compare(a.seconds, b.seconds) })
		seconds := runs[len(runs)/2].seconds
		table += fmt.Sprintf("| %s | %.2f | %.2f–%.2f | %d | %d | %d |\n", c.name, seconds, runs[0].seconds, runs[len(runs)-1].seconds,
			median(runs, func(r result) int { return r.requests }), median(runs, func(r result) int { return r.downloaded })>>20,
			slices.MaxFunc(runs, func(a, b result) int { return a.peak - b.peak }).peak>>20)
		bars = append(bars, bar{c.name, seconds})
	}
	fmt.Println(table)
	return bars
}

func (s *distantStore) awaitArrivals(count int64) {
	for deadline := time.Now().Add(timeout); s.arrivals.Load() < count; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatal("gave up waiting for the uploads")
		}
	}
}

// takes checks that an object has arrived, and removes it.
func (s *distantStore) takes(name, content string) {
	equal(s.t, name, s.get(name) == content, true)
	s.remove(name)
}

func readingLarge(content string) work {
	return work{
		name:    "Reading 256 MiB",
		fill:    func(s *distantStore) { s.put("large", content) },
		mounted: func(_ *distantStore, m *mount) { ok(m.T, m.readsAs("large", content)) },
		direct:  func(s *distantStore) { ok(s.t, s.readDirectly("large", content)) },
	}
}

const smallFiles = 150

func TestBenchTransfers(t *testing.T) {
	content := noise(256 << 20)
	data := []byte(content)
	makeFolder := func(s *distantStore) { s.put("folder/first", "") }
	var panels []panel
	for _, w := range []work{readingLarge(content), {
		name: "Writing 256 MiB",
		fill: makeFolder,
		mounted: func(s *distantStore, m *mount) {
			ok(m.T, os.WriteFile(m.path("folder/large"), data, 0o666))
			s.awaitArrivals(1)
		},
		direct: func(s *distantStore) { ok(s.t, s.writeDirectly("folder/large", content)) },
		check:  func(s *distantStore) { s.takes("folder/large", content) },
	}, {
		name: "Writing 150 small files",
		fill: makeFolder,
		mounted: func(s *distantStore, m *mount) {
			for number := range smallFiles {
				m.write(numbered("folder", number), smallFile)
			}
			s.awaitArrivals(smallFiles)
		},
		direct: func(s *distantStore) { ok(s.t, s.putDirectly("folder", smallFiles, smallFile)) },
		check: func(s *distantStore) {
			for number := range smallFiles {
				s.takes(numbered("folder", number), smallFile)
			}
		},
	}} {
		t.Run(strings.ReplaceAll(w.name, " ", "-"), func(t *testing.T) { panels = append(panels, panel{w.name, w.measure(t)}) })
	}
	ok(t, os.WriteFile(os.Getenv("MOUNTWARDEN_CHART"), []byte(chart(panels)), 0o644))
}

func TestBenchRequests(t *testing.T) {
	content := noise(256 << 20)
	cached := readingLarge(content)
	cached.name, cached.contestants = "Reading 256 MiB into the read cache", []contender{ours}
	cached.ready = func(m *mount) {
		m.attributes["readCache"] = "1Gi"
		m.start()
	}
	again := cached
	again.name = "Reading it again"
	again.ready = func(m *mount) {
		cached.ready(m)
		ok(m.T, m.readsAs("large", content))
		m.awaitAllClosed()
	}
	for _, w := range []work{{
		name:    "Listing 300 files",
		fill:    func(s *distantStore) { s.putSmallFiles("folder", 300) },
		mounted: func(_ *distantStore, m *mount) { equal(m.T, "files", m.listLong("folder"), 300) },
	}, {
		name: "Reading 150 small files",
		fill: func(s *distantStore) { s.putSmallFiles("folder", smallFiles) },
		mounted: func(_ *distantStore, m *mount) {
			for number := range smallFiles {
				ok(m.T, m.readsAs(numbered("folder", number), smallFile))
			}
		},
	}, cached, again} {
		t.Run(strings.ReplaceAll(w.name, " ", "-"), func(t *testing.T) { w.measure(t) })
	}
}
