//go:build guest

// The daemon on its own: as root, with no limits, no agent and no rclone-helper before it.

package publishbench

import (
	"bytes"
	"log"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const root = "/var/bare"

var bareParts = []string{"the daemon starts, until its first request", "it mounts, and answers statfs"}

type bareRoot struct {
	store *store
}

func newBareRoot(store *store) bareRoot {
	for _, folder := range []string{"/dev", "/proc", "/secrets", "/target"} {
		check(os.MkdirAll(root+folder, 0o755))
	}
	check(exec.Command("tar", "-xf", "/payload/rclone.tar", "-C", root).Run())
	check(exec.Command("cp", "/payload/mountwarden", root+"/usr/bin/fusermount3").Run())
	for _, folder := range []string{"/dev", "/proc"} {
		check(unix.Mount(folder, root+folder, "", unix.MS_BIND, ""))
	}
	for name, value := range keys {
		check(os.WriteFile(root+"/secrets/"+name, []byte(value), 0o600))
	}
	// Otherwise the write-back would fall into the first rounds.
	unix.Sync()
	return bareRoot{store}
}

// start times the daemon that a publish runs.
func (b bareRoot) start(program *pb.Program) timeline {
	began, mounted := mountOnce("/usr/bin/rclone-mount", program)
	return timeline{began, b.store.firstRequest(), mounted}
}

// startPlain times rclone itself. It has every backend, and mounts without asking the store.
func (b bareRoot) startPlain(program *pb.Program) timeline {
	began, mounted := mountOnce("/usr/bin/rclone", program)
	return timeline{began, mounted}
}

// mountOnce runs a file with a unit's arguments and variables until it has mounted.
func mountOnce(file string, program *pb.Program) (began, mounted time.Time) {
	expand := strings.NewReplacer("$(MOUNTWARDEN_TARGET)", "/target", "$(MOUNTWARDEN_CACHE)", "/cache", "$(MOUNTWARDEN_SECRETS)", "/secrets").Replace
	var output bytes.Buffer
	daemon := &exec.Cmd{
		Path: file, Args: []string{"rclone"}, Dir: "/", SysProcAttr: &syscall.SysProcAttr{Chroot: root},
		Env: []string{"PATH=/usr/bin:/bin", "MOUNTWARDEN_SECRETS=/secrets"}, Stderr: &output,
	}
	for _, argument := range program.Argv[1:] {
		daemon.Args = append(daemon.Args, expand(argument))
	}
	for name, value := range program.Env {
		daemon.Env = append(daemon.Env, name+"="+expand(value))
	}
	began = time.Now()
	check(daemon.Start())
	isMounted := awaitMount(root + "/target")
	mounted = time.Now()

	check(daemon.Process.Kill())
	if daemon.Wait(); !isMounted {
		log.Fatalf("the bare daemon does not mount: %s", &output)
	}
	check(unix.Unmount(root+"/target", unix.MNT_DETACH))
	check(os.RemoveAll(root + "/cache"))
	return began, mounted
}

// awaitMount sleeps until the mount table changes, so that it neither lags nor takes the daemon's CPU.
func awaitMount(target string) bool {
	table := must(unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0))
	defer unix.Close(table)
	for found := new(unix.Statfs_t); unix.Statfs(target, found) != nil || found.Type != unix.FUSE_SUPER_MAGIC; {
		if changes, _ := unix.Poll([]unix.PollFd{{Fd: int32(table), Events: unix.POLLPRI}}, 60_000); changes == 0 {
			return false
		}
	}
	return true
}
