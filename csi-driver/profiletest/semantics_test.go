//go:build guest

// Tests each cell of the table in docs/semantics.md. A probe finds out what a profile does, and the cell must
// begin with the probe's result in bold.

package profiletest

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
)

type probe func(m *mount) string

var probes = map[string]probe{
	"A write is in the store":       probeWrite,
	"`fsync`":                       probeSync,
	"Append":                        probeAppend,
	"Rename of a file":              probeRename,
	"Rename of a folder":            probeFolderRename,
	"The same, with a file open":    probeFolderRenameUnderWriter,
	"`chmod`":                       probeChmod,
	"Symbolic links":                probeLink(os.Symlink, func(*mount) string { return "file" }),
	"Hard links":                    probeLink(os.Link, func(m *mount) string { return m.path("file") }),
	"Locks":                         probeLocks,
	"Other nodes see a change":      probeVisibility,
	"A crash after close":           probeCrashAfterClose,
	"A crash during an overwrite":   probeCrashInOverwrite,
	"Memory for each listed object": nil,
}

func TestEachCellOfTheSemanticsPage(t *testing.T) {
	t.Parallel()
	tables := strings.Split(string(must(os.ReadFile("../../docs/semantics.md"))), "\n| what | `")[1:]
	columns := 0
	for _, rest := range tables {
		table, _, _ := strings.Cut("| what | `"+rest, "\n\n")
		var rows [][]string
		for line := range strings.Lines(table) {
			rows = append(rows, regexp.MustCompile(` *\| *`).Split(strings.Trim(line, "|\n "), -1))
		}
		columns += len(rows[0]) - 1
		checkTable(t, rows[0][1:], rows[2:])
	}
	equal(t, "columns", columns, len(shipped().Profiles))
}

func checkTable(t *testing.T, profiles []string, rows [][]string) {
	equal(t, "rows", len(rows), len(probes))
	tested := strings.Fields(quickOr("rclone-s3 s3fs sshfs s3", "gcs azure-blob webdav sftp"))
	for _, row := range rows {
		probe, isKnown := probes[row[0]]
		if !isKnown {
			t.Fatalf("no probe holds the row %q", row[0])
		}
		for i, cell := range row[1:] {
			profile := strings.Trim(profiles[i], "`")
			if !slices.Contains(tested, profile) {
				continue
			}
			t.Run(row[0]+"/"+profile, func(t *testing.T) {
				t.Parallel()
				m := volumeOf(t, profile)
				promised, _, _ := strings.Cut(strings.TrimPrefix(cell, "**"), ".**")
				if probe == nil {
					checkMemory(m, promised)
					return
				}
				m.put("file", "old")
				equal(t, "the cell", probe(m.start()), promised)
			})
		}
	}
}

func (m *mount) otherNode() *mount {
	return newVolume(m.store, m.profile).start()
}

// waitsForStore checks a call on a file that holds "new". One that waits fails while the store refuses, or has
// stored the file when it returns.
func (m *mount) waitsForStore(call func() error) bool {
	m.store.refusesWrites.Store(true)
	return call() != nil || m.stored("file") == "new"
}

func probeWrite(m *mount) string {
	// Another test's child would close the file at its exec, and s3fs uploads at any close.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	switch file := m.open("file", 0, "new"); {
	case m.stored("file") == "new":
		return "At the write"
	case m.waitsForStore(file.Close):
		return "At close"
	}
	return "After close"
}

func probeSync(m *mount) string {
	return map[bool]string{true: "Stores the file", false: "Does nothing"}[m.waitsForStore(m.hold("file", 0, "new").Sync)]
}

func probeAppend(m *mount) string {
	// A server's file that is written in place stays the same file.
	root, hasFiles := m.store.objects.(files)
	before, _ := os.Stat(root.file(m.store.prefix + "/file"))
	ok(m.T, m.hold("file", os.O_APPEND, "er").Close())
	m.flush()
	after, _ := os.Stat(root.file(m.store.prefix + "/file"))
	isUploaded := m.store.count(http.MethodPut)+m.store.count(http.MethodPost) > 0 || hasFiles && !os.SameFile(before, after)
	equal(m.T, "the file", m.stored("file"), "older")
	return map[bool]string{true: "Uploads the whole file", false: "In place"}[isUploaded]
}

func probeRename(m *mount) string {
	m.write("pending", "new")
	ok(m.T, os.Rename(m.path("file"), m.path("moved")))
	ok(m.T, os.Rename(m.path("pending"), m.path("file")))
	m.flush()
	equal(m.T, "the files", m.stored("moved")+m.stored("file")+m.stored("pending"), "oldnew"+missing)
	return map[bool]string{true: "Copies, then deletes", false: "Atomic"}[m.store.count(http.MethodDelete) > 0]
}

