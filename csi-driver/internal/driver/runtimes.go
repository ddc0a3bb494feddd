// Sending the image's runtime archives to the agent.

package driver

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// Well under the agent's limit of 1 MiB for a message.
const chunkBytes = 256 << 10

// A runtime that the image lacks must be one that the operator has given to the agent.
func (d *Driver) importRuntimes(ctx context.Context) error {
	done := map[string]bool{"": true}
	for name, profile := range d.Planner.Config.Profiles {
		if done[profile.Runtime] {
			continue
		}
		done[profile.Runtime] = true
		archive := filepath.Join(d.RuntimeDir, profile.Runtime+".tar")
		if _, err := os.Stat(archive); errors.Is(err, fs.ErrNotExist) {
			slog.Warn("the image lacks a runtime; import it into the agent, or its volumes will fail", "profile", name, "archive", archive)
		} else if err := d.importRuntime(ctx, profile.Runtime, archive); err != nil {
			return fmt.Errorf("cannot import %s: %w", archive, err)
		}
	}
	return nil
}

func (d *Driver) importRuntime(ctx context.Context, name, archive string) error {
	digest, err := digestOf(archive)
	if err != nil {
		return err
	}
	header := &pb.Runtime{Name: name, Digest: "sha256:" + digest}
	if err := d.send(ctx, header, strings.NewReader("")); status.Code(err) != codes.NotFound {
		return err
	}
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer file.Close()
	slog.Info("importing a runtime", "name", name, "digest", header.Digest)
	return d.send(ctx, header, file)
}

// A digest that was written when the image was built spares each start the reading of the archive.
func digestOf(archive string) (string, error) {
	if text, err := os.ReadFile(archive + ".sha256"); err == nil {
		digest, _, _ := strings.Cut(strings.TrimSpace(string(text)), " ")
		return digest, nil
	}
	file, err := os.Open(archive)
	if err != nil {
		return "", err
	}
	defer file.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

func (d *Driver) send(ctx context.Context, header *pb.Runtime, archive io.Reader) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := d.Agent.ImportRuntime(ctx)
	if err != nil {
		return err
	}
	err = stream.Send(&pb.ImportRuntimeRequest{Part: &pb.ImportRuntimeRequest_Header{Header: header}})
	for err == nil {
		// gRPC may still look at a message after Send, so each has its own buffer.
		chunk, length := make([]byte, chunkBytes), 0
		if length, err = archive.Read(chunk); length > 0 {
			err = stream.Send(&pb.ImportRuntimeRequest{Part: &pb.ImportRuntimeRequest_Data{Data: chunk[:length]}})
		}
	}
	// The archive has ended or the call has, and the reply says which.
	if err == io.EOF {
		_, err = stream.CloseAndRecv()
	}
	return err
}
