// Options for the socket that will carry a request. They only save memory, so a failure is ignored.

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"math"
	"net"
	"net/http/httptrace"
	"os"
	"reflect"
	"syscall"

	"golang.org/x/sys/unix"
)

// largestReceiveBuffer is how far the kernel lets a socket grow: by default 6 MiB, and 32 MiB from Linux 6.16 on.
func largestReceiveBuffer() int64 {
	var least, initial, most int64
	setting, _ := os.ReadFile("/proc/sys/net/ipv4/tcp_rmem")
	if fmt.Sscan(string(setting), &least, &initial, &most); most <= 0 {
		return math.MaxInt64
	}
	return most
}

// withReceiveBuffer halves the size, because the kernel doubles it.
func withReceiveBuffer(ctx context.Context, size int) context.Context {
	return withConnection(ctx, func(connection net.Conn) { setOption(connection, unix.SOL_SOCKET, unix.SO_RCVBUF, size/2) })
}

// withGrowingReceiveBuffer is for a connection that may be reused.
func withGrowingReceiveBuffer(ctx context.Context) context.Context {
	return withConnection(ctx, letReceiveBufferGrow)
}

// letReceiveBufferGrow undoes withReceiveBuffer. It needs Linux 5.14.
func letReceiveBufferGrow(connection net.Conn) {
	setOption(connection, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0)
}

// withShortSendQueue limits the data that waits to be sent. Data in flight is not limited, and so neither is the speed.
func withShortSendQueue(ctx context.Context) context.Context {
	return withConnection(ctx, func(connection net.Conn) { setOption(connection, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 128<<10) })
}

// withConnection has a request call use before it is sent.
func withConnection(ctx context.Context, use func(net.Conn)) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { use(got.Conn) }})
}

func setOption(connection net.Conn, level, name, value int) {
	if socket, err := socketOf(connection); err == nil {
		socket.Control(func(descriptor uintptr) { unix.SetsockoptInt(int(descriptor), level, name, value) })
	}
}

// socketOf uses reflection, because rclone wraps each connection in a private type.
func socketOf(connection net.Conn) (syscall.RawConn, error) {
	switch outer := connection.(type) {
	case *net.TCPConn:
		return outer.SyscallConn()
	case *tls.Conn:
		return socketOf(outer.NetConn())
	}
	if inner := reflect.Indirect(reflect.ValueOf(connection)).FieldByName("Conn"); inner.IsValid() {
		return socketOf(inner.Interface().(net.Conn))
	}
	return nil, syscall.ENOTSOCK
}
