//go:build guest

// A stand-in for the agent's socket, which mounts for a daemon that is not root.

package profiletest

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
)

type fuseRequest struct {
	Mount, Unmount *struct{ Mountpoint, Options string }
}

// serveMounts also gives the runtime a /dev/fuse that every user can open, because libfuse requires one.
func serveMounts(root string) {
	check(syscall.Mount("tmpfs", root+"/run/bin", "tmpfs", 0, "mode=755"))
	check(syscall.Mknod(root+"/run/bin/fuse", syscall.S_IFCHR, 10<<8|229))
	check(os.Chmod(root+"/run/bin/fuse", 0o666))
	check(syscall.Mount(root+"/run/bin/fuse", root+"/dev/fuse", "", syscall.MS_BIND, ""))
	// The runtime's own path may be too long for a socket.
	folder := must(os.Open(root + "/run/bin"))
	defer folder.Close()
	listener := must(net.Listen("unixpacket", fmt.Sprintf("/proc/self/fd/%d/fuse.sock", folder.Fd())))
	check(os.Chmod(root+"/run/bin/fuse.sock", 0o666))
	go func() {
		for {
			go answer(root, must(listener.Accept()).(*net.UnixConn))
		}
	}()
}

// answer sends no reply to a caller that a test has killed.
func answer(root string, caller *net.UnixConn) {
	defer caller.Close()
	var request fuseRequest
	if json.NewDecoder(caller).Decode(&request) != nil {
		return
	}
	if request.Mount == nil {
		syscall.Unmount(root+request.Unmount.Mountpoint, syscall.MNT_DETACH)
		caller.Write([]byte(`"done"`))
		return
	}
	// Another test's child must not inherit the descriptor, because its copy would outlive the daemon.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	device := must(syscall.Open("/dev/fuse", syscall.O_RDWR|syscall.O_CLOEXEC, 0))
	defer syscall.Close(device)
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device)
	for option := range strings.SplitSeq(request.Mount.Options, ",") {
		if option == "default_permissions" || strings.HasPrefix(option, "max_read=") {
			options += "," + option
		}
	}
	check(syscall.Mount("test", root+request.Mount.Mountpoint, "fuse", syscall.MS_NOSUID|syscall.MS_NODEV, options))
	caller.WriteMsgUnix([]byte(`"done"`), syscall.UnixRights(device), nil)
}
