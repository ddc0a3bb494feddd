// Receipts: one small file for each published target. A reboot revokes all of them.
//
// A receipt lets the driver answer a republish while the agent is down. It also names the pod for an Event.
// The agent's answer always takes precedence, and the next republish rewrites a lost receipt. The alternative
// is to read kubelet's mounts, which would expose every pod's files to the driver.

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
	// Revoked receipts expire, because kubelet does not unpublish the volumes of a force-deleted pod.
	revokedLifetime = 30 * 24 * time.Hour
)

// receipt is stored as JSON, so its field names must not change.
type receipt struct {
	Volume   string
	Pod      volume.Pod
	ReadOnly bool
	Time     time.Time
	Inline   bool
	Claim    claimState
}

// receiptStore keeps each receipt as PLUGIN_DIR/published-BOOT-TARGET. It creates no subfolder, so nothing
// remains after the last volume.
type receiptStore struct {
	folder, boot string
}

func newReceiptStore(folder, bootID string) receiptStore {
	return receiptStore{folder, fmt.Sprintf("%s%.8x-", receiptPrefix, sha256.Sum256([]byte(bootID)))}
}

func (s receiptStore) file(target string) string {
	return filepath.Join(s.folder, fmt.Sprintf("%s%x", s.boot, sha256.Sum256([]byte(target))))
}

// readReceipt treats a truncated receipt as missing.
func readReceipt(file string) (found receipt, ok bool) {
	text, err := os.ReadFile(file)
	ok = err == nil && json.Unmarshal(text, &found) == nil
	return found, ok
}

func (s receiptStore) read(target string) (receipt, bool) {
	return readReceipt(s.file(target))
}

// write only logs a failure. The volume works without a receipt, so a full disk must not fail the pod.
func (s receiptStore) write(target string, r receipt) {
	text, err := json.Marshal(r)
	if err = errors.Join(err, os.WriteFile(s.file(target), text, 0o600)); err != nil {
		slog.Warn("cannot write a receipt, so a republish will need the agent", "volume", r.Volume, "error", err)
		return
	}
	os.Remove(s.file(target) + revokedSuffix)
}

// revoke stops a receipt from proving a mount. It keeps the pod's name for a retry of the unpublish.
func (s receiptStore) revoke(target string) (receipt, bool) {
	if os.Rename(s.file(target), s.file(target)+revokedSuffix) != nil {
		os.Remove(s.file(target))
	}
	return readReceipt(s.file(target) + revokedSuffix)
}

func (s receiptStore) remove(target string) {
	os.Remove(s.file(target))
	os.Remove(s.file(target) + revokedSuffix)
}

// wasEverPublished stays true for a target that lost its mount, until the target is unpublished.
func (s receiptStore) wasEverPublished(target string) bool {
	_, current := os.Stat(s.file(target))
	_, revoked := os.Stat(s.file(target) + revokedSuffix)
	return current == nil || revoked == nil
}

// revokeEarlierBoots also deletes expired receipts.
func (s receiptStore) revokeEarlierBoots() {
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
