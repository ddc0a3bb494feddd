// The calls that store and list runtimes. Only their digests are kept.

package fake

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"testing/iotest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

var digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

func (n *node) ImportRuntime(stream pb.AgentService_ImportRuntimeServer) error {
	first, err := stream.Recv()
	if err != nil && err != io.EOF {
		return err
	}
	header := first.GetHeader()
	if err := checkName("header.name", header.GetName()); err != nil {
		return err
	}
	if header.Digest != "" && !digestPattern.MatchString(header.Digest) {
		return invalid("header.digest", "is not sha256: and 64 lower-case hex digits")
	}
	digest := header.Digest
	if digest == "" || !n.hasDigest(digest) {
		if digest, err = receiveArchive(stream, digest); err != nil {
			return err
		}
	}
	n.runtimes[header.Name] = digest
	return stream.SendAndClose(&pb.ImportRuntimeResponse{Digest: digest})
}

// A version is kept for as long as a name or a unit refers to it.
func (n *node) hasDigest(digest string) bool {
	digests := slices.Collect(maps.Values(n.runtimes))
	for _, u := range n.units {
		digests = append(digests, u.RuntimeDigest)
	}
	return slices.Contains(digests, digest)
}

// receiveArchive returns its digest.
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
		// What follows the last member is no part of it.
		if data, err = io.ReadAll(unzipped); err != nil && err != gzip.ErrHeader {
			return invalid("data", "is damaged: "+err.Error())
		}
	}
	// The library takes the end of its input for the mark that ends a tar, so the input gets another end.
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

func (n *node) ListRuntimes(context.Context, *pb.ListRuntimesRequest) (*pb.ListRuntimesResponse, error) {
	reply := &pb.ListRuntimesResponse{}
	for _, name := range slices.Sorted(maps.Keys(n.runtimes)) {
		reply.Runtimes = append(reply.Runtimes, &pb.Runtime{Name: name, Digest: n.runtimes[name], Owner: owner})
	}
	return reply, nil
}
