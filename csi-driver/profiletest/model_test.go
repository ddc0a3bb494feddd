//go:build guest

// A seeded model test. It kills the daemon at random while files are written, and compares the bucket with a
// model. MOUNTWARDEN_SEED selects other writes and other timings.

package profiletest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

const (
	writers = 5
	kills   = 8
)

// modelFile is what one writer knows of its own file.
type modelFile struct {
	name   string
	random *rand.Rand
	// The file's content as its writer sees it, if the last change succeeded.
	content string
	// The versions that the object may have: its initial version, and each one closed since.
	versions []string
	// An append that may have been open at the kill. Any prefix from its initial length on may be stored.
	appending  string
	appendFrom int
	changes    int
}

func (f *modelFile) allows(object string) bool {
	isPartOfAppend := f.appending != "" && len(object) >= f.appendFrom && strings.HasPrefix(f.appending, object)
	return isPartOfAppend || slices.Contains(f.versions, object)
}

// change makes one change in several writes, and fails once the daemon is dead.
func (f *modelFile) change(m *mount) error {
	f.changes++
	data := strings.Repeat(fmt.Sprintf("%s %d,", f.name, f.changes), 1+f.random.IntN(20000))
	path, flags, offset, next := m.path(f.name), os.O_WRONLY, 0, data
	switch kind := f.random.IntN(4); {
	case f.content == missing || kind == 0:
		flags |= os.O_CREATE | os.O_TRUNC
	case kind == 1:
		path, flags = path+".tmp", flags|os.O_CREATE|os.O_TRUNC
	case kind == 2:
		offset = f.random.IntN(len(f.content))
		next = f.content[:offset] + data + f.content[min(len(f.content), offset+len(data)):]
	default:
		flags, offset, next = flags|os.O_APPEND, len(f.content), f.content+data
		f.appending, f.appendFrom = next, offset
	}
	file, err := os.OpenFile(path, flags, 0o666)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Seek(int64(offset), 0); err != nil {
		return err
	}
	for part := range slices.Chunk([]byte(data), len(data)/4+1) {
		time.Sleep(time.Duration(f.random.IntN(40)) * time.Millisecond)
		if _, err := file.Write(part); err != nil {
			return err
		}
	}
	// From here on the version may be uploaded, even if the daemon dies before close returns.
	f.versions = append(f.versions, next)
	if err := file.Close(); err != nil {
		return err
	}
	if path != m.path(f.name) {
		if err := os.Rename(path, m.path(f.name)); err != nil {
			return err
		}
	}
	f.content, f.appending = next, ""
	return nil
}

func TestUnderRandomKillsEachObjectIsAVersionThatWasClosed(t *testing.T) {
	each(t, quickOr("rclone-s3", "s3 gcs azure-blob webdav sftp read-cache"), func(t *testing.T, profile string) {
		seed := must(strconv.ParseUint(os.Getenv("MOUNTWARDEN_SEED"), 10, 64))
		random := rand.New(rand.NewPCG(seed, 0))
		m := volumeOf(t, strings.Replace(profile, "read-cache", "s3", 1))
		if profile == "read-cache" {
			m.attributes["readCache"] = "1Mi"
		}
		m.store.hasOpaqueETags.Store(seed%2 == 1 && strings.HasSuffix(profile, "s3"))
		// Upload sooner than the profile does, so that the kills hit many uploads.
		sooner := m.settings.Profiles[m.profile]
		sooner.Args = append(sooner.Args, literal("--vfs-write-back=100ms"))
		m.settings.Profiles[m.profile] = sooner
		var files []*modelFile
		for i := range writers {
			files = append(files, &modelFile{name: fmt.Sprint("file", i), random: rand.New(rand.NewPCG(seed, uint64(i+1))), content: missing})
		}
		m.start()

		for range kills {
			m.store.delay.Store(int64(random.IntN(30)) * int64(time.Millisecond))
			var running sync.WaitGroup
			for _, f := range files {
				f.versions, f.appending = []string{f.content}, ""
				running.Go(func() {
					for f.change(m) == nil {
						time.Sleep(time.Duration(f.random.IntN(300)) * time.Millisecond)
					}
				})
			}
			time.Sleep(time.Duration(200+random.IntN(1300)) * time.Millisecond)
			m.crash()
			running.Wait()
			m.kill()
			if random.IntN(2) == 0 {
				ok(t, m.begin())
				time.Sleep(time.Duration(random.IntN(800)) * time.Millisecond)
			}
			m.restart()

			for _, f := range files {
				if f.content = m.stored(f.name); !f.allows(f.content) {
					t.Fatalf("with the seed %d, %s is no version that was closed: %s, which begins %.20q after %d changes",
						seed, f.name, brief(f.content), f.content, f.changes)
				}
				if f.content != missing {
					equal(t, "reading "+f.name, m.read(f.name), f.content)
				}
			}
		}
		if len(m.setAside()) == 0 || len(m.store.names()) == 0 {
			t.Errorf("with the seed %d, no kill met a writer", seed)
		}
	})
}
