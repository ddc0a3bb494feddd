//go:build guest

// Tests of what makes an S3 volume fast: few requests, parallel transfers and bounded memory. None is timed.

package profiletest

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// requestsOf returns how many requests of each method the store gets during work.
func (s *store) requestsOf(work func()) string {
	s.lock.Lock()
	clear(s.requests)
	s.lock.Unlock()
	work()
	s.lock.Lock()
	defer s.lock.Unlock()
	return fmt.Sprint(s.requests)
}

// awaitParallel holds the requests that match, until that many of them wait at once.
func (s *store) awaitParallel(count int32, matches func(*http.Request) bool) (wereParallel func() bool) {
	var arrived atomic.Int32
	var timedOut atomic.Bool
	s.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
		if matches(request) && arrived.Add(1) < count && !eventually(func() bool { return arrived.Load() >= count || timedOut.Load() }) {
			timedOut.Store(true)
		}
		return false
	}))
	return func() bool { return arrived.Load() >= count && !timedOut.Load() }
}

func TestAListingAndASmallFileCostOneRequestEach(t *testing.T) {
	t.Parallel()
	m := volumeOf(t, "s3")
	m.attributes["dirCacheTime"] = "1h"
	m.store.putSmallFiles("small", 300)
	m.start()
	equal(t, "ls -l of a folder in the root", m.store.requestsOf(func() { equal(t, "files", m.listLong("small"), 300) }), "map[GET:2]")
	equal(t, "a read", m.store.requestsOf(func() { equal(t, "the file", m.read("small/007"), smallFile) }), "map[GET:1]")
	write := func(name string) func() {
		return func() {
			m.write(name, "new")
			m.flush()
			equal(t, "the file", m.read(name)+m.stored(name), "newnew")
		}
	}
	equal(t, "a new file", m.store.requestsOf(write("small/new")), "map[PUT:1]")
	// Recovery needs to know which version a file replaces.
	equal(t, "an overwrite", m.store.requestsOf(write("small/008")), "map[HEAD:1 PUT:1]")
}

func TestTheReadCacheDownloadsNothingTwiceThoughItsFolderIsListedAgain(t *testing.T) {
	t.Parallel()
	s := newDistantStore(t)
	m := newVolume(s.store, "s3")
	m.attributes["readCache"], m.attributes["dirCacheTime"] = "100Mi", "0"
	files := stringMap{"read": noise(9 << 20), "small": smallFile, "in parts": noise(17 << 20)}
	m.put("read", files["read"])
	m.start().write("small", files["small"])
	m.write("in parts", files["in parts"])
	ok(t, m.readsAs("read", files["read"]))
	m.awaitAllClosed()
	m.flush()
	m.put("later", "")
	waitUntil(t, "a new listing", func() bool { return m.listLong("") > len(files) })
	s.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodGet && !request.URL.Query().Has("prefix") {
			t.Errorf("%s was downloaded again", request.URL.Path)
		}
		return false
	}))
	for name, content := range files {
		ok(t, m.readsAs(name, content))
	}
}

func TestALargeFileIsReadAndWrittenWithParallelRequests(t *testing.T) {
	t.Parallel()
	m := mounted(t, "s3")
	content := noise(40 << 20)
	wereParallel := m.store.awaitParallel(5, isUpload)
	m.write("file", content)
	m.flush()
	equal(t, "the parts were parallel", wereParallel(), true)
	for _, profile := range []string{"s3", "rclone-s3"} {
		wereParallel = m.store.awaitParallel(8, func(request *http.Request) bool {
			var offset int
			fmt.Sscanf(request.Header.Get("Range"), "bytes=%d-", &offset)
			return offset > len(content)/2
		})
		ok(t, newVolume(m.store, profile).start().readsAs("file", content))
		equal(t, "the reads of "+profile+" were parallel", wereParallel(), true)
	}
}

