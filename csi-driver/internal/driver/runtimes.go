// Sending the image's runtime archives to the agent.

package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
)

// A runtime that the image lacks must be one that the operator has given to the agent.
func (d *Driver) importRuntimes(ctx context.Context) error {
	done := map[string]bool{"": true}
	for name, profile := range d.Planner.Config.Profiles {
		if done[profile.Runtime] {
			continue
		}
		done[profile.Runtime] = true
		archive := filepath.Join(d.RuntimeDir, profile.Runtime+".tar")
		if _, err := os.Stat(archive); errors.Is(err, fs.ErrNotExist) {
			slog.Warn("the image lacks a runtime; import it into the agent, or its volumes will fail", "profile", name, "archive", archive)
			continue
		}
		imported, err := d.Agent.ImportArchive(ctx, profile.Runtime, archive, knownDigest(archive))
		if err != nil {
			return fmt.Errorf("cannot import %s: %w", archive, err)
		}
		slog.Info("the agent has a runtime", "name", profile.Runtime, "digest", imported.Digest, "sentBytes", imported.SentBytes)
	}
	return nil
}

// A digest that was written when the image was built spares each start the reading of the archive.
func knownDigest(archive string) string {
	text, _ := os.ReadFile(archive + ".sha256")
	if fields := strings.Fields(string(text)); len(fields) > 0 {
		return "sha256:" + fields[0]
	}
	return ""
}
