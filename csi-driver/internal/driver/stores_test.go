// Tests of what the driver plans for the profiles by store.

package driver

import (
	"maps"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

func s3Bucket(pod string, pairs ...string) request {
	return with(with(bucket(pod), "profile", "s3"), pairs...)
}

func withSecret(q request, secret stringMap) request {
	q.Secrets = secret
	return q
}

func TestOtherDriversOptionsMeanTheSameAsAttributes(t *testing.T) {
	r := newRig(t, "")
	plain := r.published(s3Bucket("plain"))
	want := r.published(s3Bucket("a", "uid", "1000", "gid", "0", "fileMode", "0755", "dirMode", "0750", "dirCacheTime", "1m", "readCache", "1Gi"))
	r.equal(want.Name == plain.Name, false)
	r.equal(want.Spec.GetProgram().Cache.GetSizeBytes(), uint64(11<<30))
	for pod, options := range map[string][]string{
		"mount-s3": {"uid 1000", "gid 0", "allow-other", "allow-delete", "file-mode 755", "dir-mode 750", "metadata-ttl 60", "read-cache 1Gi"},
		"geesefs":  {"--uid 1000 --gid=0 --file-mode 0755  --dir-mode 0750 -o allow_other\n--stat-cache-ttl 1m0s --read-cache 1024Mi"},
		"mount":    {"rw,uid=1000, gid=0,,_netdev", " FILE_MODE = \"0o755\"\r\n", "dir_mode=0750,uid=1000,dir-cache-time=60s,vfs-cache-max-size=1Gi"},
	} {
		r.equal(r.published(withOptions(s3Bucket(pod), options...)).Name, want.Name)
	}
}

func TestMistakesInAStoresVolumeNameTheirCause(t *testing.T) {
	r := newRig(t, "inlineEndpoints: ["+store+"]")
	for cause, q := range map[string]request{
		`mount option "cache" is not allowed; remove it. The profile takes: allow-delete,`: withOptions(s3Bucket("a"), "cache /etc"),

		"attribute uid has another value in mountOptions":      withOptions(s3Bucket("a", "uid", "1"), "uid=2"),
		"mountOptions give fileMode two values":                withOptions(s3Bucket("a"), "file-mode=600", "file-perms=644"),
		"attribute uid: give a whole number":                   withOptions(s3Bucket("a"), "uid"),
		"attribute gid: give a whole number":                   s3Bucket("a", "gid", "4294967295"),
		"attribute fileMode: give an octal mode":               s3Bucket("a", "fileMode", "493"),
		"attribute dirCacheTime: give a duration":              s3Bucket("a", "dirCacheTime", "-1s"),
		"attribute readCache: 1Ki is out of bounds":            s3Bucket("a", "readCache", "1024"),
		"attribute readCache: 11Gi is out of bounds":           inline(s3Bucket("a", "readCache", "11Gi")),
		`attribute "readCache" is not allowed`:                 with(bucket("a"), "readCache", "1Gi"),
		"attribute provider: give one of: AWS":                 s3Bucket("a", "provider", "dropbox"),
		"endpoint: is missing; the provider Minio needs one":   s3Bucket("a", "provider", "minio", "endpoint", ""),
		"https://s3.us-east-1.amazonaws.com is not allowed in": inline(s3Bucket("a", "endpoint", "")),
		"https://storage.googleapis.com is not allowed in":     inline(s3Bucket("a", "endpoint", "", "provider", "gcs")),
		"stsEndpoint: https://sts.test is not allowed in":      inline(s3Bucket("a", "stsEndpoint", "https://sts.test")),
		"a Secret that has it or AWS_ACCESS_KEY_ID":            withSecret(s3Bucket("a"), nil),
		"different values for accessKeyID and key_id":          withSecret(s3Bucket("a"), stringMap{"accessKeyID": "a", "key_id": "b"}),
		`no token for the audience "sts.amazonaws.com"`:        s3Bucket("a", "role", "arn:aws:iam::1:role/a"),
		"attribute path: has a .. in it":                       persistent("a", stringMap{"profile": "webdav", "endpoint": store, "path": "a/../.."}),
		"the key accountKey is missing":                        persistent("a", stringMap{"profile": "azure-blob", "account": "abc", "container": "c"}),
	} {
		r.fails(r.publish(q), codes.InvalidArgument, cause)
	}
	r.isEmpty()
}

func TestAzuresOwnContainersAreTheOnlyNamesWithADollar(t *testing.T) {
	r := newRig(t, "")
	container := func(pod, name string) request {
		return persistent(pod, stringMap{"profile": "azure-blob", "account": "abc", "container": name, "anonymous": "true"})
	}
	r.has(r.published(container("a", "$web")).Spec.GetProgram().Argv, "mount store:$web/ ")
	r.has(r.published(container("b", "az://$logs/")).Spec.GetProgram().Argv, "mount store:$logs/ ")
	for _, q := range []request{container("c", "$website"), container("c", "$(MOUNTWARDEN_SECRETS)"), s3Bucket("c", "bucket", "$web")} {
		r.fails(r.publish(q), codes.InvalidArgument, "give the bucket's name alone")
	}
}

func TestADaemonGetsAndRotatesOnlyTheSecretsThatItsVolumeNeeds(t *testing.T) {
	r := newRig(t, "")
	const tokens = "@serviceAccount.tokens"
	for files, q := range map[string]request{
		"accessKeyID secretAccessKey": withSecret(s3Bucket("keys"), stringMap{"AWS_ACCESS_KEY_ID": "old", "AWS_SECRET_ACCESS_KEY": "old"}),
		"token":                       s3Bucket("role", "role", "arn:aws:iam::1:role/a"),
		"":                            s3Bucket("public", "anonymous", "yes"),
		"sasToken":                    withSecret(persistent("sas", stringMap{"profile": "azure-blob", "account": "abc", "container": "c"}), stringMap{"sasToken": "old"}),
	} {
		unit := r.published(with(q, tokens, `{"sts.amazonaws.com": {"token": "old"}}`))
		for key := range q.Secrets {
			q.Secrets[key] = "new"
		}
		r.ok(r.publish(with(q, tokens, `{"sts.amazonaws.com": {"token": "new"}}`)))
		want := stringMap{}
		for name := range strings.FieldsSeq(files) {
			want[name] = "new"
		}
		if got := r.agent.Secrets(unit.Name); !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestAProfileChangesOnlyWhatItNamesOfItsBase(t *testing.T) {
	r := newRig(t, "  own: {extends: rclone, grace: 1m, env: {RCLONE_VFS_WRITE_BACK: 9s, GOMEMLIMIT: ''}}")
	unit := r.published(persistent("a", stringMap{"profile": "own", "uid": "7"}))
	env := unit.Spec.GetProgram().Env
	r.equal([3]string{env["RCLONE_VFS_WRITE_BACK"], env["GOMEMLIMIT"], env["RCLONE_UID"]}, [3]string{"9s", "", "7"})
	r.equal(unit.Spec.Stop.Grace.Seconds, int64(60))
	for text, cause := range map[string]string{
		"extends: s3":                                     `no base "s3"`,
		"extends: rclone, colour: red":                    `unknown key "colour"`,
		"extends: rclone, mountOptions: {size: size}":     `mountOptions.size: the profile has no attribute "size"`,
		"extends: rclone, claims: {delete: [rm]}":         "claims.attribute: name the attribute",
		"extends: rclone, secrets: {a: {unless: [none]}}": "secrets.a: unless must list",
		"extends: rclone, keepOpenFiles: sometimes":       "or the longest pause",

		`extends: rclone, claims: {attribute: uid, delete: ["{{.uid}}"]}`: "may not choose the program",
	} {
		if _, err := config.Parse([]byte("profiles: {p: {" + text + "}}")); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want %q", text, err, cause)
		}
	}
}

func TestOpenFilesAreKeptAsTheVolumeOrItsProfileSaysIfTheAgentCan(t *testing.T) {
	r := newRig(t, "sidecars: true")
	agentCan := func(can bool) {
		r.wrap("Info", func(reply any, proceed func() error) error {
			defer func() { reply.(*pb.InfoResponse).CanKeepOpenFiles = can }()
			return proceed()
		})
	}
	pause := func(q request) string {
		defer r.unpublish(q)
		if restart := r.published(q).Spec.Restart; restart != nil {
			return restart.KeepOpenFiles.AsDuration().String()
		}
		return "off"
	}
	agentCan(true)
	r.equal(pause(bucket("a")), "off")
	r.equal(pause(with(bucket("a"), "keepOpenFiles", "true")), "30s")
	for value, want := range (stringMap{"": "30s", "True\n": "30s", "false": "off", "0s": "off", "2m": "2m0s", "45": "45s"}) {
		r.equal(pause(s3Bucket("a", "keepOpenFiles", value)), want)
	}
	r.fails(r.publish(s3Bucket("a", "keepOpenFiles", "25h")), codes.InvalidArgument, "attribute keepOpenFiles: give")
	sidecar := persistent("a", stringMap{"sidecar": "fuse", "keepOpenFiles": "true"})
	r.fails(r.publish(sidecar), codes.InvalidArgument, "a sidecar's daemon cannot keep open files")

	agentCan(false)
	r.equal(pause(s3Bucket("a")), "off")
	r.equal(pause(s3Bucket("a", "keepOpenFiles", "false")), "off")
	r.fails(r.publish(s3Bucket("a", "keepOpenFiles", "true")), codes.InvalidArgument, "agent cannot keep open files")
}
