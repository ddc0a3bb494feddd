// Checksums that prove a file survived a power cut. rclone never syncs, so a closed file may have the right
// size and time but hold old or zeroed blocks.

package vfscache

import (
	"fmt"
	"hash/crc32"
	"io"
	"os"
)

// checksumAttribute holds the data's version and its checksum. An extended attribute follows its file through
// a rename.
const checksumAttribute = "user.mountwarden.checksum"

func checksum(data io.Reader) (string, error) {
	hash := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	_, err := io.Copy(hash, data)
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

func version(data os.FileInfo) string {
	return fmt.Sprintf("%d %d ", data.ModTime().UnixNano(), data.Size())
}
