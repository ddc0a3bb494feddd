// Cases for importing runtimes.

package conformance

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func digest(data []byte) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(data))
}

func runtimes(r rig) {
	one, two := r.archive("one"), r.archive("two")
	r.wantCode(codes.NotFound, "a header alone", r.send("a", digest(one), nil))
	r.ok(r.send("a", digest(one), one))
	r.ok(r.send("b", digest(one), nil))
	r.ok(r.send("a", digest(two), two))
	r.equal(fmt.Sprintf("[root/a=%s root/b=%s]", digest(two), digest(one)), r.listRuntimes())
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	r.ok(errors.Join(errorOf(zipper.Write(one)), zipper.Close()))
	r.ok(r.send("b", "", zipped.Bytes()))
	r.equal(fmt.Sprintf("[root/a=%s root/b=%s]", digest(two), digest(zipped.Bytes())), r.listRuntimes())
	inRuntime := func(q *pb.StartRequest) { q.Spec.GetProgram().Runtime = "a" }
	r.wantCode(codes.InvalidArgument, "a target of the caller's", r.start("a", inRuntime, on(r.at("1").Target)))
}

func badRuntimes(r rig) {
	good, escaping, damaged := r.archive("good"), r.archive("../out"), bytes.Repeat([]byte("x"), 1024)
	r.wantCode(codes.InvalidArgument, "a bad name", r.send("a b", digest(good), good))
	r.wantCode(codes.InvalidArgument, "a bad digest", r.send("a", "sha256:12", good))
	r.wantCode(codes.InvalidArgument, "another digest", r.send("a", digest(nil), good))
	r.wantCode(codes.InvalidArgument, "a name that leads out", r.send("a", digest(escaping), escaping))
	r.wantCode(codes.InvalidArgument, "no tar", r.send("a", digest(damaged), damaged))
	r.wantCode(codes.InvalidArgument, "no end", r.send("a", "", good[:512]))
	r.wantCode(codes.InvalidArgument, "no entry", r.send("a", "", good[512:]))
	r.wantCode(codes.InvalidArgument, "no data", r.send("a", "", nil))
	r.equal("[]", r.listRuntimes())
}
