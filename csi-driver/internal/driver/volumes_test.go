// Tests of each kind of volume: what the driver asks of the agent, and what it rejects first.

package driver

import (
	"encoding/pem"
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func sshfs(pod string) request {
	q := persistent(pod, stringMap{"profile": "sshfs", "endpoint": "ssh://127.0.0.1:2222", "user": "me", "path": "/srv"})
	q.Secrets = stringMap{"privateKey": "made-up-key\n", "knownHosts": "made-up-host\n"}
	return q
}

func withOptions(q request, options ...string) request {
	q.VolumeCapability.GetMount().MountFlags = options
	return q
}

func TestShippedProfilesFollowTheVolume(t *testing.T) {
	r := newRig(t, "")
	unit := r.published(with(bucket("a"), "memory", "256Mi", "prefix", "in/here", "endpoint", store+"/"))
	rclone := unit.Spec.GetProgram()
	r.has(rclone.Argv, "rclone-helper mount store:photos/in/here $(MOUNTWARDEN_TARGET) --allow-other --umask=000", "--transfers=32")
	r.equal(fmt.Sprint(unit.Resources.GetMemoryLimitBytes()>>20, " ", rclone.Env["GOMEMLIMIT"], " ", rclone.Cache.Disposable), "256 128MiB false")
	r.equal(rclone.Env["RCLONE_CONFIG_STORE_ENDPOINT"]+" "+rclone.Env["AWS_EC2_METADATA_DISABLED"], store+" true")

	s3fs := r.published(with(bucket("b"), "profile", "s3fs")).Spec.GetProgram()
	r.has(s3fs.Argv, "s3fs photos $(MOUNTWARDEN_TARGET) -f -ourl="+store+",")
	r.equal(fmt.Sprint(s3fs.SecretEnv, s3fs.Cache.Disposable), "map[AWS_ACCESS_KEY_ID:accessKeyID AWS_SECRET_ACCESS_KEY:secretAccessKey] true")

	unit = r.published(sshfs("c"))
	r.has(unit.Spec.GetProgram().Argv, "sshfs me@127.0.0.1:/srv ", "-oport=2222", "StrictHostKeyChecking=yes", "IdentitiesOnly=yes")
	r.equal(r.agent.Secrets(unit.Name)["privateKey"], "made-up-key\n")
	r.equal(strings.Contains(fmt.Sprint(r.agent.Units()), "made-up"), false)
}

func TestEachFSGroupGetsADaemonThatShowsIt(t *testing.T) {
	r := newRig(t, "")
	for _, group := range []string{"2000", "3000"} {
		for _, q := range []request{bucket("a" + group), with(bucket("b"+group), "profile", "s3fs"), sshfs("c" + group)} {
			q.VolumeCapability.GetMount().VolumeMountGroup = group
			r.has(r.published(q).Spec.GetProgram().Argv, "gid="+group)
		}
	}
}

func TestAProfileBringsItsResolverItsCAAndItsLimits(t *testing.T) {
	r := newRig(t, "  own: {runtime: s3fs, program: daemon, resolvConf: nameserver 127.0.0.2, memory: {default: 8Mi}, cpu: {request: 50m, limit: 1.5}}")
	r.equal(r.published(bucket("plain")).Spec.GetProgram().ResolvConf, "")
	unit := r.published(persistent("own", stringMap{"profile": "own"}))
	r.equal(fmt.Sprint(unit.Spec.GetProgram().ResolvConf, " ", unit.Resources.GetCpuRequestMillis(), unit.Resources.GetCpuLimitMillis()), "nameserver 127.0.0.2 50 1500")

	server := httptest.NewTLSServer(nil)
	server.Close()
	authority := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	settings := shipped("")
	for name, profile := range settings.Profiles {
		profile.ClusterDNS, profile.CABundle = true, authority
		settings.Profiles[name] = profile
	}
	r.rerunWith(settings)
	for profile, variable := range (stringMap{"rclone-s3": "SSL_CERT_FILE", "s3fs": "CURL_CA_BUNDLE"}) {
		r.published(with(bucket(profile), "profile", profile))
		unit := r.published(with(bucket(profile), "profile", profile))
		r.equal(unit.Spec.GetProgram().ResolvConf, "nameserver 127.0.0.53\n")
		r.equal(unit.Spec.GetProgram().Env[variable], "$(MOUNTWARDEN_SECRETS)/ca.crt")
		r.equal(r.agent.Secrets(unit.Name)["ca.crt"], authority)
	}
}

func TestAnInlineVolumeNamesOnlyAllowedEndpoints(t *testing.T) {
	r := newRig(t, "")
	r.fails(r.publish(inline(bucket("a"))), codes.InvalidArgument, "add it to inlineEndpoints")
	r.fails(r.publish(inline(sshfs("a"))), codes.InvalidArgument, "add it to inlineEndpoints")

	r.rerunWith(shipped(`inlineEndpoints: ["` + store + `", "https://*.store.test"]`))
	for _, endpoint := range []string{store + "1", "https://127.0.0.1:9000", "https://a.b.store.test", "https://a.store.test.other.test", "https://a.store.test:1", "https://a.storextest"} {
		r.fails(r.publish(inline(with(bucket("a"), "endpoint", endpoint))), codes.InvalidArgument, "inlineEndpoints")
	}
	r.isEmpty()
	r.published(inline(bucket("a")))
	r.published(inline(with(bucket("b"), "endpoint", "https://eu-1.store.test/")))
}

func TestBadVolumesAreRefusedByCauseAndLeaveNothing(t *testing.T) {
	r := newRig(t, "  lax: {program: daemon, memory: {default: 8Mi}, persistentOnly: true, attributes: {any: {pattern: '(?s).*', optional: true}, count: {min: 2, max: 20, default: 4}}}")
	changed := func(change func(request)) request {
		q := bucket("a")
		change(q)
		return q
	}
	refuses := func(text string, q request) {
		t.Helper()
		r.fails(r.publish(q), codes.InvalidArgument, text)
	}
	refuses(`unknown profile "nope"; the operator has defined: azure-blob, gcs, lax, rclone-s3, s3, s3fs, sftp, sshfs, webdav`, with(bucket("a"), "profile", "nope"))
	refuses(`attribute "program" is not allowed; besides memory and chargeToPod the profile takes: bucket, dir`, with(bucket("a"), "program", "sh"))
	refuses("attribute bucket is missing", with(bucket("a"), "bucket", ""))
	refuses("attribute bucket: give the bucket's name alone", with(bucket("a"), "bucket", "a:b"))
	refuses("attribute memory: 3Gi is out of bounds; give 32Mi to 2Gi", with(bucket("a"), "memory", "3Gi"))
	refuses("attribute memory: 1Mi is out of bounds", with(bucket("a"), "memory", "1Mi"))
	for _, size := range []string{"64m", "-1", "lots", "9999999999999999999Ti"} {
		refuses("is not a size", with(bucket("a"), "memory", size))
	}
	refuses(`attribute chargeToPod: give "true"`, with(bucket("a"), "chargeToPod", "maybe"))
	refuses("the key secretAccessKey is missing; give the volume a nodePublishSecretRef", withKey(bucket("a"), ""))
	refuses("takes no mountOptions", withOptions(bucket("a"), "allow_root"))
	for _, endpoint := range []string{store + ",ro", store + "/a,ro", "http://me@127.0.0.1", "ftp://127.0.0.1", "127.0.0.1:9000", "http://-x", store + "\nx"} {
		refuses("attribute endpoint: write it as https://HOST[:PORT] or http://HOST[:PORT]", with(bucket("a"), "endpoint", endpoint))
	}
	for _, value := range []string{"-f", "a,b", "a b", "a\nb", "$(MOUNTWARDEN_SECRETS)", "{{.x}}", `a"`, `a\`, "a/../b", ":s3", "é"} {
		refuses("attribute any: use only", persistent("a", stringMap{"profile": "lax", "any": value}))
	}
	refuses("is longer than", persistent("a", stringMap{"profile": "lax", "any": strings.Repeat("a", 1025)}))
	for _, count := range []string{"1", "21", "010", "x"} {
		refuses("attribute count: give a whole number from 2 to 20", persistent("a", stringMap{"profile": "lax", "count": count}))
	}
	refuses("profile lax: is not allowed in an inline volume", inline(persistent("a", stringMap{"profile": "lax"})))

	refuses("ID is missing", changed(func(q request) { q.VolumeId = "" }))
	refuses("not absolute", changed(func(q request) { q.TargetPath = "" }))
	refuses("volumeMode", changed(func(q request) { q.VolumeCapability = nil }))
	refuses("podInfoOnMount", changed(func(q request) { q.VolumeContext = nil }))
	refuses("fsGroup", changed(func(q request) { q.VolumeCapability.GetMount().VolumeMountGroup = "1,suid" }))
	r.fails(r.unpublish(changed(func(q request) { q.TargetPath = "" })), codes.InvalidArgument, "not absolute")

	for text, attributes := range map[string]stringMap{
		"has no source":                      {},
		"localPath and localDevice conflict": {"localPath": "/a", "localDevice": "/b"},
		"profile and nfs conflict":           {"profile": "s3fs", "nfs": "s:/a"},
		"storageNode is missing":             {"localPath": "/a", "nfs": "s:/a"},
		"storageNode needs localPath":        {"storageNode": "node-1", "nfs": "s:/a"},
		`is on the node "node-2"`:            {"storageNode": "node-2", "localPath": "/a"},
		`"memory" is not allowed`:            {"localPath": "/a", "memory": "8Mi"},
		"attribute nodeDirectory: use":       {"nodeDirectory": "../a"},
		"size: 1Gi is out of bounds":         {"nodeDirectory": "a", "size": "1Gi"},
		"is not allowed in a node director":  {"nodeDirectory": "a", "localPath": "/a"},
	} {
		refuses(text, persistent("a", attributes))
	}
	for _, name := range []string{"localPath", "localDevice", "nfs"} {
		refuses(name+" is not allowed in an inline volume", inline(persistent("a", stringMap{name: "/a"})))
	}
	refuses("takes no mountOptions", withOptions(persistent("a", stringMap{"localPath": "/a"}), "noexec"))
	r.isEmpty()
}

func source(unit *pb.Unit) string {
	if mount := unit.Spec.GetKernelMount(); mount != nil {
		return strings.TrimSpace(mount.Type + " " + mount.Source + " " + mount.Options)
	}
	if directory := unit.Spec.GetLocalDirectory(); directory != nil {
		return fmt.Sprint(directory.Path, " ", directory.RequireMountPoint)
	}
	return unit.Spec.GetProgram().Runtime
}

func TestLocalElseRemote(t *testing.T) {
	r := newRig(t, "")
	exported := func(pod, node string) request {
		return withOptions(persistent(pod, stringMap{"storageNode": node, "localPath": "/tank", "nfs": "server:/tank"}), "vers=4.2", "hard")
	}
	disk := withOptions(persistent("disk", stringMap{"localDevice": "/dev/disk"}), "noatime")
	disk.VolumeCapability.GetMount().FsType = "xfs"
	archive := persistent("archive", stringMap{"localDevice": "/dev/archive"})
	archive.VolumeCapability.AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	for want, q := range map[string]request{
		"/data false":                    persistent("directory", stringMap{"localPath": "/data"}),
		"xfs /dev/disk noatime":          disk,
		"ext4 /dev/archive ro":           archive,
		"/tank true":                     exported("here", "node-1"),
		"/tank false":                    with(exported("part", "node-1"), "requireMountPoint", "false"),
		"nfs server:/tank vers=4.2,hard": exported("there", "node-2"),
		"/objects true":                  with(bucket("store"), "storageNode", "node-1", "localPath", "/objects"),
		"rclone":                         with(bucket("client"), "storageNode", "node-2", "localPath", "/objects"),
	} {
		r.equal(source(r.published(q)), want)
	}

	r.failStarts(status.Error(codes.FailedPrecondition, "cannot open the source"))
	r.fails(r.publish(with(exported("missing", "node-1"), "localPath", "/gone")), codes.FailedPrecondition, "cannot open the source")
	r.equal(len(r.agent.Units()), 8)
}

func TestANodeDirectoryIsSharedWithinItsNamespace(t *testing.T) {
	r := newRig(t, "")
	directory := func(pod string) request {
		return inline(persistent(pod, stringMap{"nodeDirectory": "sockets", "size": "8Mi"}))
	}
	first, second := directory("first"), with(directory("second"), "@serviceAccount.name", "other", "size", "8192Ki")
	second.VolumeCapability.GetMount().VolumeMountGroup = "2000"
	unit := r.published(first)
	r.equal(source(unit), "tmpfs tmpfs size=8388608,nr_inodes=2049,mode=0777")
	r.equal(r.published(second).Name, unit.Name)
	r.fails(r.publish(with(directory("larger"), "size", "16Mi")), codes.FailedPrecondition, "in use on this node with the size 8Mi")

	for _, q := range []request{with(directory("a"), "@pod.namespace", "green"), with(directory("a"), "nodeDirectory", "other")} {
		r.equal(r.published(q).Name == unit.Name, false)
		r.ok(r.unpublish(q))
	}
	r.ok(r.unpublish(first))
	r.equal(len(r.agent.Units()), 1)
	r.ok(r.unpublish(second))
	r.isEmpty()
}

func TestASidecarsVolumeUsesItsOwnPodsEmptyDirIfTheOperatorAllows(t *testing.T) {
	sidecar := func(pod, emptyDir string) request { return persistent(pod, stringMap{"sidecar": emptyDir}) }
	r := newRig(t, "")
	r.fails(r.publish(sidecar("a", "fuse")), codes.InvalidArgument, "csi.sidecars")

	r = newRig(t, "sidecars: true")
	r.fails(r.publish(sidecar("a", "../../../uid-b")), codes.InvalidArgument, "the name of an emptyDir")
	r.fails(r.publish(with(sidecar("a", "fuse"), "profile", "s3fs")), codes.InvalidArgument, `"profile" is not allowed`)
	reader := with(sidecar("b", "fuse"), "options", "noexec")
	reader.Readonly = true
	first, second := r.published(inline(sidecar("a", "fuse"))), r.published(reader)
	r.equal(first.Spec.GetSidecar().Folder, "/var/lib/kubelet/pods/uid-a/volumes/kubernetes.io~empty-dir/fuse")
	r.equal(fmt.Sprint(first.Name == second.Name, " ", second.Spec.GetSidecar().Options), "false noexec,ro")
}
