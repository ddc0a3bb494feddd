//go:build guest

// OpenSSH's server, with a made-up key.

package profiletest

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

const sshAddress = "127.0.0.1:2222"

// The keys of a Secret for the profile sshfs.
var sshKey stringMap

func startSSHServer() {
	root := trees + "/sshd"
	run := func(program string, args ...string) *exec.Cmd {
		return &exec.Cmd{Path: program, Args: append([]string{program}, args...), Dir: "/", Stderr: os.Stderr,
			SysProcAttr: &syscall.SysProcAttr{Chroot: root}}
	}
	check(os.MkdirAll(root+"/run/sshd", 0o755))
	check(os.WriteFile(root+"/etc/passwd", []byte("root:x:0:0::/scratch:/bin/dash\nsshd:x:1:1::/:/bin/dash\n"), 0o644))
	for _, key := range []string{"/tmp/host", "/tmp/user"} {
		check(run("/usr/bin/ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key).Run())
	}
	// Go's client prefers this key, which the Secret does not list.
	check(run("/usr/bin/ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", "/tmp/other").Run())
	sshKey = stringMap{
		"privateKey": string(must(os.ReadFile(root + "/tmp/user"))),
		"knownHosts": "[127.0.0.1]:2222 " + string(must(os.ReadFile(root+"/tmp/host.pub"))),
	}
	startServer(run("/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", "/tmp/host", "-h", "/tmp/other", "-oListenAddress="+sshAddress, "-oMaxStartups=100",
		"-oAuthorizedKeysFile=/tmp/user.pub", "-oStrictModes=no", "-oSubsystem=sftp internal-sftp"), sshAddress)
}

// relaySSH returns an address of the SSH server that has the store's faults.
func (s *store) relaySSH() string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	s.t.Cleanup(func() { listener.Close() })
	relay := func(to, from net.Conn) {
		defer to.Close()
		for buffer := make([]byte, 256<<10); ; {
			length, err := from.Read(buffer)
			if err != nil || s.isDown.Load() {
				return
			}
			// One operation takes about five round trips.
			time.Sleep(time.Duration(s.delay.Load()) / 10)
			to.Write(buffer[:length])
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server := must(net.Dial("tcp", sshAddress))
			go relay(client, server)
			go relay(server, client)
		}
	}()
	return listener.Addr().String()
}

// mountOnSSHServer lets the store refuse writes, by making the server's view of its folder read-only.
func (s *store) mountOnSSHServer(folder string) {
	view := filepath.Join(trees, "sshd/scratch", s.prefix)
	check(os.MkdirAll(view, 0o755))
	check(syscall.Mount(folder, view, "", syscall.MS_BIND, ""))
	s.refusesWrites.apply = func(isOn bool) {
		flags := syscall.MS_BIND | syscall.MS_REMOUNT | map[bool]uintptr{true: syscall.MS_RDONLY}[isOn]
		waitUntil(s.t, "the server to close its files", func() bool { return syscall.Mount("", view, "", flags, "") == nil })
	}
}
