// Tests of the driver's log and metrics.

package driver

import (
	"errors"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// captureLog returns a function that reads all that has been logged.
func captureLog(t *testing.T) func() string {
	file := must(os.Create(filepath.Join(t.TempDir(), "log")))
	log.SetOutput(file)
	t.Cleanup(func() { log.SetOutput(os.Stderr); file.Close() })
	return func() string { return string(must(os.ReadFile(file.Name()))) }
}

func TestAHealthyInstallWarnsOfNothingARepublishIsSilentAndAnOOMKillIsAWarning(t *testing.T) {
	logged := captureLog(t)
	r := newStoppedRig(t, "")
	api := r.withAPI()
	api.annotate("256Mi")
	r.options.ClaimAnnotations = true
	r.agentIsDown.Store(true)
	r.run()
	r.waitUntil("the wait to be logged", func() bool { return strings.Contains(logged(), "waiting for the agent") })
	r.agentIsDown.Store(false)
	r.waitUntil("the registration socket", r.offersRegistration)
	r.register(true)
	unit := r.published(bucket("a"))
	// The agent's pod is replaced.
	r.changes <- nil
	r.changes <- &pb.WatchResponse{}
	r.equal(strings.Count(logged(), " INFO "), strings.Count(logged(), "\n"))

	for _, isDown := range []bool{false, true} {
		api.setDown(isDown)
		before := logged()
		r.published(bucket("a"))
		r.published(bucket("a"))
		r.equal(strings.Count(logged()[len(before):], "\n"), map[bool]int{true: 1}[isDown])
	}

	unit.LastEnding = &pb.Ending{Reason: pb.Reason_REASON_OOM, Time: timestamppb.Now()}
	r.tell(api, pb.EventKind_EVENT_KIND_ENDED, unit)
	r.has([]string{logged()}, "WARN the daemon ran out of memory (OOM) with a limit of 256Mi", "volume=photos namespace=blue unit=")
}

func TestAWaitBecomesOneWarningIfItLasts(t *testing.T) {
	logged := captureLog(t)
	synctest.Test(t, func(t *testing.T) {
		end := time.Now().Add(3 * patience)
		retry(t.Context(), "waiting", time.Second, func() error {
			if time.Now().Before(end) {
				return errors.New("down")
			}
			return nil
		})
	})
	r := &rig{T: t}
	r.equal([2]int{strings.Count(logged(), "INFO waiting"), strings.Count(logged(), "WARN waiting")}, [2]int{1, 1})
}

func TestCallsAreCountedByMethodAndCode(t *testing.T) {
	r := newRig(t, "")
	r.published(bucket("a"))
	r.published(bucket("a"))
	r.fails(r.publish(with(bucket("b"), "profile", "unknown")), codes.InvalidArgument, "unknown")
	reply := httptest.NewRecorder()
	r.driver.Metrics().ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	count := `csi_plugin_operations_seconds_count{driver_name="csi.mountwarden",grpc_status_code=`
	r.has([]string{reply.Body.String()},
		count+`"OK",method_name="/csi.v1.Node/NodePublishVolume"} 2`,
		count+`"InvalidArgument",method_name="/csi.v1.Node/NodePublishVolume"} 1`)
}
