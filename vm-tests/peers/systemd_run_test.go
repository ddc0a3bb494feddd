//go:build guest

package peers

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	mount "k8s.io/mount-utils"
)

// systemdRun takes the flags as one string, followed by the command.
func systemdRun(flags string, command ...string) ran {
	return run("", append(append([]string{"systemd-run"}, strings.Fields(flags)...), command...)...)
}

func succeeds(t *testing.T, r ran) string {
	t.Helper()
	if r.code != 0 {
		t.Fatalf("%+v", r)
	}
	return r.stdout
}

func TestMountUtilsMountsInScopesAndItsDaemonOutlivesTheCall(t *testing.T) {
	v, bind, memory := newVolume(t), newVolume(t).target, newVolume(t).target
	helper := "#!/bin/sh\nexec /payload/testfs $2 $1 --fork >/dev/null 2>&1\n"
	must(t, os.WriteFile("/sbin/mount.testfs", []byte(helper), 0o755))
	mounter := mount.New("")

	must(t, mounter.Mount(v.store, v.target, "testfs", nil))
	waitUntil(t, "the mount", v.works)
	daemon, err := strconv.Atoi(strings.TrimSpace(run("", "pgrep", "-f", "exe "+v.target).stdout))
	must(t, err)
	if own := read("/proc/self/cgroup"); read(fmt.Sprint("/proc/", daemon, "/cgroup")) == own {
		t.Fatalf("the daemon is in its caller's cgroup, %s", own)
	}
	must(t, mounter.Mount(v.target, bind, "", []string{"bind", "ro"}))
	must(t, mounter.MountSensitive("tmpfs", memory, "tmpfs", []string{"size=1m"}, []string{"mode=750"}))
	equal(t, read(bind+"/file"), "stored")
	contains(t, os.WriteFile(bind+"/new", nil, 0o644), "read-only")
	contains(t, mounter.Mount("none", bind, "no-such-type", nil), "exit status 32")

	for _, target := range []string{memory, bind, v.target} {
		equal(t, isMounted(target), true)
		must(t, mount.CleanupMountPoint(target, mounter, true))
	}
	waitUntil(t, "the daemon to leave", func() bool { return !isAlive(daemon) })
}

func TestAScopeIsItsCallerUnderLimits(t *testing.T) {
	script := `read line; echo $line $$ $PWD $(readlink /proc/self/ns/mnt) $OWN $GIVEN '${OWN}' >&3
		cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat memory.max cpu.max pids.max >&3; exit 7`
	output, err := os.CreateTemp(t.TempDir(), "")
	must(t, err)
	command := exec.Command("systemd-run", "--scope", "--unit=caller", "-E", "GIVEN=given", "-p", "MemoryMax=48M",
		"-pCPUQuota=150%", "--property=TasksMax=20", "--", "sh", "-c", script)
	command.Dir, command.Stdin, command.ExtraFiles = "/var", strings.NewReader("input\n"), []*os.File{output}
	command.Env = []string{"PATH=" + os.Getenv("PATH"), "OWN=own"}
	command.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS}
	said, _ := command.CombinedOutput()

	equal(t, string(said), "Running scope as unit: caller.scope\n")
	equal(t, command.ProcessState.ExitCode(), 7)
	words := strings.Fields(read(output.Name()))
	if own, _ := os.Readlink("/proc/self/ns/mnt"); words[3] == own {
		t.Fatal("it has left its caller's mount namespace")
	}
	equal(t, append(words[:3], words[4:]...), fmt.Sprintf("[input %d /var own given ${OWN} 50331648 150000 100000 20]", command.Process.Pid))
}

func TestTheProgramIsNamedByItsPath(t *testing.T) {
	path, err := exec.LookPath("cat")
	must(t, err)
	for _, flags := range []string{"--quiet --scope", "--quiet --pipe"} {
		equal(t, systemdRun(flags, "cat", "/proc/self/cmdline"), ran{0, path + "\x00/proc/self/cmdline\x00", ""})
		missing := systemdRun(flags, "no-such-program")
		equal(t, missing.code, 1)
		contains(t, missing.stderr, "Failed to find executable no-such-program")
	}
}

