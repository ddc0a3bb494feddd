// Sending programs from the driver's own image to the agent, as a runtime.

package mountwarden

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"mountwarden.invalid/api/internal/pack"
	pb "mountwarden.invalid/api/mountwardenv1"
)

// Well under the agent's limit of 1 MiB for a message.
const chunkBytes = 256 << 10

// Contents says what goes into a runtime. Each file has the same path there as in the image.
type Contents struct {
	// Programs are absolute paths, or names in the usual sbin and bin folders. Each comes with its
	// interpreter and shared libraries. Name a library that is loaded with dlopen here too, by
	// its path and after its program.
	Programs []string
	// Files are the absolute paths of further files and whole folders.
	Files []string
	// LibraryPath is the folders of LD_LIBRARY_PATH, if the unit's environment sets it.
	LibraryPath []string
	// Root is the folder that stands for / in all of these. Empty means /.
	Root string
}

// Imported is the result of an import.
type Imported struct {
	// Digest is what a unit that is started from now on shows as its runtime_digest.
	Digest string
	// SentBytes is 0 if the agent had the archive already.
	SentBytes int64
}

// ImportProgram makes the contents, and the image's CA bundle if it has one, the current version of
// the runtime called name. The same files give the same digest, and the agent is sent each digest
// only once.
//
// Besides the codes of ImportRuntime it returns FAILED_PRECONDITION for a file or library that is
// missing or unreadable, and INVALID_ARGUMENT for one that cannot be in a runtime.
func (c *Client) ImportProgram(ctx context.Context, name string, contents Contents) (Imported, error) {
	if len(contents.Programs) == 0 {
		return Imported{}, status.Errorf(codes.InvalidArgument, "runtime %s: name at least one program", name)
	}
	tree, err := pack.Collect(cmp.Or(contents.Root, "/"), contents.Programs, contents.Files, contents.LibraryPath)
	if err != nil {
		return Imported{}, packingStatus(ctx, name, err)
	}
	return c.importOnce(ctx, name, "", func(to io.Writer) error { return tree.WriteTar(ctx, to) })
}

// ImportArchive is [Client.ImportProgram] for an uncompressed tar that was packed beforehand. digest
// is `sha256:` and the file's SHA-256 in hex. If it is empty, the file is read to find that out.
func (c *Client) ImportArchive(ctx context.Context, name, file, digest string) (Imported, error) {
	return c.importOnce(ctx, name, digest, func(to io.Writer) error {
		archive, err := os.Open(file)
		if err != nil {
			return err
		}
		defer archive.Close()
		_, err = io.Copy(to, archive)
		return err
	})
}

// importOnce may have the archive written twice, so that it is never held in memory or on disk.
func (c *Client) importOnce(ctx context.Context, name, digest string, write func(io.Writer) error) (Imported, error) {
	if digest == "" {
		hash := sha256.New()
		if err := write(hash); err != nil {
			return Imported{}, packingStatus(ctx, name, err)
		}
		digest = fmt.Sprintf("sha256:%x", hash.Sum(nil))
	}
	header := &pb.Runtime{Name: name, Digest: digest}
	sent, err := c.send(ctx, header, nil)
	if status.Code(err) == codes.NotFound {
		sent, err = c.send(ctx, header, write)
	}
	if err != nil {
		return Imported{}, err
	}
	return Imported{Digest: header.Digest, SentBytes: sent}, nil
}

// send makes one call, with the header alone if write is nil.
func (c *Client) send(ctx context.Context, header *pb.Runtime, write func(io.Writer) error) (int64, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.ImportRuntime(ctx)
	if err != nil {
		return 0, err
	}
	upload := &upload{stream: stream}
	upload.err = stream.Send(&pb.ImportRuntimeRequest{Part: &pb.ImportRuntimeRequest_Header{Header: header}})
	if upload.err == nil && write != nil {
		chunks := bufio.NewWriterSize(upload, chunkBytes)
		if err = write(chunks); err == nil {
			err = chunks.Flush()
		}
		if err != nil && upload.err == nil {
			return 0, packingStatus(ctx, header.Name, err)
		}
	}
	// io.EOF means that the call has ended, and the reply says why.
	if upload.err != nil && upload.err != io.EOF {
		return 0, upload.err
	}
	_, err = stream.CloseAndRecv()
	return upload.sent, err
}

type upload struct {
	stream pb.AgentService_ImportRuntimeClient
	sent   int64
	err    error
}

func (u *upload) Write(data []byte) (int, error) {
	for chunk := range slices.Chunk(data, chunkBytes) {
		// gRPC may still look at a message after Send, and the caller reuses its buffer.
		part := &pb.ImportRuntimeRequest_Data{Data: bytes.Clone(chunk)}
		if u.err = u.stream.Send(&pb.ImportRuntimeRequest{Part: part}); u.err != nil {
			return 0, u.err
		}
		u.sent += int64(len(chunk))
	}
	return len(data), nil
}

// A missing file is never NOT_FOUND, which tells kubelet that the volume does not exist.
func packingStatus(ctx context.Context, name string, err error) error {
	code := codes.FailedPrecondition
	switch {
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case errors.As(err, new(pack.Unsuitable)):
		code = codes.InvalidArgument
	}
	return status.Errorf(code, "runtime %s: %v", name, err)
}
