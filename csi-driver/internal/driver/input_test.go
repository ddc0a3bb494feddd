// Tests of other spellings. Each gives the same unit, or an error that says what to write.

package driver

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
)

func TestOtherSpellingsGiveTheSameUnit(t *testing.T) {
	r := newRig(t, "")
	nfs := func(pod string) request { return persistent(pod, stringMap{}) }
	for i, spelling := range []struct {
		volume      func(string) request
		name, clean string
		others      []string
	}{
		{bucket, "prefix", "a/b", []string{"a/b/", "/a/b", "a//b", "./a/b/.", " a/b\r\n"}},
		{bucket, "prefix", "", []string{"/", ".", "\n"}},
		{bucket, "bucket", "photos", []string{"photos/", "s3://photos", "S3A://photos/", "photos\n"}},
		{bucket, "endpoint", "https://s3.store.test", []string{"s3.store.test", "HTTPS://s3.store.test//", "https://s3.store.test\n"}},
		{bucket, "endpoint", "http://my_store:9000/storage/v1", []string{"http://my_store:9000/storage/v1/"}},
		{bucket, "directoryMarkers", "true", []string{"True", "yes"}},
		{bucket, "chargeToPod", "", []string{"FALSE", "no"}},
		{bucket, "memory", "64Mi", []string{" 64Mi\n"}},
		{bucket, "profile", "s3fs", []string{"s3fs\n"}},
		{sshfs, "endpoint", "ssh://files.test:22", []string{"files.test:22", "sftp://files.test:22/"}},
		{sshfs, "path", "", []string{"~", "~/", "."}},
		{sshfs, "path", "/my files", []string{"//my files/"}},
		{nfs, "nfs", "files.test:/my files", []string{"nfs://files.test/my%20files", "files.test:/my files\n"}},
	} {
		name := func(value string) string {
			q := with(spelling.volume(fmt.Sprint("pod", i)), spelling.name, value)
			defer r.unpublish(q)
			return r.published(q).Name
		}
		for _, value := range spelling.others {
			if name(value) != name(spelling.clean) {
				t.Errorf("%s: %q is not taken as %q", spelling.name, value, spelling.clean)
			}
		}
	}
	r.equal(source(r.published(persistent("port", stringMap{"nfs": "nfs://[::1]:2050/tank"}))), "nfs [::1]:/tank port=2050")
}

func TestWhatIsAmbiguousGetsAMessageThatSaysWhatToWrite(t *testing.T) {
	r := newRig(t, `  own: {program: daemon, memory: {default: 8Mi}, attributes: {
      mode: {pattern: fast|safe, optional: true}, id: {pattern: "[0-9]{3}", optional: true}, team: {kind: prefix, pattern: "a/.*", optional: true}}}
inlineEndpoints: ["`+store+`"]`)
	own := func(name, value string) request { return persistent("a", stringMap{"profile": "own", name: value}) }
	for text, q := range map[string]request{
		"write it as https://HOST[:PORT] or http://HOST[:PORT]": with(bucket("a"), "endpoint", "minio:9000"),
		"with no user or path":                       with(bucket("a"), "profile", "s3fs", "endpoint", store+"/path"),
		"and a folder of it in prefix":               with(bucket("a"), "bucket", "s3://photos/2026"),
		"only the folder within the bucket":          with(bucket("a"), "prefix", "s3://photos/2026"),
		"has a .. in it":                             with(bucket("a"), "prefix", "a/../b"),
		"write it on one line":                       with(bucket("a"), "prefix", "a\nb"),
		"a PersistentVolume may name any":            inline(with(bucket("a"), "prefix", "a,b")),
		"give a region's name, such as eu-west-1":    with(bucket("a"), "region", "eu/west"),
		"give one of: fast, safe":                    own("mode", "slow"),
		"attribute id: the profile does not allow":   own("id", "1"),
		"attribute team: the profile does not allow": own("team", "b/"),
		"write it as HOST:/PATH":                     persistent("a", stringMap{"nfs": "files.test"}),
	} {
		err := r.publish(q)
		r.fails(err, codes.InvalidArgument, text)
		r.equal(strings.ContainsAny(fmt.Sprint(err), "{*|"), false)
	}
	r.isEmpty()
	r.has(r.published(inline(with(bucket("a"), "prefix", "mes données/"))).Spec.GetProgram().Argv, "store:photos/mes données ")
	r.has(r.published(with(bucket("b"), "prefix", "$(MOUNTWARDEN_SECRETS)")).Spec.GetProgram().Argv, "store:photos/$$(MOUNTWARDEN_SECRETS) ")
}

func TestFSGroupChangesALocalVolumeOnlyIfThatAsksAndThePodWrites(t *testing.T) {
	r := newRig(t, "")
	disk := func(pod, applies string) request {
		return inGroup(persistent(pod, stringMap{"localDevice": "/dev/disk", "applyFSGroup": applies}), "2000")
	}
	reader := disk("reader", "true")
	reader.Readonly = true
	for _, q := range []request{disk("plain", ""), inGroup(disk("none", "true"), ""), reader} {
		r.equal(r.published(q).Spec.OwningGroup == nil, true)
	}
	r.equal(r.published(disk("writer", "true")).Spec.GetOwningGroup(), uint32(2000))
}
