//go:build guest

// The calls of version 1 of awslabs/mountpoint-s3-csi-driver, through godbus on one connection.

package peers

import (
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"golang.org/x/sys/unix"
)

const manager = "org.freedesktop.systemd1.Manager."

// listener relies only on signals, and never subscribes to them.
type listener struct {
	t       *testing.T
	manager dbus.BusObject
	signals chan *dbus.Signal
}

func newListener(t *testing.T) listener {
	conn, err := dial()
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	l := listener{t, conn.Object("org.freedesktop.systemd1", "/org/freedesktop/systemd1"), make(chan *dbus.Signal, 4096)}
	conn.Signal(l.signals)
	return l
}

// follow looks at each change of a unit separately. It returns false if the unit is removed first.
func (l listener) follow(unit string, path dbus.ObjectPath, isDone func(changed map[string]dbus.Variant) bool) bool {
	l.t.Helper()
	for {
		select {
		case signal := <-l.signals:
			switch {
			case signal.Name == manager+"UnitNew" && signal.Body[0] == unit:
				path = signal.Body[1].(dbus.ObjectPath)
			case signal.Name == manager+"UnitRemoved" && signal.Body[0] == unit:
				return false
			case signal.Path == path && isDone(signal.Body[1].(map[string]dbus.Variant)):
				return true
			}
		case <-time.After(time.Minute):
			l.t.Fatalf("no signal settles %s", unit)
		}
	}
}

// start also returns the program's output, which ends only when every process has closed the terminal.
func (l listener) start(unit, kind string, argv []string, isDone func(map[string]dbus.Variant) bool) (bool, string) {
	l.t.Helper()
	master, err := os.Open("/dev/ptmx")
	must(l.t, err)
	defer master.Close()
	must(l.t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	must(l.t, err)

	properties := []systemd.Property{
		property("Description", "A mount"), property("Type", kind), property("StandardOutput", "tty"), property("StandardError", "tty"),
		property("TTYPath", fmt.Sprint("/dev/pts/", number)), systemd.PropExecStart(argv, true),
	}
	if kind == "oneshot" {
		properties = append(properties, property("RemainAfterExit", true))
	} else {
		properties = append(properties, property("Environment", []string{"AWS_REGION=made-up"}))
	}
	var job dbus.ObjectPath
	must(l.t, l.manager.Call(manager+"StartTransientUnit", 0, unit, "fail", properties, []systemd.PropertyCollection{}).Store(&job))
	settled := l.follow(unit, "", isDone)
	output, _ := io.ReadAll(master)
	return settled, string(output)
}

func (l listener) mount(unit string, argv ...string) (bool, string) {
	l.t.Helper()
	return l.start(unit, "forking", argv, func(changed map[string]dbus.Variant) bool { return changed["ActiveState"].Value() == "active" })
}

func (l listener) unmount(unit, program, target string) (status int32, output string) {
	l.t.Helper()
	settled, output := l.start(unit, "oneshot", []string{program, target}, func(changed map[string]dbus.Variant) bool {
		code, _ := changed["ExecMainCode"].Value().(int32)
		status, _ = changed["ExecMainStatus"].Value().(int32)
		return code != 0
	})
	equal(l.t, settled, true)
	must(l.t, l.manager.Call(manager+"StopUnit", 0, unit, "fail").Err)
	await(l.t, unit, "LoadState=not-found")
	return status, output
}

// likeMountpoint imitates mount-s3. It forks, the child closes its output, and the parent exits once the
// mount exists.
func likeMountpoint(v volume) []string {
	script := `/payload/testfs $0 $1 >/dev/null 2>&1 & until [ -e $0/file ]; do sleep 0.1; done; echo mounted in $AWS_REGION`
	return []string{"/bin/sh", "-c", script, v.target, v.store}
}

func TestMountpointDriverMountsAndUnmounts(t *testing.T) {
	l, v, unit := newListener(t), newVolume(t), "mount-s3-1.19.0-a1.service"
	mounted, output := l.mount(unit, likeMountpoint(v)...)
	equal(t, fmt.Sprint(mounted, v.works()), "true true")
	contains(t, output, "mounted in made-up")

	held, err := os.Open(v.target)
	must(t, err)
	status, output := l.unmount("mount-s3-umount-a2.service", "/bin/umount", v.target)
	equal(t, status, 32)
	contains(t, output, "target is busy")
	must(t, held.Close())
	status, _ = l.unmount("mount-s3-umount-a3.service", "/bin/umount", v.target)
	equal(t, status, 0)
	must(t, os.Remove(v.target))
	await(t, unit, "LoadState=not-found")
}

func TestMountpointDriverLearnsOfAFailureFromTheUnitsRemoval(t *testing.T) {
	l, v := newListener(t), newVolume(t)
	mounted, output := l.mount("mount-s3-1.19.0-b1.service", "/payload/testfs", "--fail-while", v.store, v.target, v.store)
	equal(t, mounted, false)
	contains(t, output, "the store refused the key")
	mounted, _ = l.mount("mount-s3-1.19.0-b2.service", "/no/such/program", v.target)
	equal(t, mounted, false)
}

// The driver freezes at the 33rd change of a unit that it no longer watches.
func TestAgentAnnouncesNoRestartAndHasAnUmountOfItsOwn(t *testing.T) {
	l, v, unit := newListener(t), newVolume(t), "mount-s3-1.19.0-c1.service"
	l.mount(unit, likeMountpoint(v)...)
	for number := 2; number <= 4; number++ {
		must(t, syscall.Kill(pidIn(t, unit), syscall.SIGKILL))
		waitUntil(t, "the next run", func() bool {
			status := run("", agentBinary, "status", unit, "-o", "json").stdout
			return strings.Contains(status, `"state":"ready"`) && strings.Contains(status, fmt.Sprintf(`"run":%d,"runtime`, number))
		})
	}
	// The parent has exited.
	pidIn(t, unit)
	for len(l.signals) > 0 {
		if signal := <-l.signals; strings.HasSuffix(string(signal.Path), systemd.PathBusEscape(unit)) {
			t.Fatalf("a restart was announced: %v", signal)
		}
	}
	status, _ := l.unmount("mount-s3-umount-c2.service", "/no/such/umount", v.target)
	equal(t, fmt.Sprint(status, isMounted(v.target)), "0 false")
	status, output := l.unmount("mount-s3-umount-c3.service", "/no/such/umount", v.target)
	equal(t, status, 32)
	contains(t, output, "not mounted")
	await(t, unit, "LoadState=not-found")
}
