// Setting files aside: keeping them on the node without uploading them.

package vfscache

import (
	"time"
)

// Reason says why a file is set aside. Each is the name of a folder.
type Reason string

// The reasons. The driver's documentation explains each one.
const (
	CacheFull        Reason = "cache-full"
	ObjectChanged    Reason = "object-changed"
	notClosed        Reason = "not-closed"
	damaged          Reason = "damaged"
	notSynced        Reason = "not-synced"
	otherDestination Reason = "other-destination"
)

// The agent counts and exports the files in this folder.
const setAsideFolder = "set-aside"

func newBatch() string {
	return time.Now().UTC().Format("20060102T150405.000Z")
}
