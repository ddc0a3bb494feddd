//go:build guest

// Tests of changes to a file that is still pending.

package profiletest

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestAFileThatWasRewrittenAfterAnAppendIsSetAside(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		names := []string{"patched", "reopened", "truncated", "gap", "extended", "overlap"}
		for _, name := range names {
			m.put(name, "old,")
		}
		m.start()
		patched := m.hold("patched", 0, "")
		must(patched.WriteAt([]byte("added"), 4))
		must(patched.WriteAt([]byte("AD"), 4))
		// While one handle stays open, rclone does not record that others have come and gone.
		m.hold("reopened", os.O_APPEND, "added")
		must(m.hold("reopened", 0, "").WriteAt([]byte("AD"), 4))
		m.hold("truncated", os.O_APPEND, "added")
		m.hold("truncated", os.O_TRUNC, "old,other")
		gap := m.hold("gap", 0, "")
		must(gap.WriteAt([]byte("a"), 4))
		must(gap.WriteAt([]byte("b"), 6))
		ok(t, m.hold("extended", os.O_APPEND, "a").Truncate(6))
		must(m.hold("overlap", 0, "").WriteAt([]byte("\x00\x00a"), 2))
		m.restart()

		for _, name := range names {
			equal(t, name, m.stored(name), "old,")
		}
		hole := repeat(0, 4)
		m.hasSetAside(stringMap{
			"not-closed/patched": hole + "ADded", "not-closed/reopened": hole + "ADded", "not-closed/truncated": "old,other",
			"not-closed/gap": hole + "a\x00b", "not-closed/extended": hole + "a\x00", "not-closed/overlap": hole + "a",
		})
	})
}

// stallWrites makes each write to the cache return long after its data is in the file. The kernel does the same to a
// daemon that has too many dirty pages.
func (m *mount) stallWrites() {
	tracer := exec.Command("strace", "-f", "-o/dev/null", "-etrace=pwrite64", "-einject=pwrite64:delay_exit=4s", fmt.Sprint("-p", m.daemon.Process.Pid))
	messages := bufio.NewReader(must(tracer.StderrPipe()))
	ok(m.T, tracer.Start())
	m.Cleanup(func() { m.crash(); tracer.Wait() })
	if line, _ := messages.ReadString('\n'); !strings.Contains(line, "attached") {
		m.Fatalf("strace said %q", line)
	}
}

// This test is not parallel, because a stalled write would hold up the other tests' children.
func TestAPendingUploadDoesNotTakeALaterWriteWithIt(t *testing.T) {
	m := volumeOf(t, "rclone-s3")
	m.put("file", "old")
	m.start().stallWrites()
	m.write("file", "")
	m.awaitClose("file")
	file := m.hold("file", 0, "half")
	if stored := m.stored("file"); stored != "old" && stored != "" {
		t.Errorf("the object is %q, which was never closed", stored)
	}
	ok(t, file.Close())
	m.flush()
	equal(t, "the object after the close", m.stored("file"), "half")
}

func TestAPendingFileIsTruncatedByItsName(t *testing.T) {
	each(t, withRclone, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("stored", "old")
		m.start().writePending("stored", "longer")
		m.writePending("new", "longer")
		names := []string{"stored", "new"}
		for _, name := range names {
			ok(t, os.Truncate(m.path(name), 3))
			equal(t, "reading "+name, m.read(name), "lon")
		}
		m.store.refusesWrites.Store(false)
		// The kernel reports a close late, so these truncations meet it.
		for number := range 20 {
			name := fmt.Sprint("just closed ", number)
			m.write(name, "longer")
			ok(t, os.Truncate(m.path(name), 3))
			names = append(names, name)
		}
		m.flush()
		for _, name := range names {
			equal(t, name, m.stored(name), "lon")
		}
	})
}
