// The command doctor: the agent's own doctor and its warnings, on each node.

package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
)

type finding struct {
	Node string `json:"node"`
	// ok, warning or failed.
	Result  string `json:"result"`
	Check   string `json:"check"`
	Message string `json:"message"`
}

// info is what the plugin reads of `mountwarden info`.
type info struct {
	Owner      string
	MountRoots []string `json:"mount_roots"`
	Warnings   []string
}

func (p *plugin) doctor(ctx context.Context, name string) error {
	nodes, err := p.nodes(ctx, name, p.node)
	if err != nil {
		return err
	}
	findings, failures := askAll(nodes, func(n node) ([]finding, error) {
		findings, err := p.examine(ctx, n)
		if slices.ContainsFunc(findings, func(f finding) bool { return f.Result == "failed" }) {
			err = errors.Join(err, errors.New("a check failed"))
		}
		if !p.json {
			findings = summarize(findings, err == nil)
		}
		for i := range findings {
			findings[i].Node = n.name
		}
		return findings, err
	})
	cells := func(f finding) []string { return []string{f.Node, f.Result, f.Check, f.Message} }
	return cmp.Or(show(p, findings, "NODE RESULT CHECK MESSAGE", cells), failures)
}

// summarize leaves one row for a node that is well, so that a table of many nodes shows those that are not.
func summarize(findings []finding, hasPassed bool) []finding {
	count := len(findings)
	findings = slices.DeleteFunc(findings, func(f finding) bool { return f.Result == "ok" })
	if len(findings) == 0 && hasPassed {
		return []finding{{Result: "ok", Check: fmt.Sprintf("all %d checks", count)}}
	}
	return findings
}

func (p *plugin) examine(ctx context.Context, n node) (findings []finding, err error) {
	var agent info
	var printed []byte
	agentErr := p.kubectl.decode(ctx, &agent, n.exec("info")...)
	switch {
	case n.container == agentContainer:
		// This needs no agent, and may say why there is none.
		printed, err = p.kubectl.output(ctx, n.exec("doctor", "--output=json")...)
	case agentErr != nil:
		return nil, agentErr
	default:
		printed, err = p.doctorOnHost(ctx, n, agent.MountRoots)
	}
	// If a check fails, so does the command, and a unit's log has its error after the findings.
	if json.NewDecoder(bytes.NewReader(printed)).Decode(&findings) != nil || len(findings) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("cannot read doctor's answer %.200q", printed))
	}
	if agentErr != nil {
		return append(findings, finding{Result: "failed", Check: "agent", Message: agentErr.Error()}), nil
	}
	for _, warning := range agent.Warnings {
		findings = append(findings, finding{Result: "warning", Check: "agent", Message: warning})
	}
	if len(agent.Warnings) == 0 {
		findings = append(findings, finding{Result: "ok", Check: "agent"})
	}
	return findings, nil
}

// doctorOnHost has the agent run doctor as a unit, because the driver's pod does not see the host.
func (p *plugin) doctorOnHost(ctx context.Context, n node, mountRoots []string) ([]byte, error) {
	name := "doctor-" + rand.Text()
	run := []string{"run", name, "--memory=32Mi", "--", "/proc/self/exe", "doctor", "--output=json"}
	for _, root := range mountRoots {
		run = append(run, "--mount-root="+root)
	}
	// A unit that is left has ended, and holds nothing but its result.
	defer p.kubectl.output(context.WithoutCancel(ctx), n.exec("stop", name)...)
	if _, err := p.kubectl.output(ctx, n.exec(run...)...); err != nil {
		return nil, err
	}
	return p.kubectl.output(ctx, n.exec("logs", "--follow", name)...)
}
