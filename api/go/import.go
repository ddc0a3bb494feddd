// Importing programs from the driver's own image into the agent, as a runtime.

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

// Contents lists the files of a runtime. Each file keeps the path that it has in the image.
type Contents struct {
	// Programs are absolute paths, or names in the usual sbin and bin folders. Their interpreters and shared
	// libraries are included. List a library that is loaded with dlopen here too, by its path and after its
	// program.
	Programs []string
	// Files are the absolute paths of additional files and whole folders.
	Files []string
	// LibraryPath lists the folders of LD_LIBRARY_PATH, if the unit's environment sets it.
	LibraryPath []string
	// Root is the folder that all of these paths are resolved in. Empty means /.
	Root string
}

// Imported is the result of an import.
type Imported struct {
	// Digest is the runtime_digest of the units that start from now on.
	Digest string
	// SentBytes is 0 if the agent had the archive already.
	SentBytes int64
}

// ImportProgram packs the contents, and makes them the current version of the named runtime. It adds the
// image's CA bundle, if there is one. The same files give the same digest, and each digest is uploaded only
// once.
//
// It returns the codes of ImportRuntime, and two more. FAILED_PRECONDITION means that a file or library is
// missing or unreadable. INVALID_ARGUMENT means that a file cannot be part of a runtime.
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

// ImportArchive is like [Client.ImportProgram] for an existing uncompressed tar. digest is `sha256:` and the
// file's SHA-256 in hex. If digest is empty, it is computed from the file.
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

// importOnce may call write twice, to hash and to upload. That avoids holding the archive in memory or on
// disk.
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

// send makes one ImportRuntime call. If write is nil, it sends only the header.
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
	// io.EOF means that the agent has ended the call. CloseAndRecv returns the reason.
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
		// gRPC may still read a message after Send returns, and the caller reuses its buffer.
		part := &pb.ImportRuntimeRequest_Data{Data: bytes.Clone(chunk)}
		if u.err = u.stream.Send(&pb.ImportRuntimeRequest{Part: part}); u.err != nil {
			return 0, u.err
		}
		u.sent += int64(len(chunk))
	}
	return len(data), nil
}

// packingStatus never returns NOT_FOUND, which would tell kubelet that the volume does not exist.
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