func TestEachTypeOfServicePassesItsResultOn(t *testing.T) {
	for _, c := range []struct {
		flags, script string
		code          int
	}{
		{"", "exit 3", 0},
		{"--service-type=exec", "exit 3", 0},
		{"--service-type=oneshot", "exit 0", 0},
		{"--service-type=oneshot", "exit 3", 1},
		{"--service-type=forking", "exit 3", 1},
		{"--wait", "exit 0", 0},
		{"--wait", "sleep 1000 & exit 3", 3},
		{"--wait --service-type=exec", "kill -KILL $$$$", 255},
		{"--wait", "kill -TERM $$$$", 0},
		{"--wait --service-type=oneshot", "exit 3", 1},
		{"--service-type=oneshot -p TimeoutStartSec=500ms", "sleep 1000", 1},
		{"--wait -p MemoryMax=16M -p MemorySwapMax=0", "exec tail /dev/zero", 1},
		// Qiniu's probe.
		{"--no-ask-password --unit=systemd-test.service --pipe --service-type=forking", "true", 0},
	} {
		if r := systemdRun("--collect "+c.flags, "sh", "-c", c.script); r.code != c.code {
			t.Errorf("%+v: got %+v", c, r)
		}
	}
}

func TestPipeGivesTheServiceTheCallersDescriptorsAndNothingElse(t *testing.T) {
	t.Setenv("OWN", "own")
	r := run("input", "systemd-run", "--pipe", "--collect", "--unit=piped", "sh", "-c", "cat; echo error $PWD $OWN >&2; exit 4")
	equal(t, fmt.Sprint(r.code, r.stdout), "4input")
	contains(t, r.stderr, "Running as unit: piped.service\n")
	contains(t, r.stderr, "error /\n")
}

func TestVariablesAreExpandedInAServicesArguments(t *testing.T) {
	t.Setenv("TAKEN", "from the caller")
	r := run("", "systemd-run", "-qP", "-E", `A=1 "x y"`, "--setenv=TAKEN", "-p", `Environment="B=b c" C=\x41`, "printf", "[%s]",
		"$A", "-${A}-", "-$A", "$NONE", "${NONE}", "$$A", "${A:-z}", "${TAKEN}", "${B}${C}", "%n", "${A")
	equal(t, r, ran{0, `[1][x y][-1 "x y"-][-$A][][$A][${A:-z}][from the caller][b cA][%n][${A]`, ""})
}

func TestPropertiesReachTheKernelInSystemdsUnits(t *testing.T) {
	succeeds(t, systemdRun("--unit=limited --service-type=exec --description=Limited -p MemoryMax=0.25G -p MemoryHigh=200M -p MemoryLow=8192K "+
		"-p MemorySwapMax=0 -p CPUQuota=12.5% -p CPUWeight=300 -p TasksMax=9 -p LimitNOFILE=99 -p MemoryAccounting=yes", "sleep", "1000"))
	pid := pidIn(t, "limited.service")
	equal(t, limitsOf(pid, "memory.max", "memory.high", "memory.low", "memory.swap.max", "cpu.max", "cpu.weight", "pids.max"),
		"[268435456 209715200 8388608 0 12500 100000 300 9]")
	contains(t, strings.Join(strings.Fields(read(fmt.Sprint("/proc/", pid, "/limits"))), " "), "Max open files 99 99")
	await(t, "limited.service", "Description=Limited", "Type=exec", "MemoryMax=268435456", fmt.Sprint("MainPID=", pid))

	again := systemdRun("--unit=limited", "true")
	equal(t, again.code, 1)
	contains(t, again.stderr, "Failed to start transient service unit: Unit limited.service ")
	stop(t, "limited.service")
	equal(t, isAlive(pid), false)
}

