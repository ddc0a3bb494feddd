//go:build guest

// Package peers calls a service manager with the libraries that CSI drivers use, in the same order as those
// drivers. The tests run against the agent or real systemd, whichever the guest has. Tests named TestAgent
// cover what only the agent does.
package peers

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

const (
	agentBinary = "/payload/mountwarden"
	mountRoot   = "/var/lib/kubelet"
	agentLog    = "/var/agent.log"
)

var (
	// The folder that a driver mounts at /run/systemd.
	systemdDir = "/run/systemd"
	agent      *exec.Cmd
)

func TestMain(m *testing.M) {
	if os.Getenv("MOUNTWARDEN_GUEST") != "1" {
		fmt.Fprintln(os.Stderr, "these tests change the machine's mounts and cgroups; run them with vm-tests/run peers")
		os.Exit(1)
	}
	check(os.MkdirAll(mountRoot, 0o755))
	if _, err := os.Stat("/run/systemd/private"); err != nil {
		systemdDir = "/run/mountwarden/systemd"
		check(os.Symlink(agentBinary, "/payload/systemd-run"))
		startAgent()
	}
	if m.Run() != 0 && agent != nil {
		log, _ := os.ReadFile(agentLog)
		fmt.Printf("the end of the agent's log:\n%s", log[max(0, len(log)-8192):])
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func startAgent() {
	log, err := os.OpenFile(agentLog, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	check(err)
	defer log.Close()
	agent = exec.Command(agentBinary, "serve", "--systemd-socket", systemdDir+"/private")
	agent.Stderr = log
	check(agent.Start())
	for {
		if conn, err := net.Dial("unix", "/run/mountwarden/api/v1.sock"); err == nil {
			conn.Close()
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func contains(t *testing.T, text any, part string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(text), part) {
		t.Fatalf("%q is not in: %v", part, text)
	}
}

func waitUntil(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func read(file string) string {
	text, _ := os.ReadFile(file)
	return strings.TrimSpace(string(text))
}

type ran struct {
	code           int
	stdout, stderr string
}

// run returns only when every process has closed the command's output.
func run(input string, argv ...string) ran {
	var stdout, stderr bytes.Buffer
	command := exec.Command(argv[0], argv[1:]...)
	command.Stdin, command.Stdout, command.Stderr = strings.NewReader(input), &stdout, &stderr
	if err := command.Run(); command.ProcessState == nil {
		panic(err)
	}
	return ran{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// dial connects without a Hello, as both drivers do.
func dial() (*dbus.Conn, error) {
	conn, err := dbus.Dial("unix:path=" + systemdDir + "/private")
	if err == nil {
		err = conn.Auth([]dbus.Auth{dbus.AuthExternal("0")})
	}
	return conn, err
}

func connect(t *testing.T) *systemd.Conn {
	t.Helper()
	conn, err := systemd.NewConnection(dial)
	must(t, err)
	t.Cleanup(conn.Close)
	return conn
}

// await waits until a unit's properties have these values, given as NAME=VALUE, and returns them all.
func await(t *testing.T, unit string, wanted ...string) (all map[string]any) {
	t.Helper()
	conn := connect(t)
	defer func() {
		if t.Failed() {
			t.Log("it has", all["LoadState"], all["ActiveState"], all["SubState"], all["Result"], all["ExecMainCode"], all["ExecMainStatus"])
		}
	}()
	waitUntil(t, fmt.Sprint(unit, wanted), func() bool {
		all, _ = conn.GetAllPropertiesContext(t.Context(), unit)
		for _, pair := range wanted {
			if name, value, _ := strings.Cut(pair, "="); fmt.Sprint(all[name]) != value {
				return false
			}
		}
		return true
	})
	return all
}

func stop(t *testing.T, unit string) {
	t.Helper()
	result := make(chan string)
	_, err := connect(t).StopUnitContext(t.Context(), unit, "replace", result)
	must(t, err)
	equal(t, <-result, "done")
}

// volume is a target, and a store for the test daemon with one file.
type volume struct {
	target, store string
}

func newVolume(t *testing.T) volume {
	target, err := os.MkdirTemp(mountRoot, "volume")
	must(t, err)
	v := volume{target, t.TempDir()}
	must(t, os.WriteFile(filepath.Join(v.store, "file"), []byte("stored"), 0o644))
	return v
}

func (v volume) works() bool {
	return read(v.target+"/file") == "stored"
}

func isMounted(path string) bool {
	return strings.Contains(read("/proc/self/mountinfo"), " "+path+" ")
}

// pidIn returns a unit's only process, according to the kernel.
func pidIn(t *testing.T, unit string) (pid int) {
	t.Helper()
	cgroup := await(t, unit, "ActiveState=active")["ControlGroup"]
	waitUntil(t, "one process", func() bool {
		pid, _ = strconv.Atoi(read(fmt.Sprint("/sys/fs/cgroup", cgroup, "/cgroup.procs")))
		return pid != 0
	})
	return pid
}

func limitsOf(pid int, files ...string) (values []string) {
	_, cgroup, _ := strings.Cut(read(fmt.Sprint("/proc/", pid, "/cgroup")), "0::")
	for _, file := range files {
		values = append(values, read("/sys/fs/cgroup"+cgroup+"/"+file))
	}
	return values
}

// isAlive counts a zombie as alive only under the agent. systemd finishes a stop job before it reaps.
func isAlive(pid int) bool {
	status := read(fmt.Sprint("/proc/", pid, "/status"))
	unreaped := strings.Contains(status, "State:\tZ") || strings.Contains(status, "State:\tX")
	return status != "" && (agent != nil || !unreaped)
}
