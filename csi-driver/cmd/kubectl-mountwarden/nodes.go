// Finds a pod of ours on each node, and asks many nodes at once.

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

const (
	ourPods          = "--selector=app.kubernetes.io/name in (mountwarden,mountwarden-csi)"
	defaultNamespace = "kube-system"
	agentContainer   = "agent"
	// The driver's image has the command line too. Where the host runs the agent, it has the only pod.
	driverContainer = "driver"
	// Each node costs a kubectl process.
	nodesAtOnce = 16
)

// node is the way to a node's agent.
type node struct {
	name      string
	pod       pod
	container string
}

// exec returns kubectl's arguments for a command of the agent's.
func (n node) exec(command ...string) []string {
	pod := n.pod.Metadata
	return append([]string{"exec", "--namespace=" + pod.Namespace, pod.Name, "--container=" + n.container, "--", "mountwarden"}, command...)
}

// nodes returns the named nodes, or with no name all that have a pod of ours. A named node without one has no
// container, and fails when it is asked.
func (p *plugin) nodes(ctx context.Context, names ...string) ([]node, error) {
	pods, err := p.ourPods(ctx)
	if err != nil {
		return nil, err
	}
	best := map[string]node{}
	for _, container := range []string{agentContainer, driverContainer} {
		for _, pod := range pods {
			known, isKnown := best[pod.node()]
			isBetter := !isKnown || pod.isReady() && !known.pod.isReady()
			if isBetter && pod.node() != "" && slices.Contains(pod.Spec.Containers, named{container}) {
				best[pod.node()] = node{pod.node(), pod, container}
			}
		}
	}
	if len(best) == 0 {
		return nil, errors.New("no node has a pod of mountwarden's agent or driver; check --context and --agent-namespace")
	}
	if names = slices.DeleteFunc(names, func(name string) bool { return name == "" }); len(names) == 0 {
		names = slices.Collect(maps.Keys(best))
	}
	var nodes []node
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		nodes = append(nodes, node{name, best[name].pod, best[name].container})
	}
	return nodes, nil
}

// ourPods takes the pods of one namespace only. Any tenant can give a pod our label, and answer in a node's place.
func (p *plugin) ourPods(ctx context.Context) ([]pod, error) {
	pods, err := p.kubectl.pods(ctx, ourPods, "--namespace="+cmp.Or(p.agentNamespace, defaultNamespace))
	if err != nil {
		return nil, fmt.Errorf("cannot list mountwarden's pods; if they are in another namespace, give --agent-namespace: %w", err)
	}
	if len(pods) > 0 || p.agentNamespace != "" {
		return pods, nil
	}
	if pods, err = p.kubectl.pods(ctx, ourPods, "--all-namespaces"); err != nil {
		return nil, fmt.Errorf("mountwarden is not in %s; give --agent-namespace: %w", defaultNamespace, err)
	}
	for _, pod := range pods {
		if one, other := pods[0].Metadata.Namespace, pod.Metadata.Namespace; one != other {
			return nil, fmt.Errorf("both %s and %s have pods with mountwarden's labels; give --agent-namespace", one, other)
		}
	}
	return pods, nil
}

// askAll returns the answers in the order of the nodes. A node that fails hides no other: the error has a line for it.
func askAll[T any](nodes []node, ask func(node) ([]T, error)) ([]T, error) {
	answers, failures := make([][]T, len(nodes)), make([]error, len(nodes))
	turns := make(chan struct{}, nodesAtOnce)
	var all sync.WaitGroup
	for i, n := range nodes {
		all.Go(func() {
			turns <- struct{}{}
			defer func() { <-turns }()
			err := errors.New("it has no pod of mountwarden's agent or driver; check its name")
			if n.container != "" {
				answers[i], err = ask(n)
			}
			if err != nil {
				failures[i] = fmt.Errorf("node %s: %s", n.name, strings.ReplaceAll(err.Error(), "\n", "; "))
			}
		})
	}
	all.Wait()
	return slices.Concat(answers...), errors.Join(failures...)
}
