// Command mountwarden-provisioner serves the StorageClasses of the CSI driver csi.mountwarden. It is not part of
// mountwarden-csi, so that nodes do not keep Kubernetes' client in memory.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/csi-driver/internal/chroot"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/directory"
	"mountwarden.invalid/csi-driver/internal/provisioner"
)

// version is set by the build.
var version = "unknown"

var (
	configFile = flag.String("config", "/etc/mountwarden-csi/config.yaml", "the file with the profiles")
	kubeconfig = flag.String("kubeconfig", "", "how to reach the API, outside a pod")
	namespace  = flag.String("namespace", "kube-system", "the provisioner's namespace")
	name       = flag.String("name", "mountwarden-provisioner", "the name of its ServiceAccount and PodTemplate")
	runtimeDir = flag.String("runtime-dir", "/usr/share/mountwarden/runtimes", "the folder with each runtime as NAME.tar")
	workDir    = flag.String("work-dir", "/scratch", "where to unpack runtimes")
	task       = flag.String("task", "", "do this task of a local claim with the node's agent, and exit")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	var err error
	switch {
	case flag.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q; see --help", flag.Arg(0))
	case *task != "":
		err = runTask(ctx)
	default:
		err = serve(ctx)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "mountwarden-provisioner:", err)
		os.Exit(1)
	}
}

func serve(ctx context.Context) error {
	settings, err := config.Load(*configFile)
	if err != nil {
		return err
	}
	cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(
		&clientcmd.ClientConfigLoadingRules{ExplicitPath: *kubeconfig}, &clientcmd.ConfigOverrides{}).ClientConfig()
	if err != nil {
		return fmt.Errorf("%w; run in a pod, or give --kubeconfig", err)
	}
	// The default of 5 calls a second is too few for a large StatefulSet.
	cluster.QPS, cluster.Burst = 50, 100
	api, err := kubernetes.NewForConfig(cluster)
	if err != nil {
		return err
	}
	// Another user runs the runtimes' programs.
	syscall.Umask(0o022)
	slog.Info("starting", "version", version)
	return provisioner.Run(ctx, provisioner.Options{
		API: api, Config: settings, Runner: chroot.NewRunner(*runtimeDir, *workDir), Namespace: *namespace, Name: *name,
	})
}

func runTask(ctx context.Context) error {
	var given directory.Task
	if err := json.Unmarshal([]byte(*task), &given); err != nil {
		return fmt.Errorf("--task: %w", err)
	}
	agent, err := mountwarden.Dial(mountwarden.DefaultSocket)
	if err != nil {
		return err
	}
	defer agent.Close()
	result, err := json.Marshal(given.Run(ctx, agent))
	if err != nil {
		return err
	}
	return os.WriteFile("/dev/termination-log", result, 0o644)
}
