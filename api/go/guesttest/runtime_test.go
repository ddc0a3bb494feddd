//go:build guest

// Tests that import and mount real programs.

package guesttest

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/api/example"
	pb "mountwarden.invalid/api/mountwardenv1"
)

func TestAGlibcProgramIsSentOnceAndMounts(t *testing.T) {
	n, store := newNode(t), newStore(t)
	long := strings.Repeat("long", 40)
	must(t, os.Symlink(store+"/hello", filepath.Join(store, long)))
	contents := mountwarden.Contents{Programs: []string{"bindfs"}, Files: []string{store}}
	first, err := n.client.ImportProgram(t.Context(), "bindfs", contents)
	must(t, err)
	n.end(syscall.SIGKILL)
	n.serve()
	second, err := n.client.ImportProgram(t.Context(), "bindfs", contents)
	must(t, err)
	if first.SentBytes == 0 || second != (mountwarden.Imported{Digest: first.Digest}) {
		t.Fatalf("got %+v and then %+v", first, second)
	}

	// Remove the original, so that the mount can show only the runtime's copy.
	must(t, os.RemoveAll(store))
	target, err := n.mount("a", "bindfs", "bindfs", "-f", store, ownTarget)
	must(t, err)
	wantFile(t, filepath.Join(target, long), "hello")
	if digest := n.get("a").RuntimeDigest; digest != first.Digest {
		t.Errorf("the unit runs %s, want %s", digest, first.Digest)
	}
	reply, err := n.client.Unbind(t.Context(), &pb.UnbindRequest{Target: target})
	if reply.GetStopResult().GetOutcome() != pb.StopOutcome_STOP_OUTCOME_CLEAN {
		t.Errorf("got %v, %v", reply, err)
	}
}

func TestAStaticProgramMounts(t *testing.T) {
	n, store := newNode(t), newStore(t)
	_, err := n.client.ImportProgram(t.Context(), "testfs", mountwarden.Contents{Programs: []string{testfs}, Files: []string{store}})
	must(t, err)
	must(t, os.RemoveAll(store))
	target, err := n.mount("a", "testfs", testfs, ownTarget, store)
	must(t, err)
	// testfs opens every file for writing, which a runtime does not allow.
	if info, err := os.Stat(target + "/hello"); err != nil || info.Size() != int64(len("hello")) {
		t.Errorf("got %v, %v", info, err)
	}
}

// serveS3 serves each folder in root as a bucket, and returns its URL.
func serveS3(t *testing.T, root, keyID, key string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	address := listener.Addr().String()
	listener.Close()
	server := exec.Command("rclone", "serve", "s3", root, "--config=", "--addr", address, "--auth-key", keyID+","+key)
	must(t, server.Start())
	t.Cleanup(func() {
		server.Process.Kill()
		server.Wait()
	})
	waitUntil(t, "the S3 server", func() bool { return accepts("tcp", address) })
	return "http://" + address
}

func TestTheGuidesDriver(t *testing.T) {
	n, bucket, ctx := newNode(t), newStore(t), t.Context()
	root := t.TempDir()
	must(t, os.Rename(bucket, root+"/photos"))
	volume := example.Volume{ID: "pv-1", Bucket: "photos", Key: "made-up-id:made-up-key"}
	volume.Endpoint = serveS3(t, root, "made-up-id", "made-up-key")
	driver, err := example.Connect()
	must(t, err)
	defer driver.Agent.Close()
	must(t, driver.Install(ctx))

	writer, reader := n.folder+"/writer", n.folder+"/reader"
	must(t, driver.Publish(ctx, volume, writer, false))
	must(t, driver.Publish(ctx, volume, reader, true))
	must(t, driver.Rotate(ctx, volume))
	wantFile(t, reader+"/hello", "hello")
	must(t, os.WriteFile(writer+"/new", []byte("new"), 0o644))
	if err := os.WriteFile(reader+"/new", nil, 0o644); !errors.Is(err, syscall.EROFS) {
		t.Errorf("a write to the read-only bind: %v", err)
	}
	if stats, err := driver.Stats(ctx, volume.ID, reader); stats.GetTotalBytes() == 0 || stats.CacheBytes == nil {
		t.Errorf("got %v, %v", stats, err)
	}

	must(t, driver.Unpublish(ctx, writer))
	must(t, driver.Reconcile(ctx, func(string) bool { return false }))
	wantFile(t, root+"/photos/new", "new")
	if _, err := os.Stat(reader); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the target is left: %v", err)
	}
	list, err := n.client.List(ctx, &pb.ListRequest{})
	if err != nil || len(list.Units) > 0 {
		t.Errorf("got %v, %v; want no unit", list, err)
	}
}
