// Where a volume's data is, and whether two volumes share any.

package claim

import (
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"

	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

// Place is a folder of a store, or a directory of a node.
type Place struct {
	// Daemon is nil for a directory.
	Daemon *source.Daemon
	// Node is empty for a store, and for a directory whose volume has no storageNode.
	Node string
	Path string

	// The bucket or server. It leaves the profile out, because several profiles can mount one store.
	store string
	// The path of a WebDAV server's endpoint.
	endpointPath      string
	requireMountPoint bool
}

// Place returns where the data of any volume is. A volume that is local on one node and remote elsewhere is on
// that node.
func (v Volume) Place(settings *config.Config) (Place, error) {
	node := strings.TrimSpace(v.Attributes["storageNode"])
	from, err := source.ForNode(settings, v.parameters(), node)
	switch from := from.(type) {
	case source.LocalDirectory:
		return Place{Node: node, Path: path.Clean(from.Path), requireMountPoint: from.RequireMountPoint}, nil
	case source.Daemon:
		if folder, ok := from.Values[from.Profile.Claims.Attribute].(string); ok {
			return Place{Daemon: &from, Path: folder, store: storeOf(from), endpointPath: endpointPathOf(from)}, nil
		}
		return Place{}, fmt.Errorf("profile %s has no key claims; add it", from.ProfileName)
	case nil:
		return Place{}, err
	}
	return Place{}, errors.New("the volume is not a folder of a store or of a node")
}

// OwnPlace is like Place, but fails unless the path ends with the claim's folder. So it is never a store's root, nor
// the folder that a class's claims share.
func (v Volume) OwnPlace(settings *config.Config) (Place, error) {
	place, err := v.Place(settings)
	if err == nil && (v.Folder == "" || !strings.HasSuffix("/"+place.Path, "/"+v.Folder)) {
		return Place{}, fmt.Errorf("the path %q does not end with the claim's folder %q; correct the volume", place.Path, v.Folder)
	}
	return place, err
}

// storeOf takes buckets of one name for the same bucket, because a provider has many endpoints. A mistake in that
// direction only refuses too much.
func storeOf(daemon source.Daemon) string {
	var buckets []string
	for name, attribute := range daemon.Profile.Attributes {
		if attribute.IsBucket() {
			buckets = append(buckets, fmt.Sprint(daemon.Values[name]))
		}
	}
	if len(buckets) == 0 {
		return strings.ToLower(fmt.Sprint("server ", daemon.Values["endpointHost"]))
	}
	slices.Sort(buckets)
	return strings.Join(buckets, " ")
}

func endpointPathOf(daemon source.Daemon) string {
	endpoint, _ := daemon.Values["endpoint"].(string)
	if address, err := url.Parse(endpoint); err == nil {
		return address.Path
	}
	return ""
}

// Contains reports whether the other place may be this one, or below it. Two endpoints of a server may be one folder
// under two names, or one may be below the other.
func (p Place) Contains(other Place) bool {
	isSameNode := p.Node == other.Node || p.Node == "" || other.Node == ""
	return (p.Daemon == nil) == (other.Daemon == nil) && isSameNode && p.store == other.store &&
		(contains(p.Path, other.Path) || contains(p.endpointPath+"/"+p.Path, other.endpointPath+"/"+other.Path))
}

// contains ignores a first slash, as WebDAV does.
func contains(outer, inner string) bool {
	return strings.HasPrefix(path.Join("/", inner)+"/", strings.TrimSuffix(path.Join("/", outer), "/")+"/")
}
