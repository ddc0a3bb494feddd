// The example driver's unit tests, which show the fake in use.

package example

import (
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/api/fake"
	pb "mountwarden.invalid/api/mountwardenv1"
)

const first, second = "/var/lib/kubelet/pods/1/mount", "/var/lib/kubelet/pods/2/mount"

var photos = Volume{ID: "pv-1", Endpoint: "http://localhost", Bucket: "photos", Namespace: "a", Key: "id:old"}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// install replaces Driver.Install, which needs the driver's image. The fake runs nothing, so any program will
// do.
func install(t *testing.T, agent *fake.Agent) {
	root := t.TempDir()
	must(t, os.WriteFile(filepath.Join(root, "s3fs"), []byte("#!\n"), 0o755))
	_, err := agent.Client.ImportProgram(t.Context(), "s3fs", mountwarden.Contents{Root: root, Programs: []string{"/s3fs"}})
	must(t, err)
}

func newDriver(t *testing.T) (*Driver, *fake.Agent) {
	agent := fake.New(t, fake.Options{})
	install(t, agent)
	return &Driver{Agent: agent.Client}, agent
}

func TestPublishCanBeRetried(t *testing.T) {
	agent := fake.New(t, fake.Options{})
	install(t, agent)
	driver := &Driver{Agent: agent.Client}

	agent.FailNext("Start", status.Error(codes.Internal, "s3fs exited with 1"))
	if err := driver.Publish(t.Context(), photos, first, false); status.Code(err) != codes.Internal {
		t.Fatalf("got %v, want the agent's error", err)
	}
	must(t, driver.Publish(t.Context(), photos, first, false))
	if units := agent.Units(); len(units) != 1 || len(units[0].Binds) != 1 {
		t.Fatalf("got %v, want one unit with one bind", units)
	}
}

func TestOnlyPodsOfOneIdentityShareADaemon(t *testing.T) {
	driver, agent := newDriver(t)
	stranger := photos
	stranger.Namespace = "b"
	must(t, driver.Publish(t.Context(), photos, first, false))
	must(t, driver.Publish(t.Context(), photos, second, true))
	must(t, driver.Publish(t.Context(), stranger, "/var/lib/kubelet/pods/3/mount", false))
	if units := agent.Units(); len(units) != 2 {
		t.Fatalf("got %v, want two units", units)
	}
}

func TestRotationKeepsTheUnit(t *testing.T) {
	driver, agent := newDriver(t)
	must(t, driver.Publish(t.Context(), photos, first, false))
	rotated := photos
	rotated.Key = "id:new"
	must(t, driver.Publish(t.Context(), rotated, first, false))
	if key := agent.Secrets(unitName(photos))["passwd"]; key != "id:old" {
		t.Fatalf("a start changed the key to %q", key)
	}
	must(t, driver.Rotate(t.Context(), rotated))
	if key := agent.Secrets(unitName(photos))["passwd"]; key != "id:new" {
		t.Fatalf("the key is %q after its rotation", key)
	}
}

func TestStatsFollowTheMount(t *testing.T) {
	driver, agent := newDriver(t)
	must(t, driver.Publish(t.Context(), photos, first, false))
	agent.SetStats(unitName(photos), &pb.StatsResponse{UsedBytes: 7})
	if _, err := driver.Stats(t.Context(), photos.ID, second); status.Code(err) != codes.NotFound {
		t.Errorf("at another target: %v", err)
	}
	agent.Crash(unitName(photos))
	if _, err := driver.Stats(t.Context(), photos.ID, first); status.Code(err) != codes.Unavailable {
		t.Errorf("after a crash: %v", err)
	}
	agent.Recover(unitName(photos))
	if stats, err := driver.Stats(t.Context(), photos.ID, first); stats.GetUsedBytes() != 7 {
		t.Errorf("after the restart: %v, %v", stats, err)
	}
}

func TestReconcileUnpublishesOnlyWhatIsForgotten(t *testing.T) {
	driver, agent := newDriver(t)
	must(t, driver.Publish(t.Context(), photos, first, false))
	must(t, driver.Publish(t.Context(), photos, second, false))
	must(t, driver.Reconcile(t.Context(), func(target string) bool { return target == second }))
	if binds := agent.Units()[0].Binds; len(binds) != 1 || binds[0].Target != second {
		t.Fatalf("got %v, want only %s", binds, second)
	}
	must(t, driver.Reconcile(t.Context(), func(string) bool { return false }))
	if units := agent.Units(); len(units) != 0 {
		t.Fatalf("%v is left", units)
	}
}
