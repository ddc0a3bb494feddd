// Command mountwarden-sizer resizes the agent's pod on one node, so that the agent needs no API access.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/apimachinery/pkg/api/resource"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/csi-driver/internal/kube"
	"mountwarden.invalid/csi-driver/internal/sizer"
)

var (
	node        = flag.String("node", "", "the name of this node (required)")
	namespace   = flag.String("namespace", "kube-system", "the namespace of the agent's DaemonSet")
	daemonSet   = flag.String("daemon-set", "mountwarden", "the name of the agent's DaemonSet")
	agentSocket = flag.String("agent-socket", mountwarden.DefaultSocket, "the agent's socket")
	idle        = sizeFlag("idle", "64Mi", "the request while no unit requests memory")
	headroom    = sizeFlag("headroom", "128Mi", "what is requested beyond the units' requests")
	fixed       = sizeFlag("fixed", "1Gi", "the budget if the node cannot resize pods")
)

func sizeFlag(name, value, usage string) *resource.QuantityValue {
	size := &resource.QuantityValue{Quantity: resource.MustParse(value)}
	flag.Var(size, name, usage)
	return size
}

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := run(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "mountwarden-sizer:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; see --help", flag.Arg(0))
	case *node == "":
		return errors.New("--node is missing; give the node's name")
	case idle.Sign() <= 0 || fixed.Sign() <= 0 || headroom.Sign() < 0:
		return errors.New("--idle and --fixed must be above 0, and --headroom not below it")
	}
	api, err := kube.New(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT"), kube.AccountDir)
	if err != nil {
		return err
	}
	agent, err := mountwarden.Dial(*agentSocket)
	if err != nil {
		return err
	}
	defer agent.Close()
	sizes := sizer.Sizes{Idle: uint64(idle.Value()), Headroom: uint64(headroom.Value()), Fixed: uint64(fixed.Value())}
	sizer.Run(ctx, sizer.Options{Agent: agent, API: api, Node: *node, Namespace: *namespace, DaemonSet: *daemonSet, Sizes: sizes})
	return nil
}
