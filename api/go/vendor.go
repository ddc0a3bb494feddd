// Packing a program from a vendor's image as a runtime's archive.

package mountwarden

import (
	"cmp"
	"context"
	"errors"
	"io"

	"mountwarden.invalid/api/internal/pack"
)

// VendorImage lists the files of a runtime in an image that was not built for the agent.
type VendorImage struct {
	Contents
	// SearchPath lists the folders of the image's PATH. LibraryPath lists those of its LD_LIBRARY_PATH.
	SearchPath []string
}

// WriteArchive writes a tar for [Client.ImportArchive]. It runs nothing from the image.
//
// It packs what [Client.ImportProgram] does, and the image's users, groups, MIME types and folders of certificates.
// A unit of any user can then run each program by its base name, with no variables.
func (v VendorImage) WriteArchive(ctx context.Context, to io.Writer) (hasCertificates bool, err error) {
	if len(v.Programs) == 0 {
		return false, errors.New("name at least one program")
	}
	tree, err := pack.CollectFromVendor(cmp.Or(v.Root, "/"), v.Programs, v.Files, v.SearchPath, v.LibraryPath)
	if err != nil {
		return false, err
	}
	return tree.HasCertificates(), tree.WriteTar(ctx, to)
}
