//go:build guest

// The calls of yandex-cloud/k8s-csi-s3, through go-systemd.

package peers

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

const secretKey = "made-up-secret-key"

func property(name string, value any) systemd.Property {
	return systemd.Property{Name: name, Value: dbus.MakeVariant(value)}
}

func unitOf(v volume) string {
	return "geesefs-" + systemd.PathBusEscape("7bucket/"+v.target) + ".service"
}

// stage reports whether the unit was already running.
func stage(t *testing.T, v volume, flags ...string) bool {
	t.Helper()
	conn, unit := connect(t), unitOf(v)
	argv := slices.Concat([]string{"/payload/testfs"}, flags, []string{v.target, v.store})
	found, err := conn.GetAllPropertiesContext(t.Context(), unit)
	must(t, err)
	if found["ActiveState"] == "active" {
		equal(t, found["ExecStart"].([][]any)[0][1].([]string), argv)
		return true
	}
	_, err = conn.StopUnitContext(t.Context(), unit, "replace", nil)
	contains(t, err, "not loaded")
	contains(t, conn.ResetFailedUnitContext(t.Context(), unit), "not loaded")

	dropIns := systemdDir + "/system/" + unit + ".d"
	must(t, os.MkdirAll(dropIns, 0o755))
	text := "[Service]\nExecStopPost=/bin/umount -f -l " + v.target + "\nTimeoutStopSec=20\n"
	must(t, os.WriteFile(dropIns+"/50-StopProps.conf", []byte(text), 0o600))
	_, err = conn.StartTransientUnitContext(t.Context(), unit, "replace", []systemd.Property{
		property("Description", "A mount for "+v.target),
		systemd.PropExecStart(argv, false),
		property("Environment", []string{"AWS_ACCESS_KEY_ID=made-up-id", "AWS_SECRET_ACCESS_KEY=" + secretKey}),
		property("CollectMode", "inactive-or-failed"),
	}, nil)
	must(t, err)
	return false
}

// unstage waits for the job's signal, which go-systemd receives on its second connection.
func unstage(t *testing.T, v volume) {
	t.Helper()
	units, err := connect(t).ListUnitsByNamesContext(t.Context(), []string{unitOf(v)})
	must(t, err)
	equal(t, len(units), 1)
	if state := units[0].ActiveState; state != "inactive" && state != "failed" {
		stop(t, unitOf(v))
	}
	must(t, os.Remove(v.target))
}

func TestGeesefsDriverStagesTwiceAndUnstages(t *testing.T) {
	v := newVolume(t)
	equal(t, stage(t, v), false)
	waitUntil(t, "the mount", v.works)
	pid := pidIn(t, unitOf(v))
	contains(t, read(fmt.Sprint("/proc/", pid, "/environ")), "AWS_SECRET_ACCESS_KEY="+secretKey+"\x00")
	await(t, unitOf(v), "SubState=running", "TimeoutStopUSec=20000000", "Id="+unitOf(v), "Type=simple")
	equal(t, stage(t, v), true)

	listed, err := connect(t).ListUnitsByPatternsContext(t.Context(), []string{"active"}, []string{"geesefs-*"})
	must(t, err)
	equal(t, len(listed), 1)
	equal(t, listed[0], systemd.UnitStatus{
		Name: unitOf(v), Description: "A mount for " + v.target, LoadState: "loaded", ActiveState: "active", SubState: "running",
		Path: dbus.ObjectPath("/org/freedesktop/systemd1/unit/" + systemd.PathBusEscape(unitOf(v))), JobPath: "/",
	})
	unstage(t, v)
	equal(t, isAlive(pid), false)
	await(t, unitOf(v), "LoadState=not-found")
}

func TestGeesefsDriverFindsADaemonThatFailedGoneAndStagesAgain(t *testing.T) {
	v := newVolume(t)
	stage(t, v, "--fail-while", v.store)
	await(t, unitOf(v), "LoadState=not-found")
	stage(t, v)
	waitUntil(t, "the mount", v.works)
	unstage(t, v)
}