func TestAReaderKeepsItsVersionOfAnObjectThatIsReplacedOrDeleted(t *testing.T) {
	each(t, "replaced deleted replaced-in-parts", func(t *testing.T, how string) {
		m := volumeOf(t, "rclone-s3")
		// The blocks that are read ahead at the change cannot reach the end.
		content := noise(24 << 20)
		m.put("file", content)
		var version atomic.Int32
		if how == "replaced-in-parts" {
			// Only the ETag tells two such uploads of the same second apart, and it is no MD5.
			m.store.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
				if !strings.HasSuffix(request.URL.Path, "/file") {
					return false
				}
				reply.Header().Set("ETag", fmt.Sprintf(`"%032x-3"`, version.Load()))
				http.ServeContent(reply, request, "", time.Unix(1, 0), strings.NewReader(m.store.get("file")))
				return true
			}))
		}
		file := must(os.Open(m.start().path("file")))
		defer file.Close()
		ok(t, readsAs(file, content[:3<<20]))
		if version.Add(1); how == "deleted" {
			m.store.remove("file")
		} else {
			m.put("file", repeat('n', len(content)))
		}
		ok(t, readsAs(file, content[3<<20:]))
	})
}

func TestTheStoreChecksEachPartOfAnUpload(t *testing.T) {
	t.Parallel()
	m := mounted(t, "s3")
	m.store.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
		if isUpload(request) && request.Header.Get("Content-MD5") == "" {
			t.Errorf("%s has no checksum", request.URL)
		}
		return false
	}))
	m.store.corruptsUploads.Store(true)
	m.write("file", noise(16<<20))
	waitUntil(t, "the upload to be refused", func() bool { return strings.Contains(m.log(), "failed to upload chunk") })
	equal(t, "the object", m.stored("file"), missing)
}

func (m *mount) modified(name string) time.Time { return must(os.Stat(m.path(name))).ModTime() }

func TestAnotherNodesFileShowsTheTimeOfItsUploadUnlessTimesAreKept(t *testing.T) {
	t.Parallel()
	m := mounted(t, "s3")
	began, set := time.Now().Truncate(time.Second), time.Unix(1e9, 0)
	file := m.hold("file", os.O_CREATE, "new")
	ok(t, os.Chtimes(m.path("file"), set, set))
	ok(t, file.Close())
	m.flush()
	other := m.otherNode()
	uploaded := other.modified("file")
	equal(t, "it is the time of the upload", !uploaded.Before(began) && !uploaded.After(time.Now()), true)
	other.restart()
	equal(t, "the file", other.read("file"), "new")
	equal(t, "the time after a restart", other.modified("file"), uploaded)
	for _, profile := range []string{"s3", "rclone-s3"} {
		keeper := newVolume(m.store, profile)
		if profile == "s3" {
			keeper.attributes["keepTimes"] = "true"
		}
		equal(t, "the time that "+profile+" keeps", keeper.start().modified("file"), set)
	}
}

// An open file outlasts a crash only if its time stays the same.
func TestAFileKeepsItsTimeOnTheNodeThatWroteIt(t *testing.T) {
	t.Parallel()
	m := volumeOf(t, "s3")
	m.put("overwritten", "old")
	m.start()
	times := map[string]time.Time{}
	for name, content := range (stringMap{"small": "new", "overwritten": "new", "large": noise(17 << 20),
		"touched": "new", "large and touched": noise(17 << 20), "old name": "new", "replaced": "new"}) {
		m.write(name, content)
		m.awaitClose(name)
		times[name] = m.modified(name)
	}
	m.flush()
	for _, name := range []string{"touched", "large and touched"} {
		times[name] = time.Unix(1e9, 123)
		ok(t, os.Chtimes(m.path(name), times[name], times[name]))
	}
	ok(t, os.Rename(m.path("old name"), m.path("renamed")))
	times["renamed"] = times["old name"]
	delete(times, "old name")
	m.put("replaced", "NEW")
	m.restart()
	for name, before := range times {
		equal(t, "the time of "+name+" is the same", m.modified(name).Equal(before), name != "replaced")
	}
}

