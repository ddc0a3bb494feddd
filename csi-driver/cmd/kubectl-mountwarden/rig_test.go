// A kubectl that gives prepared answers.

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// cluster maps shell patterns of kubectl's arguments to the scripts that answer. The latest that fits is taken.
type cluster struct {
	*testing.T
	folder, cases string
}

// newCluster has an agent's pod, called agent-NODE, on each of the nodes.
func newCluster(t *testing.T, nodes ...string) *cluster {
	c := &cluster{T: t, folder: t.TempDir()}
	t.Setenv("PATH", c.folder+":"+os.Getenv("PATH"))
	var pods []string
	for _, node := range nodes {
		pods = append(pods, ourPod("kube-system", "agent", node, "True"))
	}
	c.answer("get pods --selector*kube-system", items(pods...))
	c.answer("mountwarden list", "[]")
	c.answer("mountwarden cache list", "[]")
	return c
}

func ourPod(namespace, container, node, ready string) string {
	return fmt.Sprintf(`{"metadata": {"namespace": %q, "name": "%s-%s"}, "spec": {"nodeName": %[3]q, "containers": [{"name": %[2]q}]},
		"status": {"conditions": [{"type": "Ready", "status": %[4]q}]}}`, namespace, container, node, ready)
}

func items(objects ...string) string {
	return `{"items": [` + strings.Join(objects, ",") + "]}"
}

func (c *cluster) answer(pattern, text string) {
	c.script(pattern, "cat <<'END'\n"+text+"\nEND")
}

func (c *cluster) script(pattern, script string) {
	c.cases = fmt.Sprintf("*'%s'*) %s\n;;\n%s", strings.ReplaceAll(pattern, "*", "'*'"), script, c.cases)
}

func (c *cluster) calls() string {
	text, _ := os.ReadFile(filepath.Join(c.folder, "calls"))
	return string(text)
}

// run returns the standard output and then the errors, with single spaces between a table's cells.
func (c *cluster) run(wantCode int, words string) string {
	c.Helper()
	script := fmt.Sprintf("#!/bin/sh\ncd '%s'\necho \"$*\" >>calls\ncase \"$*\" in\n%s*) echo \"unexpected: $*\" >&2; exit 1\nesac\n", c.folder, c.cases)
	if err := os.WriteFile(filepath.Join(c.folder, "kubectl"), []byte(script), 0o755); err != nil {
		c.Fatal(err)
	}
	var printed, lines strings.Builder
	if code := run(c.Context(), strings.Fields(words), &printed, &printed); code != wantCode {
		c.Errorf("%s: exited with %d, and not %d:\n%s", words, code, wantCode, &printed)
	}
	for line := range strings.Lines(printed.String()) {
		fmt.Fprintln(&lines, strings.Join(strings.Fields(line), " "))
	}
	return lines.String()
}

func (c *cluster) has(text string, parts ...string) {
	c.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			c.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func (c *cluster) equal(got, want string) {
	c.Helper()
	if got != want {
		c.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}
