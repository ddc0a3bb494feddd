// The cases about importing runtimes.

package conformance

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"google.golang.org/grpc/codes"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func (r rig) archive(file string) []byte {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	r.ok(archive.WriteHeader(&tar.Header{Name: file, Mode: 0o644}))
	r.ok(archive.Close())
	return data.Bytes()
}

func digest(data []byte) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(data))
}

func (r rig) send(name, digest string, data []byte) error {
	stream, err := r.Client.ImportRuntime(r.Context())
	r.ok(err)
	err = stream.Send(&pb.ImportRuntimeRequest{Part: &pb.ImportRuntimeRequest_Header{Header: &pb.Runtime{Name: name, Digest: digest}}})
	if err == nil && data != nil {
		err = stream.Send(&pb.ImportRuntimeRequest{Part: &pb.ImportRuntimeRequest_Data{Data: data}})
	}
	if err != io.EOF {
		r.ok(err)
	}
	return errorOf(stream.CloseAndRecv())
}

func (r rig) listRuntimes() (lines []string) {
	reply, err := r.Client.ListRuntimes(r.Context(), &pb.ListRuntimesRequest{})
	r.ok(err)
	for _, runtime := range reply.Runtimes {
		lines = append(lines, runtime.Owner+"/"+runtime.Name+"="+runtime.Digest)
	}
	return lines
}

func runtimes(r rig) {
	one, two := r.archive("one"), r.archive("two")
	r.is(codes.NotFound, "a header alone", r.send("a", digest(one), nil))
	r.ok(r.send("a", digest(one), one))
	r.ok(r.send("b", digest(one), nil))
	r.ok(r.send("a", digest(two), two))
	r.shows(fmt.Sprintf("[root/a=%s root/b=%s]", digest(two), digest(one)), r.listRuntimes())
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	r.ok(errors.Join(errorOf(zipper.Write(one)), zipper.Close()))
	r.ok(r.send("b", "", zipped.Bytes()))
	r.shows(fmt.Sprintf("[root/a=%s root/b=%s]", digest(two), digest(zipped.Bytes())), r.listRuntimes())
	inRuntime := func(q *pb.StartRequest) { q.Spec.GetProgram().Runtime = "a" }
	r.is(codes.InvalidArgument, "a target of the caller's", r.start("a", inRuntime, on(r.at("1").Target)))
}

func badRuntimes(r rig) {
	good, escaping, damaged := r.archive("good"), r.archive("../out"), bytes.Repeat([]byte("x"), 1024)
	r.is(codes.InvalidArgument, "a bad name", r.send("a b", digest(good), good))
	r.is(codes.InvalidArgument, "a bad digest", r.send("a", "sha256:12", good))
	r.is(codes.InvalidArgument, "another digest", r.send("a", digest(nil), good))
	r.is(codes.InvalidArgument, "a name that leads out", r.send("a", digest(escaping), escaping))
	r.is(codes.InvalidArgument, "no tar", r.send("a", digest(damaged), damaged))
	r.is(codes.InvalidArgument, "no end", r.send("a", "", good[:512]))
	r.is(codes.InvalidArgument, "no entry", r.send("a", "", good[512:]))
	r.is(codes.InvalidArgument, "no data", r.send("a", "", nil))
	r.shows("[]", r.listRuntimes())
}
