// Tests that a cache belongs to its volume and destination, and that the caches of release 0.1.0 are found.

package driver

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const ownProfile = "  own: {program: daemon, args: ['{{.to}}'], cache: kept, flush: [sync], memory: {default: 8Mi}, attributes: {to: {pattern: .+}}}"

func inGroup(q request, gid string) request {
	q.VolumeCapability.GetMount().VolumeMountGroup = gid
	return q
}

// cacheOf publishes a volume, returns its cache's spec, and unpublishes it.
func (r *rig) cacheOf(q request) *pb.Cache {
	r.Helper()
	cache := r.published(q).Spec.GetProgram().Cache
	r.ok(r.unpublish(q))
	return cache
}

func TestACacheFollowsItsVolumeAndDestinationAlone(t *testing.T) {
	r := newRig(t, ownProfile)
	id, own := r.cacheOf(bucket("a")).Id, r.cacheOf(persistent("a", stringMap{"profile": "own", "to": "there"})).Id
	// These IDs are stored on nodes, so they must not change.
	r.equal(id, "volume-d662b1c4fa007df75252760008ac4f75")
	r.equal(own, "volume-9fd9fe9de7529dc666433b3f8546e440")
	for _, same := range []request{
		with(bucket("b"), "memory", "256Mi", "cacheSize", "1Gi", "directoryMarkers", "true", "region", "eu-west-1", "chargeToPod", "true"),
		with(inGroup(bucket("c"), "2000"), "@serviceAccount.name", "other"),
		with(bucket("d"), "endpoint", store+"/", "prefix", "/", "bucket", "s3://photos"),
	} {
		r.equal(r.cacheOf(same).Id, id)
	}
	otherVolume := bucket("e")
	otherVolume.VolumeId = "videos"
	for _, other := range []request{
		otherVolume, with(bucket("f"), "@pod.namespace", "green"), with(bucket("g"), "prefix", "in"),
		with(bucket("h"), "bucket", "videos"), with(bucket("i"), "endpoint", store+"1"),
	} {
		r.equal(r.cacheOf(other).Id == id, false)
	}

	r.rerunWith(shipped("  own: {program: next, args: [-v, '{{.to}}'], cache: kept, flush: [sync], memory: {default: 16Mi}, " +
		"attributes: {to: {pattern: .+}, depth: {max: 9, optional: true}}}"))
	r.equal(r.cacheOf(persistent("a", stringMap{"profile": "own", "to": "there"})).Id, own)
	r.equal(r.cacheOf(persistent("a", stringMap{"profile": "own", "to": "elsewhere"})).Id == own, false)
}

// The names are those that release 0.1.0 gave to the same requests.
func TestTheUnitsAndCachesOfTheReleaseAreFound(t *testing.T) {
	r := newRig(t, ownProfile)
	finds := func(name string, q request) {
		t.Helper()
		r.equal(slices.Contains(r.cacheOf(q).FormerUnits, name), true)
	}
	finds("rclone-s3-348f3002d5afee6369b16e51f80b417c", bucket("a"))
	finds("rclone-s3-efac94408db7a5b61274443d846f2c61", with(inGroup(bucket("b"), "2000"),
		"prefix", "in/here", "memory", "256Mi", "endpoint", store+"/", "directoryMarkers", "true", "chargeToPod", "true"))
	finds("own-d5c19e7da75c93e9d8301ba7ded88e04", persistent("c", stringMap{"profile": "own", "to": "there"}))
	// That release rounded this size down.
	finds("rclone-s3-a8ef3e8bdc27bbc2b8cabfed67ad6e51", with(bucket("d"), "memory", "100.1Mi"))
	for name, attributes := range map[string]stringMap{
		"mount-891cff609724256da68d2b1cfabccb3f":     {"localDevice": "/dev/disk"},
		"mount-fd28873ae01907841ed12090619ae3ab":     {"nfs": "server:/tank"},
		"local-2599493416335c3204c2496eabff7da8":     {"localPath": "/data"},
		"directory-78849885baf714cf8310017377a56be2": {"nodeDirectory": "scratch"},
	} {
		r.equal(r.published(persistent(name, attributes)).Name, name)
	}

	// An operator's own args, with the shipped env.
	settings := shipped("")
	profile := settings.Profiles["rclone-s3"]
	profile.CABundle, profile.Args = "made-up", profile.Args[:4]
	settings.Profiles["rclone-s3"] = profile
	r.rerunWith(settings)
	finds("rclone-s3-0f2e839e82c660c135beca6b690d4fa6", bucket("h"))
}

