// The driver's life: it serves CSI at once, and registers with kubelet when the agent is prepared.

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"mountwarden.invalid/csi-driver/internal/volume"
)

const (
	pluginSocket   = "csi.sock"
	registrySocket = volume.DriverName + "-reg.sock"
)

// Run returns when ctx is done. That harms no volume, and kubelet repeats the calls that were in flight.
func (d *Driver) Run(ctx context.Context) error {
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	folder, err := os.Open(d.PluginDir)
	if err != nil {
		return err
	}
	defer folder.Close()
	// A driver that is still ending would remove this one's sockets.
	lock := func() error { return syscall.Flock(int(folder.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) }
	if !retry(ctx, "waiting for the previous driver to end", time.Second, lock) {
		return nil
	}
	d.receipts.revokeEarlierBoots()

	plugin := grpc.NewServer()
	csi.RegisterIdentityServer(plugin, d)
	csi.RegisterNodeServer(plugin, d)
	stopPlugin, err := serve(plugin, filepath.Join(d.PluginDir, pluginSocket))
	if err != nil {
		return err
	}
	defer stopPlugin()

	prepare := func() error { return d.prepare(ctx) }
	if !retry(ctx, "waiting for the agent", time.Second, prepare) {
		return nil
	}
	accepted := make(chan struct{})
	registry := grpc.NewServer()
	registration.RegisterRegistrationServer(registry, &registrar{driver: d, accept: sync.OnceFunc(func() { close(accepted) })})
	stopRegistry, err := serve(registry, filepath.Join(d.RegistryDir, registrySocket))
	if err != nil {
		return err
	}
	defer stopRegistry()
	background.Go(func() { d.removeTaint(ctx, accepted) })

	// The agent that comes back may be a new installation, with no runtimes.
	for {
		err := d.watch(ctx)
		if !pause(ctx, time.Second) {
			return nil
		}
		slog.Warn("lost the agent; mounts go on", "error", err)
		retry(ctx, "waiting for the agent", time.Second, prepare)
	}
}

func (d *Driver) prepare(ctx context.Context) error {
	info, err := d.info(ctx)
	if err != nil {
		return err
	}
	// It would refuse every new pod, but those that have a volume must be able to leave.
	if info.Draining && !d.prepared.Load() {
		if ours, err := d.list(ctx); len(ours) == 0 {
			return cmp.Or(err, errors.New("the agent is drained; run `mountwarden drain --undo`"))
		}
	}
	if err := d.importRuntimes(ctx); err != nil {
		return err
	}
	d.prepared.Store(true)
	return d.sweep(ctx)
}

func (d *Driver) removeTaint(ctx context.Context, registered <-chan struct{}) {
	if d.StartupTaint == "" {
		return
	}
	select {
	case <-registered:
		retry(ctx, "cannot remove the start-up taint yet", 3*time.Second, func() error {
			return d.API.RemoveTaint(ctx, d.Planner.Node, d.StartupTaint)
		})
	case <-ctx.Done():
	}
}

// serve replaces a socket that a killed driver has left. stop removes it.
func serve(server *grpc.Server, socket string) (stop func(), err error) {
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return nil, fmt.Errorf("%w; check that kubelet's folder is mounted there", err)
	}
	go server.Serve(listener)
	return func() {
		listener.Close()
		server.Stop()
	}, nil
}

// retry returns false if ctx ended first. It logs an error once, however often it recurs.
func retry(ctx context.Context, what string, interval time.Duration, try func() error) bool {
	for last := ""; ; {
		err := try()
		if err == nil {
			return true
		}
		if ctx.Err() == nil && err.Error() != last {
			last = err.Error()
			slog.Warn(what, "error", err)
		}
		if !pause(ctx, interval) {
			return false
		}
	}
}

func pause(ctx context.Context, interval time.Duration) bool {
	select {
	case <-time.After(interval):
		return true
	case <-ctx.Done():
		return false
	}
}