// The upload of t/new ends while t/old is being copied, unless the daemon holds it back.
func probeFolderRename(m *mount) string {
	ok(m.T, os.Mkdir(m.path("t"), 0o777))
	m.write("t/old", "old")
	m.flush()
	m.write("t/new", "new")
	// A close that arrives during the rename waits for it, and its upload could then never end first.
	if len(m.plan.Spec.Stop.FlushArgv) > 0 {
		m.awaitClose("t/new")
	}
	m.store.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
		if isRename(request) && request.Method != "MOVE" {
			eventually(func() bool { return m.report().Files == 0 })
		}
		return false
	}))
	if err := os.Rename(m.path("t"), m.path("u")); err != nil {
		return err.Error()
	}
	m.flush()
	found := m.stored("u/old") + m.stored("u/new") + m.stored("t/old") + m.stored("t/new")
	return map[bool]string{true: "Moves all of it", false: found}[found == "oldnew"+missing+missing]
}

func probeFolderRenameUnderWriter(m *mount) string {
	m.put("t/log", old)
	m.restart()
	file := m.hold("t/log", os.O_APPEND, "one")
	folder, verdict := "u", "Moves all of it"
	if err := os.Rename(m.path("t"), m.path("u")); errors.Is(err, syscall.EBUSY) {
		folder, verdict = "t", "Fails with EBUSY"
	}
	_, err := file.WriteString("two")
	err = errors.Join(err, file.Close())
	m.flush()
	if m.stored(folder+"/log") == old+"onetwo" && len(m.stored("t/log")+m.stored("u/log")) == len(old+"onetwo"+missing) {
		return verdict
	}
	return fmt.Sprint(err, brief(m.stored("u/log")), brief(m.stored("t/log")))
}

func probeChmod(m *mount) string {
	if err := os.Chmod(m.path("file"), 0o750); err != nil {
		return "Fails"
	}
	if must(os.Stat(m.otherNode().path("file"))).Mode().Perm() == 0o750 {
		return "Works"
	}
	return "Succeeds, and changes nothing that pods see"
}

func probeLink(link func(old, new string) error, target func(*mount) string) probe {
	return func(m *mount) string {
		if link(target(m), m.path("link")) != nil {
			return "Fail"
		}
		m.flush()
		equal(m.T, "the link", m.otherNode().read("link"), "old")
		return "Work"
	}
}

func probeLocks(m *mount) string {
	isFree := func(m *mount) (free []bool) {
		file := must(os.OpenFile(m.path("file"), os.O_RDWR, 0))
		m.Cleanup(func() { file.Close() })
		const lockOfOpenFile = 37
		return []bool{
			syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil,
			syscall.FcntlFlock(file.Fd(), lockOfOpenFile, &syscall.Flock_t{Type: syscall.F_WRLCK}) == nil,
		}
	}
	found := fmt.Sprint(isFree(m), isFree(m), isFree(m.otherNode()))
	return map[bool]string{true: "Within one daemon", false: found}[found == "[true true] [false false] [true true]"]
}

// probeVisibility shows that a cached view is kept and later expires. The duration is the profile's setting.
func probeVisibility(m *mount) string {
	other := m.otherNode()
	sees := func() bool {
		names := must(fs.Glob(os.DirFS(other.path("")), "*"))
		return slices.Contains(names, "new") && other.read("file") == "newer"
	}
	equal(m.T, "the change is seen before it is made", sees() || other.read("file") != "old", false)
	m.write("file", "newer")
	m.write("new", "new")
	m.flush()
	waitUntil(m.T, "the other node to see the change", sees)
	setting := regexp.MustCompile(`(?:dir-cache-time|DIR_CACHE_TIME|stat_cache_expire|dcache_timeout)=(\d+)`)
	daemon := m.command(m.plan.Spec.GetProgram().Argv)
	return fmt.Sprintf("Within %s s", setting.FindStringSubmatch(strings.Join(append(daemon.Args, daemon.Env...), " "))[1])
}

func probeCrashAfterClose(m *mount) string {
	if len(m.plan.Spec.Stop.FlushArgv) > 0 {
		m.writePending("file", "new")
	} else {
		m.write("file", "new")
	}
	m.killPending()
	m.restart()
	return map[bool]string{true: "Loses nothing", false: "Loses the file"}[m.stored("file") == "new"]
}

func probeCrashInOverwrite(m *mount) string {
	// Another test's child would close the file at its exec, and s3fs uploads at any close.
	syscall.ForkLock.RLock()
	m.open("file", os.O_TRUNC, "half")
	m.crash()
	syscall.ForkLock.RUnlock()
	m.restart()
	return stringMap{"old": "Leaves the old version", "": "Leaves an empty file", "half": "Leaves what was written"}[m.stored("file")]
}

func checkMemory(m *mount, promised string) {
	var bound float64
	must(fmt.Sscanf(promised, "Under %f KiB", &bound))
	// s3fs makes one request for each entry.
	count := cmp.Or(map[string]int{"s3fs": 4000, "sshfs": 20_000, "sftp": 20_000, "webdav": 10_000}[m.profile], 50_000)
	m.store.fill("many", count)
	m.start()
	must(os.Stat(m.path("many")))
	before := m.memory("VmHWM")
	folder := must(os.Open(m.path("many")))
	defer folder.Close()
	equal(m.T, "listed objects", len(must(folder.Readdirnames(0))), count)
	each := float64(m.memory("VmHWM")-before) / float64(count) / 1024
	if m.Logf("%.2f KiB", each); each >= bound {
		m.Errorf("each object takes %.2f KiB", each)
	}
}