func TestAPodJoinsADaemonThatAnOlderAgentStarted(t *testing.T) {
	r := newRig(t, "")
	unit := r.published(bucket("a"))
	must(r.agent.Client.Stop(t.Context(), &pb.StopRequest{Name: unit.Name}))
	unit.Spec.GetProgram().ReportArgv = nil
	must(r.agent.Client.Start(t.Context(), &pb.StartRequest{Name: unit.Name, Spec: unit.Spec, Binds: unit.Binds}))
	r.equal(len(r.published(bucket("b")).Binds), 2)
}

func TestAProfileSetsItsStartTimeoutItsReportAndItsCacheSize(t *testing.T) {
	r := newRig(t, `  slow: {program: daemon, memory: {default: 8Mi}, startTimeout: 10m, attributes: {cacheSize: {pattern: big}}}
inlineEndpoints: ["`+store+`"]`)
	r.equal(r.published(persistent("a", stringMap{"profile": "slow", "cacheSize": "big"})).Spec.StartTimeout.AsDuration(), 10*time.Minute)
	program := r.published(with(bucket("b"), "cacheSize", "20Gi")).Spec.GetProgram()
	r.has(append(program.Argv, program.ReportArgv...), "--vfs-cache-max-size=2048M", "rclone-helper report $(MOUNTWARDEN_CACHE)")
	r.equal(program.Cache.GetSizeBytes(), uint64(20<<30))
	r.equal(r.cacheOf(with(bucket("c"), "profile", "s3fs")).GetSizeBytes(), uint64(10<<30))
	r.fails(r.publish(inline(with(bucket("d"), "cacheSize", "20Gi"))), codes.InvalidArgument, "cacheSize: 20Gi is out of bounds; give 64Mi to 10Gi")
}

func TestAVolumesConditionShowsWhatOnlyItsNodeHolds(t *testing.T) {
	r := newRig(t, "")
	q := bucket("a")
	r.published(q)
	shows := func(text string, uploads *pb.Uploads, cache *pb.CacheUsage) {
		t.Helper()
		r.listAs(func(unit *pb.Unit) { unit.Uploads, unit.Cache = uploads, cache })
		condition := must(r.node.NodeGetVolumeStats(t.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: q.VolumeId, VolumePath: q.TargetPath})).VolumeCondition
		r.has([]string{fmt.Sprint(condition.Abnormal, " ", condition.Message)}, text)
	}
	shows("false the mount answers; uploads pending: 2, with 10 bytes", &pb.Uploads{PendingFiles: 2, PendingBytes: 10, WaitingSeconds: 3}, nil)
	shows("true an upload has been waiting for 10m0s", &pb.Uploads{PendingFiles: 2, WaitingSeconds: 600}, nil)
	shows("true files set aside on the node and not uploaded: 3", nil, &pb.CacheUsage{SetAsideFiles: 3})
	shows("true the cache of 1Gi is full", nil, &pb.CacheUsage{UsedBytes: 1 << 30, SizeBytes: new(uint64(1 << 30))})
}

func TestAPodJoinsANodeDirectoryWhoseSizeTheReleaseRoundedDown(t *testing.T) {
	r := newRig(t, "")
	r.published(persistent("old", stringMap{"nodeDirectory": "scratch", "size": "1153433"}))
	r.equal(len(r.published(persistent("new", stringMap{"nodeDirectory": "scratch", "size": "1.1Mi"})).Binds), 2)
}
