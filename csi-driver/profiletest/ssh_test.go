//go:build guest

// OpenSSH's server, with a made-up key.

package profiletest

import (
	"log"
	"net"
	"os"
	"os/exec"
	"syscall"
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
	sshKey = stringMap{
		"privateKey": string(must(os.ReadFile(root + "/tmp/user"))),
		"knownHosts": "[127.0.0.1]:2222 " + string(must(os.ReadFile(root+"/tmp/host.pub"))),
	}
	check(run("/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", "/tmp/host", "-oListenAddress="+sshAddress, "-oMaxStartups=100",
		"-oAuthorizedKeysFile=/tmp/user.pub", "-oStrictModes=no", "-oSubsystem=sftp internal-sftp").Start())
	listens := func() bool {
		connection, err := net.Dial("tcp", sshAddress)
		return err == nil && connection.Close() == nil
	}
	if !eventually(listens) {
		log.Fatal("sshd does not listen")
	}
}
