//go:build guest

// Package profiletest runs the shipped profiles' daemons from their runtimes, with the command lines that the
// driver plans. The tests stand in for the agent. scripts/test-profiles runs them in their own namespaces.
package profiletest

import (
	"bytes"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Only a failing test reaches this timeout.
const timeout = 60 * time.Second

// trees holds the file tree of each runtime, and that of the SSH server.
var trees = os.Getenv("MOUNTWARDEN_TREES")

// allStores adds the slower half of the tests.
var allStores = os.Getenv("MOUNTWARDEN_ALL_STORES") != ""

// quickOr returns the profiles of a quick run, and adds the others if all stores are tested.
func quickOr(quick, others string) string {
	if allStores {
		return quick + " " + others
	}
	return quick
}

var (
	// The profiles that have the attributes of the base rclone.
	byStore = quickOr("s3 webdav sftp", "gcs azure-blob")
	// The profiles that make rclone-s3's promises about data. Those overHTTP can have a request intercepted.
	overHTTP   = quickOr("rclone-s3 webdav", "s3 gcs azure-blob")
	withRclone = overHTTP + quickOr("", "sftp")
)

type stringMap = map[string]string

func TestMain(m *testing.M) {
	if os.Getpid() != 1 {
		log.Fatal("these tests mount file systems; run them with scripts/test-profiles")
	}
	check(exec.Command("ip", "link", "set", "lo", "up").Run())
	for _, name := range []string{"rclone", "s3fs", "sshfs", "sshd"} {
		prepareRuntime(filepath.Join(trees, name))
	}
	startSeaweedFS()
	startSSHServer()
	startWebDAVServer()
	if allStores {
		startGCSServer()
		startAzurite()
	}
	os.Exit(m.Run())
}

// prepareRuntime adds what the agent provides in a runtime.
func prepareRuntime(root string) {
	for _, folder := range []string{"/dev", "/proc", "/tmp", "/scratch", "/run/bin"} {
		check(os.MkdirAll(root+folder, 0o755))
	}
	for _, folder := range []string{"/dev", "/proc"} {
		check(syscall.Mount(folder, root+folder, "", syscall.MS_BIND, ""))
	}
	check(os.Chmod(root+"/tmp", 0o777|os.ModeSticky))
	serveMounts(root)
	agent := must(os.ReadFile(os.Getenv("MOUNTWARDEN_AGENT")))
	for _, name := range []string{"fusermount", "fusermount3"} {
		check(os.WriteFile(root+"/run/bin/"+name, agent, 0o755))
	}
}

// startServer returns once the server listens.
func startServer(server *exec.Cmd, address string) {
	check(server.Start())
	listens := func() bool {
		connection, err := net.Dial("tcp", address)
		return err == nil && connection.Close() == nil
	}
	if !eventually(listens) {
		log.Fatalf("%s does not listen", server.Path)
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %s, want %s", what, brief(got), brief(want))
	}
}

// brief shortens a long text with run-length encoding.
func brief(value any) string {
	text := fmt.Sprint(value)
	if len(text) < 200 {
		return fmt.Sprintf("%q", text)
	}
	var runs []string
	for rest := text; rest != "" && len(runs) < 6; {
		next := strings.TrimLeft(rest, rest[:1])
		runs, rest = append(runs, fmt.Sprintf("%d×%q", len(rest)-len(next), rest[0])), next
	}
	return fmt.Sprint(len(text), " bytes ", runs)
}

func eventually(condition func() bool) bool {
	for deadline := time.Now().Add(timeout); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func waitUntil(t *testing.T, what string, condition func() bool) {
	t.Helper()
	if !eventually(condition) {
		t.Fatalf("gave up waiting for %s", what)
	}
}

// each runs a test for the given profiles, in parallel with all other tests.
func each(t *testing.T, profiles string, test func(t *testing.T, profile string)) {
	t.Parallel()
	for profile := range strings.FieldsSeq(profiles) {
		t.Run(profile, func(t *testing.T) {
			t.Parallel()
			test(t, profile)
		})
	}
}

func repeat(letter byte, count int) string {
	return string(bytes.Repeat([]byte{letter}, count))
}

func noise(length int) string {
	data := make([]byte, length)
	rand.NewChaCha8([32]byte{byte(length)}).Read(data)
	return string(data)
}