func TestJobsEndWithTheirResult(t *testing.T) {
	conn := connect(t)
	for i, c := range [][4]string{
		{"simple", "/no/such/program", "done", "203"}, {"exec", "/no/such/program", "failed", "203"}, {"oneshot", "/bin/false", "failed", "1"},
	} {
		unit, result := fmt.Sprint("job", i, ".service"), make(chan string)
		// Versions of the driver before 0.40 send the property in this form.
		after := systemd.PropExecStart([]string{"/bin/touch", "/var/" + unit}, false)
		after.Name = "ExecStopPost"
		properties := []systemd.Property{systemd.PropType(c[0]), systemd.PropExecStart(c[1:2], false), after}
		_, err := conn.StartTransientUnitContext(t.Context(), unit, "fail", properties, result)
		must(t, err)
		equal(t, <-result, c[2])
		await(t, unit, "ActiveState=failed", "Result=exit-code", "ExecMainStatus="+c[3])
		must(t, os.Remove("/var/"+unit))
		_, err = conn.StartTransientUnitContext(t.Context(), unit, "fail", properties, nil)
		equal(t, err.(dbus.Error).Name, "org.freedesktop.systemd1.UnitExists")
		must(t, conn.ResetFailedUnitContext(t.Context(), unit))
	}
}

func TestTypedPropertiesReachTheKernel(t *testing.T) {
	sleep := systemd.PropExecStart([]string{"/bin/sleep", "1000"}, false)
	_, err := connect(t).StartTransientUnitContext(t.Context(), "typed.service", "fail", []systemd.Property{
		sleep, property("MemoryMax", uint64(32<<20)), property("CPUQuotaPerSecUSec", uint64(250_000)),
		property("TasksMax", uint64(7)), property("TimeoutStopUSec", uint64(5e6)),
	}, nil)
	must(t, err)
	equal(t, limitsOf(pidIn(t, "typed.service"), "memory.max", "cpu.max", "pids.max"), "[33554432 25000 100000 7]")
	state, err := connect(t).GetUnitPropertyContext(t.Context(), "typed.service", "SubState")
	must(t, err)
	equal(t, state.Value.Value(), "running")
	stop(t, "typed.service")

	_, err = connect(t).StartTransientUnitContext(t.Context(), "typed.service", "fail", []systemd.Property{sleep, property("NoSuchThing", true)}, nil)
	contains(t, err, "NoSuchThing")
}

func TestAgentRepairsTheDriversBindsKeepsItsVariablesSecretAndMayBeKilled(t *testing.T) {
	v, bind := newVolume(t), newVolume(t)
	stage(t, v)
	status := func() string { return run("", agentBinary, "status", unitOf(v), "-o", "json").stdout }
	waitUntil(t, "the target to be discovered", func() bool { return strings.Contains(status(), `"target":"`+v.target) })
	must(t, syscall.Mount(v.target, bind.target, "", syscall.MS_BIND, ""))

	must(t, agent.Process.Kill())
	_ = agent.Wait()
	startAgent()
	equal(t, stage(t, v), true)
	crashed := pidIn(t, unitOf(v))
	must(t, syscall.Kill(crashed, syscall.SIGKILL))
	all := await(t, unitOf(v), "NRestarts=1", "ActiveState=active")
	waitUntil(t, "the repair", func() bool { return v.works() && bind.works() })
	contains(t, read(fmt.Sprint("/proc/", pidIn(t, unitOf(v)), "/environ")), secretKey)

	records := run("", "grep", "-r", secretKey, "/run/mountwarden/state/units", agentLog).stdout
	equal(t, strings.Contains(fmt.Sprint(all, status(), records), secretKey), false)
	must(t, syscall.Unmount(bind.target, 0))
	unstage(t, v)
	_, err := os.Stat("/run/systemd")
	equal(t, os.IsNotExist(err), true)
}
