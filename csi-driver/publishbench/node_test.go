//go:build guest

// The driver and the agent, called as kubelet would call them.

package publishbench

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const kubeletDir, configFile = "/var/lib/kubelet", "/payload/config.yaml"

var publishParts = []string{
	"the driver plans, and the agent admits the unit",
	"the agent makes the record, cache and cgroup, and forks",
	"the daemon enters its runtime and starts, until its first request",
	"it mounts, and the agent checks and binds the mount",
	"the answer returns through the driver",
}

type node struct {
	store  *store
	agent  *mountwarden.Client
	driver csi.NodeClient
}

func startNode(store *store) node {
	check(os.MkdirAll(kubeletDir, 0o755))
	check(exec.Command("mountwarden", "serve").Start())
	check(exec.Command("mountwarden-csi", "--node=guest", "--config="+configFile, "--runtime-dir=/payload",
		"--plugin-dir="+kubeletDir, "--registry-dir="+kubeletDir).Start())
	await("the driver", func() bool {
		_, err := os.Stat(kubeletDir + "/" + volume.DriverName + "-reg.sock")
		return err == nil
	})
	driver := must(grpc.NewClient("unix://"+kubeletDir+"/csi.sock", grpc.WithTransportCredentials(insecure.NewCredentials())))
	return node{store, must(mountwarden.Dial(mountwarden.DefaultSocket)), csi.NewNodeClient(driver)}
}

func (n node) request(profile string) *csi.NodePublishVolumeRequest {
	attributes := map[string]string{"profile": profile, "endpoint": n.store.endpoint, "bucket": bucket}
	for key, value := range map[string]string{"ephemeral": "false", "pod.namespace": "bench", "pod.name": "bench", "pod.uid": "bench"} {
		attributes[source.KubernetesPrefix+key] = value
	}
	return &csi.NodePublishVolumeRequest{
		VolumeId: profile, TargetPath: kubeletDir + "/mount", VolumeContext: attributes, Secrets: keys,
		VolumeCapability: &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}},
	}
}

// program returns what the driver has the agent run. The agent itself does not tell a unit's variables.
func (n node) program(profile string) *pb.Program {
	planner := volume.NewPlanner(must(config.Load(configFile)), "guest", "")
	return must(planner.Plan(must(volume.Parse(n.request(profile))), nil)).Spec.GetProgram()
}

// publish times a volume that has no daemon yet, and unpublishes it.
func (n node) publish(profile string) timeline {
	ctx, request := context.Background(), n.request(profile)
	called := time.Now()
	must(n.driver.NodePublishVolume(ctx, request))
	answered := time.Now()

	unit := must(n.agent.List(ctx, &pb.ListRequest{})).Units[0]
	forked := forkTime(unit.Usage.Pids[0])
	must(n.driver.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: request.VolumeId, TargetPath: request.TargetPath}))
	return timeline{called, unit.Created.AsTime(), forked, n.store.firstRequest(), unit.Since.AsTime(), answered}
}

// forkTime is right to within half a tick, because the kernel rounds it down.
func forkTime(pid uint32) time.Time {
	const tick, startTimeField = 10 * time.Millisecond, 21
	stat := strings.Fields(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)))))
	var uptime unix.Timespec
	check(unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime))
	boot := time.Now().Add(-time.Duration(uptime.Nano()))
	return boot.Add(time.Duration(must(strconv.Atoi(stat[startTimeField])))*tick + tick/2)
}
