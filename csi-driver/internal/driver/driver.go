// Package driver is the CSI node plugin. The agent does all mounting and reference counting.
package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/identity"
	"mountwarden.invalid/csi-driver/internal/kube"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const (
	pluginSocket   = "csi.sock"
	registrySocket = volume.DriverName + "-reg.sock"
)

// Options configure a driver.
type Options struct {
	Agent   *mountwarden.Client
	Config  *config.Config
	Version string
	// Node is the node's name in Kubernetes.
	Node string
	// MemoryCeiling replaces the agent's budget in the volume limit, if it is not 0. In an upgrade, the driver may
	// register while the old agent still answers.
	MemoryCeiling config.Bytes
	// BootID changes at each reboot, which removes all of the node's mounts.
	BootID string
	// ClusterResolvConf is the text of the driver's own /etc/resolv.conf.
	ClusterResolvConf string
	// RuntimeDir holds the archives of the runtimes that profiles name.
	RuntimeDir string
	// PluginDir and RegistryDir are kubelet's folders as the driver sees them.
	PluginDir, RegistryDir string
	// HostPluginDir is PluginDir as kubelet sees it.
	HostPluginDir string

	// API is needed only for the three options after it.
	API              *kube.Client
	Events           bool
	ClaimAnnotations bool
	StartupTaint     string
}

func (o Options) apiIf(enabled bool) *kube.Client {
	if !enabled {
		return nil
	}
	return o.API
}

// Driver runs the plugin's services. It serves CSI at once, and registers with kubelet when the agent is ready.
type Driver struct {
	options   Options
	agent     agentClient
	runtimes  *runtimeImporter
	receipts  receiptStore
	events    *eventReporter
	starter   *unitStarter
	node      *nodeService
	registrar *registrar
	metrics   callMetrics
	standsBy  atomic.Bool
}

// New returns a driver that does nothing before [Driver.Run].
func New(options Options) *Driver {
	d := &Driver{
		options:   options,
		agent:     agentClient{options.Agent},
		runtimes:  newRuntimeImporter(options.Agent, options.Config, options.RuntimeDir),
		receipts:  newReceiptStore(options.PluginDir, options.BootID),
		registrar: newRegistrar(path.Join(options.HostPluginDir, pluginSocket)),
		metrics:   newCallMetrics(),
	}
	d.events = newEventReporter(options.Agent, d.receipts, options.apiIf(options.Events), options.Node)
	d.starter = newUnitStarter(d.agent, d.runtimes, newNamespaceQuota(d.agent, options.Config.NamespaceSharePercent))
	d.node = newNodeService(options, d.starter, d.receipts, d.events)
	return d
}

// Probes serves /livez and /readyz. Neither depends on the agent, because restarting the driver cannot fix the agent.
func (d *Driver) Probes() http.Handler {
	probes := http.NewServeMux()
	probes.HandleFunc("GET /livez", func(http.ResponseWriter, *http.Request) {})
	probes.HandleFunc("GET /readyz", func(reply http.ResponseWriter, _ *http.Request) {
		if !d.registrar.isRegistered() && !d.standsBy.Load() {
			http.Error(reply, "not registered with kubelet; see the log", http.StatusServiceUnavailable)
		}
	})
	return probes
}

// Run serves until ctx is done. Stopping affects no volume, and kubelet retries the calls that were in flight.
func (d *Driver) Run(ctx context.Context) error {
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	folder, err := os.Open(d.options.PluginDir)
	if err != nil {
		return err
	}
	defer folder.Close()
	// The lock keeps two drivers from sharing the receipts, and from removing each other's sockets.
	lock := func() error { return syscall.Flock(int(folder.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) }
	takesOver := lock() != nil
	if takesOver && !d.standBy(ctx, lock) {
		return nil
	}
	d.receipts.revokeEarlierBoots()

	plugin := grpc.NewServer(grpc.UnaryInterceptor(d.metrics.observe))
	csi.RegisterIdentityServer(plugin, identity.New(volume.DriverName, d.options.Version, d.runtimes.hasImported))
	csi.RegisterNodeServer(plugin, d.node)
	stopPlugin, err := serve(plugin, filepath.Join(d.options.PluginDir, pluginSocket))
	if err != nil {
		return err
	}
	defer stopPlugin()

	awaitAgent := func() bool {
		return retry(ctx, "waiting for the agent", time.Second, func() error { return d.prepareAgent(ctx) })
	}
	if !takesOver && !awaitAgent() {
		return nil
	}
	registry := grpc.NewServer()
	registration.RegisterRegistrationServer(registry, d.registrar)
	stopRegistry, err := serve(registry, filepath.Join(d.options.RegistryDir, registrySocket))
	if err != nil {
		return err
	}
	defer stopRegistry()
	background.Go(func() { d.removeTaint(ctx) })

	// The previous driver may have sent its own runtimes to a new agent meanwhile.
	if takesOver {
		awaitAgent()
	}
	for {
		err := d.events.watch(ctx, d.node.memory.remedy)
		if !sleep(ctx, time.Second) {
			return nil
		}
		slog.Info("lost the connection to the agent; mounts go on", "cause", err)
		// The agent that comes back may be a new installation with no runtimes.
		awaitAgent()
	}
}

// standBy does the slow part of a start while the previous driver still serves, and returns once it has the lock.
// kubelet takes one driver of a name at a time. So the pod turns ready before it registers, on which its DaemonSet
// ends the previous one. It returns false if ctx ends first.
func (d *Driver) standBy(ctx context.Context, lock func() error) bool {
	prepare := func() error {
		if err := d.supplyAgent(ctx); err != nil {
			return err
		}
		// The agent's pod may be away when kubelet asks.
		_, err := d.node.NodeGetInfo(ctx, nil)
		return err
	}
	if !retry(ctx, "waiting for the agent", time.Second, prepare) {
		return false
	}
	d.standsBy.Store(true)
	defer d.standsBy.Store(false)
	return retry(ctx, "waiting for the previous driver to exit", 20*time.Millisecond, lock)
}

// prepareAgent imports the runtimes, and removes the units that failed starts have left.
func (d *Driver) prepareAgent(ctx context.Context) error {
	if err := d.supplyAgent(ctx); err != nil {
		return err
	}
	return d.starter.removeAbandoned(ctx)
}

func (d *Driver) supplyAgent(ctx context.Context) error {
	info, err := d.agent.info(ctx)
	if err != nil {
		return err
	}
	// A drained agent rejects every new pod. Register only if existing pods still need to unpublish.
	if info.Draining && !d.runtimes.hasImported() {
		if units, err := d.agent.units(ctx); len(units) == 0 {
			return cmp.Or(err, errors.New("the agent is drained; run `mountwarden drain --undo`"))
		}
	}
	return d.runtimes.importAll(ctx)
}

func (d *Driver) removeTaint(ctx context.Context) {
	if d.options.StartupTaint == "" || !d.registrar.awaitRegistration(ctx) {
		return
	}
	retry(ctx, "cannot remove the start-up taint yet", 3*time.Second, func() error {
		return d.options.API.RemoveTaint(ctx, d.options.Node, d.options.StartupTaint)
	})
}

// serve replaces any socket that a killed driver has left. stop removes the socket.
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
