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
	"sync/atomic"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/csi-driver/internal/config"
)

// runtimeImporter sends the image's runtime archives to the agent.
type runtimeImporter struct {
	agent    *mountwarden.Client
	profiles map[string]config.Profile
	folder   string
	imported atomic.Bool
}

func newRuntimeImporter(agent *mountwarden.Client, settings *config.Config, folder string) *runtimeImporter {
	return &runtimeImporter{agent: agent, profiles: settings.Profiles, folder: folder}
}

// hasImported reports whether importAll has succeeded at least once.
func (r *runtimeImporter) hasImported() bool {
	return r.imported.Load()
}

// importAll skips a runtime that the image lacks, because it may come from a vendor's image or from the operator.
func (r *runtimeImporter) importAll(ctx context.Context) error {
	seen := map[string]bool{}
	for name, profile := range r.profiles {
		if profile.Runtime == "" || seen[profile.Runtime] {
			continue
		}
		seen[profile.Runtime] = true
		archive := filepath.Join(r.folder, profile.Runtime+".tar")
		if _, err := os.Stat(archive); errors.Is(err, fs.ErrNotExist) {
			slog.Info("the driver's image lacks a runtime; it must come from csi.runtimes or `mountwarden runtime import`",
				"profile", name, "runtime", profile.Runtime)
			continue
		}
		imported, err := r.agent.ImportArchive(ctx, profile.Runtime, archive, storedDigest(archive))
		if err != nil {
			return fmt.Errorf("cannot import %s: %w", archive, err)
		}
		slog.Info("imported a runtime", "name", profile.Runtime, "digest", imported.Digest, "sentBytes", imported.SentBytes)
	}
	r.imported.Store(true)
	return nil
}

// storedDigest returns the digest that the image's build wrote, if any. It saves reading the archive at each start.
func storedDigest(archive string) string {
	text, _ := os.ReadFile(archive + ".sha256")
	if fields := strings.Fields(string(text)); len(fields) > 0 {
		return "sha256:" + fields[0]
	}
	return ""
}
