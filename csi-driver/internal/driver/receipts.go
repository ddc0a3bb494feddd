// Receipts: one small file for each target that was published. A reboot revokes them all.
//
// They answer a republish while the agent is down, and name the pod for an Event. The agent's word
// always overrules them, and one that is lost is written again at the next republish. The other way
// to know would be a view of kubelet's mounts, which would show the driver every pod's files.

package driver

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"mountwarden.invalid/csi-driver/internal/volume"
)

const (
	receiptPrefix = "published-"
	revokedSuffix = ".revoked"
	// kubelet does not unpublish the volumes of a pod that was deleted by force.
	revokedLifetime = 30 * 24 * time.Hour
)

type receipt struct {
	Volume   string
	Pod      volume.Pod
	ReadOnly bool
	Time     time.Time
}

// Each is PLUGIN_DIR/published-BOOT-TARGET, so nothing is left when no volume is.
type receipts struct {
	folder, boot string
}

func newReceipts(folder, bootID string) receipts {
	return receipts{folder, fmt.Sprintf("%s%.8x-", receiptPrefix, sha256.Sum256([]byte(bootID)))}
}

func (s receipts) file(target string) string {
	return filepath.Join(s.folder, fmt.Sprintf("%s%x", s.boot, sha256.Sum256([]byte(target))))
}

// One that was cut short does not parse, and so does not count.
func readReceipt(file string) (found receipt, ok bool) {
	text, err := os.ReadFile(file)
	ok = err == nil && json.Unmarshal(text, &found) == nil
	return found, ok
}

func (s receipts) read(target string) (receipt, bool) {
	return readReceipt(s.file(target))
}

// The volume works without it, so a full disk fails no pod.
func (s receipts) write(r *volume.Request) {
	text, err := json.Marshal(receipt{r.ID, r.Pod, r.Bind.ReadOnly, time.Now()})
	if err = errors.Join(err, os.WriteFile(s.file(r.Bind.Target), text, 0o600)); err != nil {
		slog.Warn("cannot write a receipt, so a republish will need the agent", "volume", r.ID, "error", err)
		return
	}
	os.Remove(s.file(r.Bind.Target) + revokedSuffix)
}

// revoke ends a receipt's proof, and keeps its pod's name for a retry of the unpublish.
func (s receipts) revoke(target string) (receipt, bool) {
	if os.Rename(s.file(target), s.file(target)+revokedSuffix) != nil {
		os.Remove(s.file(target))
	}
	return readReceipt(s.file(target) + revokedSuffix)
}

func (s receipts) remove(target string) {
	os.Remove(s.file(target))
	os.Remove(s.file(target) + revokedSuffix)
}

// wasEverPublished also holds for a target that lost its mount, until that is unpublished.
func (s receipts) wasEverPublished(target string) bool {
	_, current := os.Stat(s.file(target))
	_, revoked := os.Stat(s.file(target) + revokedSuffix)
	return current == nil || revoked == nil
}

// revokeEarlierBoots also removes the receipts of pods that never came back.
func (s receipts) revokeEarlierBoots() {
	files, _ := filepath.Glob(filepath.Join(s.folder, receiptPrefix+"*"))
	for _, file := range files {
		name, isRevoked := strings.CutSuffix(filepath.Base(file), revokedSuffix)
		revoked := filepath.Join(s.folder, s.boot+name[strings.LastIndex(name, "-")+1:]+revokedSuffix)
		switch found, err := os.Stat(file); {
		case err != nil:
		case isRevoked && time.Since(found.ModTime()) > revokedLifetime:
			os.Remove(file)
		case !strings.HasPrefix(name, s.boot):
			if os.Rename(file, revoked) == nil && !isRevoked {
				os.Chtimes(revoked, time.Time{}, time.Now())
			}
		}
	}
}
