// kubectl-mountwarden is the plugin `kubectl mountwarden`. It runs the agent's command line on each node through
// `kubectl exec`, so it has no client of its own and needs no other rights.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"time"
)

var version = "dev"

const usage = `Shows mountwarden's mounts across a cluster.

Usage: kubectl mountwarden COMMAND [FLAGS]

  list              All mounts. With -n, those of one namespace
  status SUBJECT    The state of a volume, and the end of its log
  logs SUBJECT      What a volume's daemon wrote
  uploads [NODE]    Exits with 0 if all is uploaded, 3 if not, and 1 if that is unknown
  doctor [NODE]     Checks each node and its agent
  version           The plugin's version

A SUBJECT is POD, pod/POD, pvc/CLAIM or pv/VOLUME.

Flags:
  -n, --namespace NAME     The namespace of the pod or the claim
      --node NAME          Ask only this node
      --volume NAME        status, logs: only this one of a pod's volumes, as list names it
      --tail LINES         status, logs: only this many lines of the log
  -f, --follow             logs: keep printing
  -o, --output text|json   list, uploads, doctor: the format
      --timeout TIME       How long to wait for each answer (default 30s)
      --agent-namespace NAME
                           Where mountwarden is installed (default kube-system, or else wherever it is)
      --context, --kubeconfig, --cluster, --user, --as, --as-group
                           As for kubectl
`

const (
	exitFailure = 1
	exitUsage   = 2
	exitPending = 3
)

// usageError is a mistake on the command line.
type usageError struct{ error }

// plugin is one run of the program: what the command line asks for, and where the answers go.
type plugin struct {
	kubectl        kubectl
	stdout, stderr io.Writer

	namespace, agentNamespace string
	node, volume              string
	// Empty for the command's default.
	tail         string
	follow, json bool
}

type command struct {
	run func(p *plugin, ctx context.Context, argument string) error
	// The fewest and the most arguments.
	least, most int
	// The flags that it takes besides those of all commands.
	flags []string
}

var commands = map[string]command{
	"list":    {(*plugin).list, 0, 0, []string{"output"}},
	"status":  {(*plugin).status, 1, 1, []string{"volume", "tail"}},
	"logs":    {(*plugin).logs, 1, 1, []string{"volume", "tail", "follow"}},
	"uploads": {(*plugin).uploads, 0, 1, []string{"output"}},
	"doctor":  {(*plugin).doctor, 0, 1, []string{"output"}},
	"version": {(*plugin).version, 0, 0, nil},
}

func main() {
	// An interrupt ends the calls and not the program, so that doctor removes its units.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, arguments []string, stdout, stderr io.Writer) int {
	err := (&plugin{stdout: stdout, stderr: stderr}).run(ctx, arguments)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(stdout, usage)
		return 0
	case errors.As(err, new(usageError)):
		fmt.Fprintf(stderr, "error: %v; see `kubectl mountwarden --help`\n", err)
		return exitUsage
	}
	for line := range strings.Lines(err.Error()) {
		fmt.Fprintln(stderr, "error:", printable(strings.TrimSuffix(line, "\n")))
	}
	if errors.Is(err, errPending) {
		return exitPending
	}
	return exitFailure
}

func (p *plugin) run(ctx context.Context, arguments []string) error {
	words, given, err := p.parse(arguments)
	if err != nil {
		return err
	}
	if len(words) == 0 || words[0] == "help" {
		return flag.ErrHelp
	}
	name, words := words[0], words[1:]
	chosen, ok := commands[name]
	switch {
	case !ok:
		return usageError{fmt.Errorf("there is no command %q", name)}
	case len(words) < chosen.least:
		return usageError{fmt.Errorf("%s needs a pod, pvc/CLAIM or pv/VOLUME", name)}
	case len(words) > chosen.most:
		return usageError{fmt.Errorf("%s does not take the argument %q", name, words[chosen.most])}
	case slices.Contains(words, ""):
		// In a script, that is a variable which was never set.
		return usageError{fmt.Errorf("the argument of %s is empty", name)}
	}
	for flag, isGiven := range given {
		if isGiven && !slices.Contains(chosen.flags, flag) {
			return usageError{fmt.Errorf("%s does not take --%s", name, flag)}
		}
	}
	return chosen.run(p, ctx, cmp.Or(words...))
}

// parse takes flags anywhere, as kubectl does. It returns the other words, and says which of the flags that only
// some commands take were given.
func (p *plugin) parse(arguments []string) (words []string, given map[string]bool, err error) {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	output := flags.String("output", "text", "")
	tail := flags.Int("tail", -1, "")
	flags.StringVar(&p.namespace, "namespace", "", "")
	flags.StringVar(&p.agentNamespace, "agent-namespace", "", "")
	flags.StringVar(&p.node, "node", "", "")
	flags.StringVar(&p.volume, "volume", "", "")
	flags.BoolVar(&p.follow, "follow", false, "")
	flags.DurationVar(&p.kubectl.timeout, "timeout", 30*time.Second, "")
	for _, name := range []string{"namespace", "output", "follow"} {
		flags.Var(flags.Lookup(name).Value, name[:1], "")
	}
	for _, name := range []string{"context", "kubeconfig", "cluster", "user", "as", "as-group"} {
		flags.Func(name, "", func(value string) error {
			p.kubectl.flags = append(p.kubectl.flags, "--"+name+"="+value)
			return nil
		})
	}
	for err = flags.Parse(arguments); err == nil && flags.NArg() > 0; err = flags.Parse(flags.Args()[1:]) {
		words = append(words, flags.Arg(0))
	}
	switch {
	case errors.Is(err, flag.ErrHelp):
		return nil, nil, err
	case err != nil:
		return nil, nil, usageError{err}
	case *output != "text" && *output != "json":
		return nil, nil, usageError{fmt.Errorf("--output is text or json, and not %q", *output)}
	case p.kubectl.timeout <= 0:
		return nil, nil, usageError{errors.New("--timeout must be more than 0")}
	}
	p.json = *output == "json"
	if *tail >= 0 {
		p.tail = fmt.Sprint("--tail=", *tail)
	}
	return words, map[string]bool{"output": p.json, "tail": p.tail != "", "volume": p.volume != "", "follow": p.follow}, nil
}

func (p *plugin) version(context.Context, string) error {
	_, err := fmt.Fprintln(p.stdout, "kubectl-mountwarden", version)
	return err
}
