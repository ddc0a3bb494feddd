package source

import (
	"cmp"
	"errors"
	"net/url"
	"slices"
	"strings"
)

// NFS is an export that the kernel mounts.
type NFS struct {
	// Export is HOST:/PATH.
	Export  string
	Options []string
}

func (NFS) isSource() {}

// parseNFS accepts HOST:/PATH and nfs://HOST[:PORT]/PATH.
func parseNFS(volume Parameters, export string) (Source, error) {
	options := volume.MountOptions
	if address, err := url.Parse(export); err == nil && strings.HasPrefix(export, "nfs://") {
		export = strings.TrimSuffix(address.Host, ":"+address.Port()) + ":" + cmp.Or(address.Path, "/")
		if address.Port() != "" {
			options = slices.Concat([]string{"port=" + address.Port()}, options)
		}
	}
	if !strings.Contains(export, ":/") {
		return nil, errors.New("attribute nfs: write it as HOST:/PATH, such as files.example.com:/export")
	}
	return NFS{Export: export, Options: options}, nil
}
