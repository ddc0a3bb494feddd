// Command mountwarden-csi is the node plugin of the CSI driver csi.mountwarden.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path"
	"syscall"
	"time"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/driver"
	"mountwarden.invalid/csi-driver/internal/kube"
	"mountwarden.invalid/csi-driver/internal/volume"
)

// version is set by the build.
var version = "unknown"

var (
	node           = flag.String("node", "", "the name of this node (required)")
	configFile     = flag.String("config", "/etc/mountwarden-csi/config.yaml", "the file with the profiles")
	check          = flag.Bool("check", false, "validate the configuration file, and exit")
	agentSocket    = flag.String("agent-socket", mountwarden.DefaultSocket, "the agent's socket")
	kubeletDir     = flag.String("kubelet-dir", "/var/lib/kubelet", "kubelet's directory on the host")
	pluginDir      = flag.String("plugin-dir", "/plugin", "where kubelet's plugins/"+volume.DriverName+" is mounted")
	registryDir    = flag.String("registry-dir", "/registry", "where kubelet's plugins_registry is mounted")
	runtimeDir     = flag.String("runtime-dir", "/usr/share/mountwarden/runtimes", "the folder with each runtime as NAME.tar")
	probeAddress   = flag.String("probe-address", "", "where to serve /livez and /readyz, such as :9808")
	metricsAddress = flag.String("metrics-address", "", "where to serve /metrics, such as :9809")
	memoryCeiling  = flag.String("memory-ceiling", "0", "the budget that the volume limit follows; 0 asks the agent")
	annotations    = flag.Bool("claim-annotations", false, "follow the annotation "+volume.MemoryAnnotation+" on claims; needs API access")
	events         = flag.Bool("events", false, "raise Events on pods; needs API access")
	startupTaint   = flag.String("startup-taint", "", "the key of a taint to remove once registered; needs API access")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := run(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "mountwarden-csi:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q; see --help", flag.Arg(0))
	}
	settings, err := config.Load(*configFile)
	if err != nil || *check {
		return err
	}
	if *node == "" {
		return errors.New("--node is missing; give the node's name")
	}
	ceiling, err := config.ParseBytes(*memoryCeiling)
	if err != nil {
		return fmt.Errorf("--memory-ceiling: %w", err)
	}
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	resolvConf, err := os.ReadFile("/etc/resolv.conf")
	if err != nil {
		return err
	}
	agent, err := mountwarden.Dial(*agentSocket)
	if err != nil {
		return err
	}
	defer agent.Close()

	options := driver.Options{
		Agent:             agent,
		Config:            settings,
		Node:              *node,
		ClusterResolvConf: string(resolvConf),
		MemoryCeiling:     ceiling,
		Version:           version,
		BootID:            string(bootID),
		RuntimeDir:        *runtimeDir,
		PluginDir:         *pluginDir,
		RegistryDir:       *registryDir,
		HostPluginDir:     path.Join(*kubeletDir, "plugins", volume.DriverName),
		Events:            *events,
		ClaimAnnotations:  *annotations,
		StartupTaint:      *startupTaint,
	}
	if *events || *annotations || *startupTaint != "" {
		options.API, err = kube.New(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT"), kube.AccountDir)
		if err != nil {
			return err
		}
	}
	plugin := driver.New(options)
	if err := serveHTTP(*probeAddress, plugin.Probes()); err != nil {
		return fmt.Errorf("--probe-address: %w", err)
	}
	if err := serveHTTP(*metricsAddress, plugin.Metrics()); err != nil {
		return fmt.Errorf("--metrics-address: %w", err)
	}
	slog.Info("starting", "version", version, "node", *node)
	return plugin.Run(ctx)
}

// serveHTTP opens no port if the address is empty.
func serveHTTP(address string, handler http.Handler) error {
	if address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err == nil {
		go (&http.Server{Handler: handler, ReadTimeout: 10 * time.Second}).Serve(listener)
	}
	return err
}
