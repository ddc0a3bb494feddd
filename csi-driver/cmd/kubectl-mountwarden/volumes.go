// The commands status and logs, and how a pod, a claim or a PersistentVolume leads to its units.

package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// subject says where the user's volume may be, and which binds are its own.
type subject struct {
	// Empty for all nodes.
	nodes []string
	owns  func(bind) bool
}

func (p *plugin) status(ctx context.Context, argument string) error {
	return p.printEach(ctx, argument, "status")
}

func (p *plugin) logs(ctx context.Context, argument string) error {
	return p.printEach(ctx, argument, "logs")
}

// printEach runs a command of the agent's for each of the subject's units.
func (p *plugin) printEach(ctx context.Context, argument, verb string) error {
	units, failures := p.find(ctx, argument)
	if p.follow && len(units) > 1 {
		var titles []string
		for _, u := range units {
			titles = append(titles, u.title())
		}
		return fmt.Errorf("--follow takes one mount; choose with --node or --volume among: %s", strings.Join(titles, "; "))
	}
	for i, u := range units {
		if i > 0 {
			fmt.Fprintln(p.stdout)
		}
		if verb == "status" || len(units) > 1 {
			fmt.Fprintf(p.stdout, "==> %s <==\n", printable(u.title()))
		}
		if err := p.print(ctx, u, verb); err != nil {
			failures = errors.Join(failures, fmt.Errorf("node %s: %w", u.node.name, err))
		}
	}
	return failures
}

func (u unit) title() string {
	return strings.TrimSpace(fmt.Sprintf("%s on node %s, unit %s", showNames(u.Volumes), u.node.name, u.Name))
}

func (p *plugin) print(ctx context.Context, u unit, verb string) error {
	command := []string{verb}
	if p.tail != "" {
		command = append(command, p.tail)
	}
	if p.follow {
		command = append(command, "--follow")
	}
	name := qualified(u.Owner, u.Name)
	if u.node.container == driverContainer && u.Owner != "root" {
		// The driver may have its owner's socket, which takes no OWNER/NAME.
		var agent info
		if err := p.kubectl.decode(ctx, &agent, u.node.exec("info")...); err == nil && agent.Owner == u.Owner {
			name = u.Name
		}
	}
	arguments := u.node.exec(append(command, "--", name)...)
	if p.follow {
		if err := p.kubectl.stream(ctx, p.stdout, arguments...); ctx.Err() == nil {
			return err
		}
		return nil
	}
	printed, err := p.kubectl.output(ctx, arguments...)
	_, unwritten := p.stdout.Write(printed)
	return errors.Join(err, unwritten)
}

// find may return units together with an error, if only some nodes answered.
func (p *plugin) find(ctx context.Context, argument string) ([]unit, error) {
	wanted, err := p.subject(ctx, argument)
	if err != nil {
		return nil, err
	}
	if p.node != "" {
		wanted.nodes = []string{p.node}
	}
	nodes, err := p.nodes(ctx, wanted.nodes...)
	if err != nil {
		return nil, err
	}
	units, failures := askAll(nodes, func(n node) ([]unit, error) { return p.units(ctx, n) })
	isWanted := func(b bind) bool { return wanted.owns(b) && (p.volume == "" || b.Volume == p.volume) }
	units = slices.DeleteFunc(units, func(u unit) bool {
		// Another driver may have its daemon mount on kubelet's target itself.
		return !slices.ContainsFunc(u.Binds, isWanted) && !isWanted(bind{u.Target, strings.Join(u.Volumes, ",")})
	})
	if len(units) == 0 && failures == nil {
		return nil, fmt.Errorf("%s has no such mount; see `kubectl mountwarden list`, and `kubectl describe pod` for a mount that failed", argument)
	}
	return units, failures
}

func (p *plugin) subject(ctx context.Context, argument string) (subject, error) {
	kind, name, hasKind := strings.Cut(argument, "/")
	if !hasKind {
		kind, name = "pod", argument
	}
	if name == "" || strings.HasPrefix(name, "-") {
		return subject{}, usageError{fmt.Errorf("%q names nothing", argument)}
	}
	switch strings.ToLower(kind) {
	case "po", "pod", "pods":
		return p.podSubject(ctx, name)
	case "pvc", "persistentvolumeclaim", "persistentvolumeclaims":
		return p.claimSubject(ctx, name)
	case "pv", "persistentvolume", "persistentvolumes":
		return subject{owns: func(b bind) bool { return b.Volume == name }}, nil
	}
	return subject{}, usageError{fmt.Errorf("%q is not pod, pvc or pv; give a namespace with -n", kind)}
}

func (p *plugin) podSubject(ctx context.Context, name string) (subject, error) {
	var user pod
	if err := p.kubectl.decode(ctx, &user, "get", "pod", name, "--namespace="+p.namespace); err != nil {
		return subject{}, err
	}
	if user.Spec.NodeName == "" {
		return subject{}, fmt.Errorf("the pod %s has no node yet; see `kubectl describe pod`", name)
	}
	return subject{[]string{user.Spec.NodeName}, func(b bind) bool { return b.isOf(user) }}, nil
}

// claimSubject goes by the claim's pods, so that it seldom needs the right to read the claim.
func (p *plugin) claimSubject(ctx context.Context, name string) (subject, error) {
	users, err := p.kubectl.pods(ctx, "--namespace="+p.namespace)
	if err != nil {
		return subject{}, err
	}
	users = slices.DeleteFunc(users, func(user pod) bool { return user.Spec.NodeName == "" || !slices.Contains(user.claims(), name) })
	if len(users) == 0 {
		return subject{}, fmt.Errorf("no pod on a node uses the claim %s; check its name and -n", name)
	}
	var claim struct{ Spec struct{ VolumeName string } }
	if slices.ContainsFunc(users, func(user pod) bool { return len(user.claims()) > 1 }) {
		if err := p.kubectl.decode(ctx, &claim, "get", "pvc", name, "--namespace="+p.namespace); err != nil {
			return subject{}, fmt.Errorf("a pod has several claims, and only %s says which volume is its own; name the pod instead: %w", name, err)
		}
	}
	wanted := subject{owns: func(b bind) bool {
		return slices.ContainsFunc(users, func(user pod) bool {
			isClaims := b.Volume == claim.Spec.VolumeName || len(user.claims()) == 1 && !user.hasInlineVolume(b.Volume)
			return b.isOf(user) && isClaims
		})
	}}
	for _, user := range users {
		wanted.nodes = append(wanted.nodes, user.Spec.NodeName)
	}
	return wanted, nil
}

// isOf goes by kubelet's folder for the pod, which also tells it from an earlier pod of the same name.
func (b bind) isOf(user pod) bool {
	return strings.Contains(b.Target, "/pods/"+user.Metadata.UID+"/")
}
