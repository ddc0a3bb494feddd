// Receiving and checking runtime archives. The fake keeps only their digests.

package fake

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"testing/iotest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

var digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// receiveArchive returns the archive's digest.
func receiveArchive(stream pb.AgentService_ImportRuntimeServer, digest string) (string, error) {
	var data []byte
	for {
		request, err := stream.Recv()
		if err == io.EOF {
			break
		}
		if err == nil {
			err = checkSize(request)
		}
		if err != nil {
			return "", err
		}
		data = append(data, request.GetData()...)
	}
	if len(data) == 0 && digest != "" {
		return "", status.Errorf(codes.NotFound, "there is no runtime with the digest %s; send its archive", digest)
	}
	actual := fmt.Sprintf("sha256:%x", sha256.Sum256(data))
	if digest != "" && actual != digest {
		return "", invalid("data", "has the digest "+actual)
	}
	return actual, checkArchive(data)
}

func checkArchive(data []byte) error {
	if unzipped, err := gzip.NewReader(bytes.NewReader(data)); err == nil {
		// Ignore any bytes after the last gzip member.
		if data, err = io.ReadAll(unzipped); err != nil && err != gzip.ErrHeader {
			return invalid("data", "is damaged: "+err.Error())
		}
	}
	// archive/tar treats EOF as a valid end. Append an error, so that a truncated archive is detected.
	archive := tar.NewReader(io.MultiReader(bytes.NewReader(data), iotest.ErrReader(errors.New("it is cut short"))))
	for count := 0; ; count++ {
		entry, err := archive.Next()
		switch {
		case err == io.EOF && count > 0:
			return nil
		case err != nil:
			return invalid("data", "is damaged or empty: "+err.Error())
		case !filepath.IsLocal(entry.Name):
			return invalid("data", entry.Name+" reaches outside the runtime")
		}
	}
}
