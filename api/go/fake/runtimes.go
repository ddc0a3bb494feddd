// The calls that store and list runtimes. Only their digests are kept.

package fake

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"regexp"
	"slices"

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
	if !digestPattern.MatchString(header.Digest) {
		return invalid("header.digest", "is not sha256: and 64 lower-case hex digits")
	}
	if !n.hasDigest(header.Digest) {
		if err := receiveArchive(stream, header.Digest); err != nil {
			return err
		}
	}
	n.runtimes[header.Name] = header.Digest
	return stream.SendAndClose(&pb.ImportRuntimeResponse{})
}

// A version is kept for as long as a name or a unit refers to it.
func (n *node) hasDigest(digest string) bool {
	digests := slices.Collect(maps.Values(n.runtimes))
	for _, u := range n.units {
		digests = append(digests, u.RuntimeDigest)
	}
	return slices.Contains(digests, digest)
}

func receiveArchive(stream pb.AgentService_ImportRuntimeServer, digest string) error {
	var data bytes.Buffer
	for {
		request, err := stream.Recv()
		if err == io.EOF {
			break
		}
		if err == nil {
			err = checkSize(request)
		}
		if err != nil {
			return err
		}
		data.Write(request.GetData())
	}
	if data.Len() == 0 {
		return status.Errorf(codes.NotFound, "there is no runtime with the digest %s; send its archive", digest)
	}
	if actual := fmt.Sprintf("sha256:%x", sha256.Sum256(data.Bytes())); actual != digest {
		return invalid("data", "has the digest "+actual)
	}
	for archive := tar.NewReader(&data); ; {
		entry, err := archive.Next()
		switch {
		case err == io.EOF:
			return nil
		case err != nil:
			return invalid("data", "is damaged: "+err.Error())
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
