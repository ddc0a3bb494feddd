// Receipts: one small file for each target that was published since the node booted.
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
	"time"

	"mountwarden.invalid/csi-driver/internal/volume"
)

const (
	receiptPrefix = "published-"
	revokedSuffix = ".revoked"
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
	}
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

func (s receipts) removeEarlierBoots() {
	entries, _ := os.ReadDir(s.folder)
	for _, entry := range entries {
		isReceipt, _ := filepath.Match(receiptPrefix+"*", entry.Name())
		if isCurrent, _ := filepath.Match(s.boot+"*", entry.Name()); isReceipt && !isCurrent {
			os.Remove(filepath.Join(s.folder, entry.Name()))
		}
	}
}
