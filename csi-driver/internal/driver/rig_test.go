// The test rig: the fake agent, a running driver with the shipped profiles, and kubelet's calls.

package driver

import (
	"archive/tar"
	"bytes"
	"context"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	mountwarden "mountwarden.invalid/api"
	"mountwarden.invalid/api/fake"
	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
)

// Nothing connects to this endpoint, because the fake runs no daemon.
const store = "http://127.0.0.1:9000"

type stringMap = map[string]string

type rig struct {
	*testing.T
	agent   *fake.Agent
	options Options
	driver  *Driver
	node    csi.NodeClient
	stop    func()

	agentIsDown atomic.Bool
	// If set, this wraps each unary call to the agent. It makes the call by calling proceed.
	around atomic.Pointer[func(method string, reply any, proceed func() error) error]
	// The events of the agent's Watch, which the fake does not implement. nil ends the stream.
	changes chan *pb.WatchResponse
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// shipped returns the shipped profiles plus extra YAML. Lines that begin with two spaces add profiles.
func shipped(settings string) *config.Config {
	text := "profiles:\n"
	for _, file := range must(filepath.Glob("../../../images/chart/profiles/*.yaml")) {
		profile := strings.ReplaceAll("\n"+string(must(os.ReadFile(file))), "\n", "\n    ")
		text += "  " + strings.TrimSuffix(filepath.Base(file), ".yaml") + ":" + profile + "\n"
	}
	return must(config.Parse([]byte(text + settings)))
}

func newRig(t *testing.T, settings string) *rig {
	r := newStoppedRig(t, settings)
	r.run()
	r.waitUntil("the registration socket", r.offersRegistration)
	return r
}

func newStoppedRig(t *testing.T, settings string) *rig {
	r := &rig{T: t, agent: fake.New(t, fake.Options{MemoryBudget: 1 << 30}), changes: make(chan *pb.WatchResponse)}
	client := must(mountwarden.Dial(r.agent.Socket, grpc.WithChainUnaryInterceptor(r.intercept)))
	t.Cleanup(func() { client.Close() })
	folder := func() string {
		// t.TempDir may be too long for a socket's path.
		folder := must(os.MkdirTemp("", "csi"))
		t.Cleanup(func() { os.RemoveAll(folder) })
		return folder
	}
	client.AgentServiceClient = watchable{client.AgentServiceClient, r.changes}
	r.options = Options{
		Agent:             client,
		Config:            shipped(settings),
		Node:              "node-1",
		ClusterResolvConf: "nameserver 127.0.0.53\n",
		BootID:            "first",
		RuntimeDir:        folder(), PluginDir: folder(), RegistryDir: folder(),
		HostPluginDir: "/k/plugins/csi.mountwarden",
	}
	for _, name := range []string{"rclone", "s3fs", "sshfs", "mount-s3"} {
		r.packRuntime(name, name)
	}
	return r
}

func (r *rig) packRuntime(name, content string) {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	text := bytes.Repeat([]byte(content), 128<<10)
	r.ok(archive.WriteHeader(&tar.Header{Name: "daemon", Size: int64(len(text))}))
	must(archive.Write(text))
	r.ok(archive.Close())
	r.ok(os.WriteFile(filepath.Join(r.options.RuntimeDir, name+".tar"), data.Bytes(), 0o644))
}

func (r *rig) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if r.agentIsDown.Load() {
		return status.Error(codes.Unavailable, "cannot reach mountwarden")
	}
	proceed := func() error { return invoke(ctx, method, request, reply, conn, options...) }
	if around := r.around.Load(); around != nil {
		return (*around)(filepath.Base(method), reply, proceed)
	}
	return proceed()
}

func (r *rig) wrap(method string, around func(reply any, proceed func() error) error) {
	r.around.Store(new(func(called string, reply any, proceed func() error) error {
		if called == method {
			return around(reply, proceed)
		}
		return proceed()
	}))
}

type watchable struct {
	pb.AgentServiceClient
	changes chan *pb.WatchResponse
}

func (w watchable) Watch(ctx context.Context, _ *pb.WatchRequest, _ ...grpc.CallOption) (pb.AgentService_WatchClient, error) {
	return watch{ctx: ctx, changes: w.changes}, nil
}

type watch struct {
	grpc.ClientStream
	ctx     context.Context
	changes chan *pb.WatchResponse
}

func (w watch) Recv() (*pb.WatchResponse, error) {
	select {
	case change := <-w.changes:
		if change != nil {
			return change, nil
		}
	case <-w.ctx.Done():
	}
	return nil, status.Error(codes.Unavailable, "lost mountwarden")
}