func TestATimeThatIsSetOnAnOpenFileShowsAtOnce(t *testing.T) {
	t.Parallel()
	m, set := volumeOf(t, "s3"), time.Unix(1e9, 0)
	m.put("file", "old")
	defer must(os.OpenFile(m.start().path("file"), os.O_WRONLY, 0)).Close()
	ok(t, os.Chtimes(m.path("file"), set, set))
	equal(t, "the time", m.modified("file"), set)
}

// The store copies an object to set its time. A large object takes long, and so could end after a newer upload.
func TestSettingATimeDoesNotUndoAnOverwrite(t *testing.T) {
	each(t, "s3 rclone-s3", func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("file", "old")
		m.store.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
			if !isRename(request) {
				return false
			}
			copied := m.store.get("file")
			// This outlasts the delay of an upload.
			time.Sleep(4 * time.Second)
			m.put("file", copied)
			io.WriteString(reply, "<CopyObjectResult/>")
			return true
		}))
		m.start().write("file", "new")
		m.awaitClose("file")
		ok(t, os.Chtimes(m.path("file"), time.Unix(1e9, 0), time.Unix(1e9, 0)))
		m.flush()
		equal(t, "the object", m.stored("file"), "new")
	})
}

func TestACrowdOfReadersAndWritersFitsTheDefaultMemory(t *testing.T) {
	t.Parallel()
	m := volumeOf(t, "s3")
	content := noise(64 << 20)
	m.store.serveCopies("copies", crowdReaders, content)
	m.start()
	var files [crowdReaders]io.Reader
	for number := range files {
		file := must(os.Open(m.path(numbered("copies", number))))
		defer file.Close()
		files[number] = file
	}
	m.fitsItsMemory(peakDuring(m.memoryWithSockets, func() {
		// The first reader has all of the read-ahead when the others come.
		ok(t, readsAs(files[0], content[:16<<20]))
		var writers sync.WaitGroup
		for number := range crowdWriters {
			size := map[bool]int{true: 16 << 20, false: 1 << 20}[number < 2]
			writers.Go(func() { check(os.WriteFile(m.path(fmt.Sprint("written", number)), []byte(content[:size]), 0o666)) })
		}
		ok(t, together(crowdReaders-1, func(number int) error { return readsAs(files[1+number], content[:3<<20]) }))
		writers.Wait()
		m.flush()
	}))
	equal(t, "objects", len(m.store.names()), crowdWriters+1)
}

// A download goes on when its reader stops, until its buffer is full. From Linux 6.16 on, the socket of a fast stream
// may grow to 32 MiB. With HTTP/2, each stream would have 4 MiB of the heap.
func TestReadersThatStopFitTheDefaultMemory(t *testing.T) {
	// Here sockets begin with that size. The setting is for the suite's whole network, so this test is not parallel.
	const setting, readers = "/proc/sys/net/ipv4/tcp_rmem", 32
	defer os.WriteFile(setting, must(os.ReadFile(setting)), 0)
	ok(t, os.WriteFile(setting, fmt.Append(nil, 4096, 32<<20, 32<<20), 0))
	content := noise(32 << 20)
	for profile := range strings.FieldsSeq(quickOr("s3 webdav", "rclone-s3 gcs azure-blob")) {
		t.Run(profile, func(t *testing.T) {
			s := storeFor(t, profile)
			s.put("large", content)
			// The proxy's sockets fill up too, so most readers get a smaller file.
			s.put("smaller", content[:6<<20])
			s.server.Close()
			var authority string
			s.server, authority = s.serveTLS()
			m := newVolume(s, profile)
			m.trust(authority)
			m.start()
			for number := range readers {
				file := must(os.Open(m.path(map[bool]string{true: "large", false: "smaller"}[number < 4])))
				defer file.Close()
				ok(t, readsAs(file, content[:1]))
			}
			var peak, samplesSince int
			waitUntil(t, "the buffers to stop filling", func() bool {
				if now := m.memoryWithSockets(); now > peak {
					peak, samplesSince = now, 0
				}
				samplesSince++
				return samplesSince > 25
			})
			m.fitsItsMemory(peak)
		})
	}
}
