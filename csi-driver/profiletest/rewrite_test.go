//go:build guest

// Tests that a half-done change of a pending file does not reach the store.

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
		names := []string{"patched", "reopened", "truncated"}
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
		m.restart()

		for _, name := range names {
			equal(t, name, m.stored(name), "old,")
		}
		patch := repeat(0, 4) + "ADded"
		m.hasSetAside(stringMap{"not-closed/patched": patch, "not-closed/reopened": patch, "not-closed/truncated": "old,other"})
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

func TestAPendingUploadDoesNotTakeALaterWriteWithIt(t *testing.T) {
	each(t, quickOr("rclone-s3", "s3 gcs azure-blob webdav sftp"), func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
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
	})
}