// run restarts the driver. The new driver keeps only the old one's folders.
func (r *rig) run() {
	if r.stop != nil {
		r.stop()
	}
	ctx, cancel := context.WithCancel(context.Background())
	driver, ended := New(r.options), make(chan error)
	go func() { ended <- driver.Run(ctx) }()
	r.driver, r.stop = driver, sync.OnceFunc(func() {
		cancel()
		r.ok(<-ended)
	})
	r.Cleanup(r.stop)
	socket := filepath.Join(r.options.PluginDir, pluginSocket)
	r.waitUntil("the CSI socket", func() bool { return exists(socket) })
	r.node = csi.NewNodeClient(r.dial(socket))
}

func (r *rig) rerunWith(settings *config.Config) {
	r.stop()
	r.options.Config = settings
	r.run()
	r.waitUntil("the registration socket", r.offersRegistration)
}

func (r *rig) dial(socket string) *grpc.ClientConn {
	conn := must(grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true))))
	r.Cleanup(func() { conn.Close() })
	return conn
}

func exists(file string) bool {
	_, err := os.Stat(file)
	return err == nil
}

func (r *rig) offersRegistration() bool {
	return exists(filepath.Join(r.options.RegistryDir, registrySocket))
}

func (r *rig) waitUntil(what string, condition func() bool) {
	r.Helper()
	for deadline := time.Now().Add(20 * time.Second); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) fails(err error, code codes.Code, text string) {
	r.Helper()
	if status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), text) {
		r.Errorf("got %v, want %v with %q", err, code, text)
	}
}

func (r *rig) equal(got, want any) {
	r.Helper()
	if got != want {
		r.Errorf("got %v, want %v", got, want)
	}
}

func (r *rig) has(text []string, wanted ...string) {
	r.Helper()
	for _, want := range wanted {
		if !strings.Contains(strings.Join(text, " "), want) {
			r.Errorf("%q lacks %q", text, want)
		}
	}
}

type request = *csi.NodePublishVolumeRequest

// persistent is what kubelet sends for the PersistentVolume photos, in a pod of the namespace blue.
func persistent(pod string, attributes stringMap) request {
	q := &csi.NodePublishVolumeRequest{
		VolumeId:   "photos",
		TargetPath: "/var/lib/kubelet/pods/uid-" + pod + "/volumes/kubernetes.io~csi/photos/mount",
		VolumeCapability: &csi.VolumeCapability{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
		},
		VolumeContext: maps.Clone(attributes),
		Secrets:       stringMap{"accessKeyID": "made-up-id", "secretAccessKey": "made-up-key"},
	}
	return with(q, "@pod.name", pod, "@pod.uid", "uid-"+pod, "@pod.namespace", "blue", "@serviceAccount.name", "default", "@ephemeral", "false")
}

func bucket(pod string) request {
	return persistent(pod, stringMap{"profile": "rclone-s3", "bucket": "photos", "endpoint": store})
}

// with sets attributes. An @ stands for kubelet's key prefix.
func with(q request, pairs ...string) request {
	for i := 0; i < len(pairs); i += 2 {
		q.VolumeContext[strings.Replace(pairs[i], "@", "csi.storage.k8s.io/", 1)] = pairs[i+1]
	}
	return q
}

func inline(q request) request {
	q.VolumeId = "csi-" + q.VolumeContext["csi.storage.k8s.io/pod.uid"]
	return with(q, "@ephemeral", "true")
}

func (r *rig) publish(q request) error {
	_, err := r.node.NodePublishVolume(r.Context(), q)
	return err
}

func (r *rig) unpublish(q request) error {
	_, err := r.node.NodeUnpublishVolume(r.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: q.VolumeId, TargetPath: q.TargetPath})
	return err
}

// published publishes a volume, and returns the unit that is bound at its target.
func (r *rig) published(q request) *pb.Unit {
	r.Helper()
	r.ok(r.publish(q))
	for _, unit := range r.agent.Units() {
		for _, bind := range unit.Binds {
			if bind.Target == q.TargetPath {
				return unit
			}
		}
	}
	r.Fatalf("no unit has %s", q.TargetPath)
	return nil
}

func (r *rig) isEmpty() {
	r.Helper()
	if units, files := r.agent.Units(), must(os.ReadDir(r.options.PluginDir)); len(units) > 0 || len(files) > 1 {
		r.Errorf("left behind: %v %v", units, files)
	}
}
