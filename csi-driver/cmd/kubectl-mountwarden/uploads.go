// The command uploads: whether a node holds the only copy of a file.

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	pollInterval = time.Second
	// The agent counts a large cache once a minute.
	countTimeout = 90 * time.Second
)

var errPending = errors.New("some files are not uploaded")

// backlog is a reason not to remove a node.
type backlog struct {
	Node      string `json:"node"`
	Namespace string `json:"namespace"`
	Volume    string `json:"volume"`
	Name      string `json:"name"`
	// pending, left-over, set-aside or unknown.
	State   string `json:"state"`
	Message string `json:"message"`
}

type cache struct {
	Owner, Name string
	Labels      struct{ Namespace, Volume string }
	LeftOver    bool   `json:"left_over"`
	SetAside    uint64 `json:"set_aside_files"`
	Problem     string
}

func (p *plugin) uploads(ctx context.Context, name string) error {
	nodes, err := p.nodes(ctx, name, p.node)
	if err != nil {
		return err
	}
	found, failures := askAll(nodes, func(n node) ([]backlog, error) { return p.awaitBacklogs(ctx, n) })
	switch {
	case slices.ContainsFunc(found, func(b backlog) bool { return b.State != "unknown" }):
		failures = errors.Join(failures, errPending)
	case len(found) > 0:
		failures = errors.Join(failures, errors.New("some uploads cannot be counted"))
	case p.json:
	case failures != nil:
		return failures
	default:
		_, err := fmt.Fprintln(p.stdout, "No uploads are pending.")
		return err
	}
	cells := func(b backlog) []string { return []string{b.Node, b.Namespace, b.Volume, b.Name, b.State, b.Message} }
	return cmp.Or(show(p, found, "NODE NAMESPACE VOLUME NAME STATE MESSAGE", cells), failures)
}

// awaitBacklogs finds nothing only after each unit has been counted anew. An older count would miss a file that was
// written just before the command.
func (p *plugin) awaitBacklogs(ctx context.Context, n node) ([]backlog, error) {
	// By each unit's name. Counts are compared with each other, because the node's clock is not ours.
	firstCounts := map[string]time.Time{}
	isStale := func(u unit) bool {
		if u.Uploads == nil || u.hasEnded() {
			return false
		}
		name := qualified(u.Owner, u.Name)
		firstCounts[name] = cmp.Or(firstCounts[name], u.Uploads.Time)
		return firstCounts[name].Equal(u.Uploads.Time)
	}
	for deadline := time.Now().Add(countTimeout); ; time.Sleep(pollInterval) {
		units, err := p.units(ctx, n)
		if err != nil {
			return nil, err
		}
		stale := slices.DeleteFunc(slices.Clone(units), func(u unit) bool { return !isStale(u) })
		if len(stale) == 0 || slices.ContainsFunc(units, func(u unit) bool { return u.backlog(false).State != "" }) {
			return p.backlogs(ctx, n, units)
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("the uploads of %s were not counted within %s; see its status", stale[0].Name, countTimeout)
		}
	}
}

// backlogs reads the caches after the units, so that a unit which has gone meanwhile shows by its cache.
func (p *plugin) backlogs(ctx context.Context, n node, units []unit) (found []backlog, err error) {
	var caches []cache
	err = p.kubectl.decode(ctx, &caches, n.exec("cache", "list")...)
	for _, u := range units {
		hasCache := slices.ContainsFunc(caches, func(c cache) bool { return c.Owner == u.Owner && c.Name == u.Name })
		found = append(found, u.backlog(hasCache))
	}
	for _, c := range caches {
		found = append(found, c.backlog(n))
	}
	return slices.DeleteFunc(found, func(b backlog) bool { return b.State == "" }), err
}

// backlog has no state if the unit has nothing to upload.
func (u unit) backlog(hasCache bool) backlog {
	b := backlog{Node: u.node.name, Namespace: u.Namespace, Volume: showNames(u.Volumes), Name: qualified(u.Owner, u.Name)}
	switch {
	case u.Uploads != nil && u.Uploads.Files > 0:
		b.State, b.Message = "pending", fmt.Sprintf("%s, %s", files(u.Uploads.Files), showBytes(u.Uploads.Bytes))
	case u.isCounted() || u.Uploads == nil && u.hasEnded() && !hasCache:
	case u.Uploads != nil:
		b.State, b.Message = "unknown", u.Uploads.Problem
	case u.UploadsLater == nil:
		b.State, b.Message = "unknown", "mountwarden on this node is too old to say; upgrade it"
	default:
		b.State, b.Message = "unknown", "it has no report command, or that has not run yet"
	}
	return b
}

func (c cache) backlog(n node) backlog {
	b := backlog{Node: n.name, Namespace: c.Labels.Namespace, Volume: c.Labels.Volume, Name: qualified(c.Owner, c.Name)}
	switch {
	case c.SetAside > 0:
		b.State, b.Message = "set-aside", files(c.SetAside)+" will not be uploaded; see `mountwarden set-aside list`"
	case c.LeftOver:
		b.State, b.Message = "left-over", "no daemon uploads this cache; start the volume on this node again"
	case c.Problem != "":
		b.State, b.Message = "unknown", c.Problem
	}
	return b
}

func files(count uint64) string {
	if count == 1 {
		return "1 file"
	}
	return fmt.Sprintf("%d files", count)
}
