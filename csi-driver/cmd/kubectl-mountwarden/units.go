// What the plugin reads of `mountwarden list`.

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"
)

type unit struct {
	Owner, Name    string
	Namespace      string
	Volumes, Pods  []string
	Created, Since time.Time
	State, Health  string
	Run            int
	Target         string
	Binds          []bind
	Usage          *struct {
		Memory uint64 `json:"memory_bytes"`
	}
	Resources *struct {
		MemoryLimit uint64 `json:"memory_limit_bytes"`
	}
	// nil if the agent is too old to say.
	UploadsLater *bool `json:"uploads_later"`
	Uploads      *struct {
		Files   uint64 `json:"pending_files"`
		Bytes   uint64 `json:"pending_bytes"`
		Time    time.Time
		Problem string
	}

	node node
	// The agent's whole object.
	object map[string]json.RawMessage
}

type bind struct{ Target, Volume string }

func (u *unit) UnmarshalJSON(text []byte) error {
	type fields unit
	return cmp.Or(json.Unmarshal(text, (*fields)(u)), json.Unmarshal(text, &u.object))
}

func (u unit) MarshalJSON() ([]byte, error) {
	object := map[string]any{"node": u.node.name}
	for key, value := range u.object {
		object[key] = value
	}
	return json.Marshal(object)
}

func (p *plugin) units(ctx context.Context, n node) (units []unit, err error) {
	if err := p.kubectl.decode(ctx, &units, n.exec("list")...); err != nil {
		return nil, err
	}
	for i := range units {
		units[i].node = n
	}
	return units, nil
}

// qualified is a name as the operator types it.
func qualified(owner, name string) string {
	if owner == "root" {
		return name
	}
	return owner + "/" + name
}

func (u unit) hasEnded() bool {
	return slices.Contains([]string{"failed", "exited", "drained"}, u.State)
}

// isCounted is false for a unit that may have files to upload, and has no current count of them.
func (u unit) isCounted() bool {
	if u.Uploads != nil {
		return u.Uploads.Problem == ""
	}
	return u.UploadsLater != nil && !*u.UploadsLater
}

func (p *plugin) list(ctx context.Context, _ string) error {
	nodes, err := p.nodes(ctx, p.node)
	if err != nil {
		return err
	}
	units, failures := askAll(nodes, func(n node) ([]unit, error) { return p.units(ctx, n) })
	units = slices.DeleteFunc(units, func(u unit) bool { return p.namespace != "" && u.Namespace != p.namespace })
	return cmp.Or(show(p, units, "NAMESPACE VOLUME PODS NODE STATE RUN MEMORY PENDING AGE NAME", unit.cells), failures)
}

func (u unit) cells() []string {
	state, memory, pending := u.State, "", ""
	if u.Health != "" && u.Health != "ok" {
		state = u.Health
	}
	if u.Usage != nil && u.Resources != nil {
		memory = showBytes(u.Usage.Memory) + "/" + showBytes(u.Resources.MemoryLimit)
	}
	if !u.isCounted() {
		pending = "?"
	} else if u.Uploads != nil {
		pending = fmt.Sprint(u.Uploads.Files)
	}
	age := showAge(time.Since(cmp.Or(u.Created, u.Since)))
	return []string{u.Namespace, showNames(u.Volumes), showNames(u.Pods), u.node.name, state, fmt.Sprint(u.Run), memory, pending, age, qualified(u.Owner, u.Name)}
}