func TestAFailedUnitKeepsItsNameUntilItIsResetOrCollected(t *testing.T) {
	succeeds(t, systemdRun("--unit=kept", "sh", "-c", "exit 3"))
	await(t, "kept.service", "ActiveState=failed", "Result=exit-code", "ExecMainCode=1", "ExecMainStatus=3")
	stop(t, "kept.service")
	equal(t, systemdRun("--unit=kept", "true").code, 1)
	must(t, connect(t).ResetFailedUnitContext(t.Context(), "kept.service"))
	await(t, "kept.service", "LoadState=not-found")

	equal(t, systemdRun("--unit=kept --wait --collect", "false").code, 1)
	await(t, "kept.service", "LoadState=not-found")
	succeeds(t, systemdRun("--unit=kept --wait", "true"))
	await(t, "kept.service", "LoadState=not-found")
}

func TestAServiceRemainsUntilItIsStoppedAndThenRunsItsCommands(t *testing.T) {
	log := t.TempDir() + "/log"
	succeeds(t, run("", "systemd-run", "--unit=remains", "--service-type=oneshot", "--remain-after-exit", "-E", "WORD=after",
		"-p", fmt.Sprintf("ExecStop=/bin/sh -c 'echo stop >>%s'", log),
		"-p", fmt.Sprintf("ExecStopPost=/bin/sh -c 'echo ${WORD} >>%s'", log), "true"))
	await(t, "remains.service", "ActiveState=active", "SubState=exited", "ExecMainCode=1", "ExecMainStatus=0")
	equal(t, read(log), "")
	stop(t, "remains.service")
	equal(t, read(log), "stop\nafter")
}

func TestAStopSendsTheKillSignalAndThenKills(t *testing.T) {
	log := t.TempDir() + "/log"
	script := fmt.Sprintf("trap 'echo hung up >%s' HUP; echo ready >%[1]s; while :; do sleep 1; done", log)
	succeeds(t, systemdRun("--unit=stubborn --collect -p KillSignal=SIGHUP -p TimeoutStopSec=3s", "sh", "-c", script))
	waitUntil(t, "the trap", func() bool { return read(log) == "ready" })
	cgroup := await(t, "stubborn.service", "TimeoutStopUSec=3000000")["ControlGroup"]
	stop(t, "stubborn.service")
	equal(t, read(log), "hung up")
	equal(t, read(fmt.Sprint("/sys/fs/cgroup", cgroup, "/cgroup.procs")), "")
}

func TestRestartsFollowTheirRuleUpToTheStartLimit(t *testing.T) {
	for i, c := range []struct {
		flags, ending string
		runs          int
	}{
		{"-p Restart=on-failure", "exit 1", 3},
		{"-p Restart=on-failure", "exit 0", 1},
		{"-p Restart=always -p RestartSec=10ms", "exit 0", 3},
		{"-p Restart=on-abnormal", "exit 1", 1},
		{"-p Restart=on-abnormal", "kill -KILL $$$$", 3},
		{"-p Restart=no", "exit 1", 1},
	} {
		log := fmt.Sprint(t.TempDir(), "/", i)
		systemdRun("--wait --collect -p StartLimitBurst=3 "+c.flags, "sh", "-c", "echo run >>"+log+"; "+c.ending)
		if runs := len(strings.Fields(read(log))); runs != c.runs {
			t.Errorf("%+v: got %d runs", c, runs)
		}
	}
}

func TestBadValuesAndUnknownNamesAreRefused(t *testing.T) {
	for _, c := range [][2]string{
		{"-p MemoryMax=64Mi", "MemoryMax"}, {"-p CPUQuota=50", "CPU"}, {"-p NoSuchThing=1", "NoSuchThing"},
		{"--no-such-flag", "--no-such-flag"}, {"--scope --pipe", "--scope"}, {"--service-type=nonsense", "nonsense"},
	} {
		r := systemdRun(c[0], "true")
		equal(t, r.code, 1)
		contains(t, r.stderr, c[1])
	}
}

func TestAgentRefusesByNameWhatItWouldNotHonour(t *testing.T) {
	for _, flag := range []string{"--user", "--pty", "--slice=a.slice", "--uid=5", "-pPrivateTmp=yes", "-pKillMode=none", "-pType=notify"} {
		r := systemdRun(flag, "true")
		name, _, _ := strings.Cut(strings.TrimPrefix(flag, "-p"), "=")
		equal(t, r.code, 1)
		contains(t, r.stderr, name)
	}
}
