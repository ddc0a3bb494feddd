//go:build guest

// A test volume: the driver's plan for it, and its daemon, which a test can kill and restart.

package profiletest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"go.yaml.in/yaml/v3"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/vfscache"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const fuseMagic = 0x65735546

type mount struct {
	*testing.T
	store   *store
	profile string
	// The inputs of the next start's plan.
	settings            *config.Config
	attributes, secrets stringMap
	options             []string
	fsGroup             string
	// The store's folder in rclone's cache.
	cachedRoot string

	plan *pb.StartRequest
	// The runtime's tree, and the volume's folder in it.
	root, folder string
	daemon       *exec.Cmd
	ended        chan error
	// If set, the daemon starts in it.
	cgroup *os.File
}

func shipped() *config.Config {
	text := "profiles:\n"
	for _, file := range must(filepath.Glob("../../images/chart/profiles/*.yaml")) {
		text += profileText(file)
	}
	return must(config.Parse([]byte(text)))
}

// profileText returns a profile's file as an entry of the driver's settings.
func profileText(file string) string {
	profile := strings.ReplaceAll("\n"+string(must(os.ReadFile(file))), "\n", "\n    ")
	return "  " + strings.TrimSuffix(filepath.Base(file), ".yaml") + ":" + profile + "\n"
}

func literal(text string) (template config.Template) {
	check(yaml.Unmarshal([]byte(text), &template))
	return template
}

// newVolume returns a volume that is not mounted yet. Volumes with the same store act as one volume on
// different nodes.
func newVolume(s *store, profile string) *mount {
	m := &mount{T: s.t, store: s, profile: profile, settings: shipped()}
	m.attributes, m.secrets, m.cachedRoot = s.access(profile)
	m.enter(m.settings.Profiles[profile].Runtime)
	m.Cleanup(func() {
		m.kill()
		if m.Failed() {
			m.Logf("the daemon's log:\n%s", m.log())
		}
	})
	return m
}

// enter makes the volume's folders in a runtime.
func (m *mount) enter(runtime string) {
	m.root = filepath.Join(trees, runtime)
	m.folder = strings.TrimPrefix(must(os.MkdirTemp(m.root+"/scratch", "")), m.root)
	for _, name := range []string{"target", "cache", "secrets"} {
		check(os.Mkdir(m.own(name), 0o700))
	}
	check(os.Chmod(m.own("target"), 0o777))
}

// volumeOf returns a volume in a store of its own.
func volumeOf(t *testing.T, profile string) *mount {
	return newVolume(storeFor(t, profile), profile)
}

func mounted(t *testing.T, profile string) *mount {
	return volumeOf(t, profile).start()
}

// folderAttribute names the attribute that holds the volume's prefix or path.
func (m *mount) folderAttribute() string {
	return m.settings.Profiles[m.profile].Claims.Attribute
}

func (m *mount) own(name string) string  { return filepath.Join(m.root, m.folder, name) }
func (m *mount) path(name string) string { return filepath.Join(m.own("target"), name) }

func (m *mount) log() string {
	text, _ := os.ReadFile(m.own("log"))
	return string(text[max(0, len(text)-4000):])
}

func (m *mount) replan() error {
	context := stringMap{"profile": m.profile, "csi.storage.k8s.io/ephemeral": "false"}
	for _, key := range []string{"pod.name", "pod.namespace", "pod.uid"} {
		context["csi.storage.k8s.io/"+key] = "test"
	}
	maps.Copy(context, m.attributes)
	request := must(volume.Parse(&csi.NodePublishVolumeRequest{
		VolumeId: "test", TargetPath: "/test", VolumeContext: context, Secrets: m.secrets,
		VolumeCapability: &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{
			MountFlags: m.options, VolumeMountGroup: m.fsGroup,
		}}},
	}))
	var err error
	if m.plan, err = volume.NewPlanner(m.settings, "", "").Plan(request, nil); err != nil {
		return err
	}
	for _, file := range must(filepath.Glob(m.own("secrets/*"))) {
		if m.plan.Secrets[filepath.Base(file)] == nil {
			check(os.Remove(file))
		}
	}
	for name, value := range m.plan.Secrets {
		// A running daemon must never see half of a file.
		check(os.WriteFile(m.own("secret"), value, 0o600))
		check(os.Chown(m.own("secret"), int(m.plan.Spec.GetProgram().User.GetUid()), -1))
		check(os.Rename(m.own("secret"), m.own("secrets/"+name)))
	}
	m.giveToUser()
	return nil
}

// giveToUser also covers files that a test has put in the cache. The daemon may change the cache
// concurrently.
func (m *mount) giveToUser() {
	user := m.plan.Spec.GetProgram().User
	filepath.WalkDir(m.own(""), func(file string, _ fs.DirEntry, _ error) error {
		if file == m.own("target") {
			return fs.SkipDir
		}
		os.Lchown(file, int(user.GetUid()), int(user.GetGid()))
		return nil
	})
}

// command prepares a command as the agent would run it.
func (m *mount) command(argv []string) *exec.Cmd {
	expand := strings.NewReplacer("$$(MOUNTWARDEN_", "$(MOUNTWARDEN_", "$(MOUNTWARDEN_TARGET)", m.folder+"/target",
		"$(MOUNTWARDEN_CACHE)", m.folder+"/cache", "$(MOUNTWARDEN_SECRETS)", m.folder+"/secrets").Replace
	command := &exec.Cmd{
		Path: "/usr/bin/" + argv[0], Dir: "/", SysProcAttr: &syscall.SysProcAttr{Chroot: m.root, Setpgid: true},
		Env: []string{"PATH=/run/bin:/usr/local/bin:/usr/bin:/bin", "MOUNTWARDEN_SECRETS=" + m.folder + "/secrets"},
	}
	if user := m.plan.Spec.GetProgram().User; user != nil {
		command.SysProcAttr.Credential = &syscall.Credential{Uid: user.Uid, Gid: user.Gid}
	}
	if _, err := os.Stat(m.root + "/usr/local/bin/" + argv[0]); err == nil {
		command.Path = "/usr/local/bin/" + argv[0]
	}
	for _, word := range argv {
		command.Args = append(command.Args, expand(word))
	}
	for name, value := range m.plan.Spec.GetProgram().Env {
		command.Env = append(command.Env, name+"="+expand(value))
	}
	for name, key := range m.plan.Spec.GetProgram().SecretEnv {
		command.Env = append(command.Env, name+"="+string(m.plan.Secrets[key]))
	}
	command.Stderr = must(os.OpenFile(m.own("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	return command
}

// begin does not wait for the mount.
func (m *mount) begin() error {
	if err := m.replan(); err != nil {
		return err
	}
	daemon, ended := m.command(m.plan.Spec.GetProgram().Argv), make(chan error, 1)
	daemon.Stdout = daemon.Stderr
	if m.cgroup != nil {
		daemon.SysProcAttr.UseCgroupFD, daemon.SysProcAttr.CgroupFD = true, int(m.cgroup.Fd())
	}
	check(daemon.Start())
	go func() { ended <- daemon.Wait(); close(ended) }()
	m.daemon, m.ended = daemon, ended
	return nil
}

func (m *mount) tryStart() (err error) {
	if err := m.begin(); err != nil {
		return err
	}
	waitUntil(m.T, "the mount", func() bool {
		var found syscall.Statfs_t
		if len(m.ended) > 0 {
			err = fmt.Errorf("the daemon ended (%v): %s", <-m.ended, m.log())
		}
		return err != nil || syscall.Statfs(m.path(""), &found) == nil && found.Type == fuseMagic
	})
	return err
}

func (m *mount) start() *mount {
	m.Helper()
	ok(m.T, m.tryStart())
	return m
}

func (m *mount) failsToStart(words string) {
	m.Helper()
	if err := m.tryStart(); err == nil || !strings.Contains(err.Error(), words) {
		m.Fatalf("got %v, want a failure with %q", err, words)
	}
	m.kill()
}

// crash leaves the dead mount in place.
func (m *mount) crash() {
	if m.daemon != nil {
		syscall.Kill(-m.daemon.Process.Pid, syscall.SIGKILL)
		<-m.ended
		m.daemon = nil
	}
}

func (m *mount) kill() {
	m.crash()
	syscall.Unmount(m.path(""), syscall.MNT_DETACH)
}

// restart also waits for the uploads.
func (m *mount) restart() {
	m.Helper()
	m.kill()
	m.start().flush()
}

func (m *mount) flush() {
	m.Helper()
	if argv := m.plan.Spec.Stop.FlushArgv; len(argv) > 0 {
		waitUntil(m.T, "the uploads", func() bool { return m.report().Files == 0 })
		ok(m.T, m.command(argv).Run())
	}
}

func (m *mount) report() (pending vfscache.Pending) {
	check(json.Unmarshal(must(m.command(m.plan.Spec.GetProgram().ReportArgv).Output()), &pending))
	return pending
}

// cached returns the path of rclone's cached copy.
func (m *mount) cached(name string) string {
	return must(filepath.Glob(m.own("cache/vfs/*/" + m.cachedRoot + "/" + name)))[0]
}

func noteOf(cached string) string {
	return strings.Replace(cached, "/vfs/", "/vfsMeta/", 1)
}

// awaitClose waits until rclone has seen a close. The kernel reports it only after close() has returned.
func (m *mount) awaitClose(name string) {
	m.Helper()
	waitUntil(m.T, "rclone to close "+name, func() bool {
		var note struct{ ModTime string }
		data := m.cached(name)
		json.Unmarshal(must(os.ReadFile(noteOf(data))), &note)
		return note.ModTime == must(os.Stat(data)).ModTime().UTC().Format("2006-01-02T15:04:05.999999999Z")
	})
}

// writePending writes a file that rclone cannot upload before it is killed.
func (m *mount) writePending(name, content string) {
	m.Helper()
	m.store.refusesWrites.Store(true)
	m.write(name, content)
	m.awaitClose(name)
}

// killPending kills the daemon, and lets the next one upload.
func (m *mount) killPending() {
	m.kill()
	m.store.refusesWrites.Store(false)
}

// cutPower makes the cache look as if it came from an earlier boot.
func (m *mount) cutPower() {
	m.killPending()
	check(os.Rename(must(filepath.Glob(m.own("cache/boot/*")))[0], m.own("cache/boot/earlier")))
}

// setAside returns the content of each set-aside file, by REASON/NAME.
func (m *mount) setAside() stringMap {
	files := stringMap{}
	err := filepath.WalkDir(m.own("cache/set-aside"), func(file string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			_, name, _ := strings.Cut(strings.TrimPrefix(file, m.own("cache/set-aside")+"/"), "/")
			files[strings.Replace(name, m.cachedRoot+"/", "", 1)] = string(must(os.ReadFile(file)))
		}
		return err
	})
	if !errors.Is(err, fs.ErrNotExist) {
		check(err)
	}
	return files
}

func (m *mount) hasSetAside(want stringMap) {
	m.Helper()
	found := m.setAside()
	for name := range want {
		equal(m.T, "the set-aside file "+name, found[name], want[name])
	}
	for name := range found {
		if _, isWanted := want[name]; !isWanted {
			m.Errorf("%s was set aside", name)
		}
	}
}

func (m *mount) write(name, content string) {
	m.Helper()
	ok(m.T, os.WriteFile(m.path(name), []byte(content), 0o666))
}

func (m *mount) read(name string) string {
	content, err := os.ReadFile(m.path(name))
	if err != nil {
		return err.Error()
	}
	return string(content)
}

// hold writes to a file, and leaves it open.
func (m *mount) hold(name string, flags int, content string) *os.File {
	m.Helper()
	// Another test's child would inherit the file, and the daemon would see that child's close during the write.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return m.open(name, flags, content)
}

func (m *mount) open(name string, flags int, content string) *os.File {
	m.Helper()
	file, err := os.OpenFile(m.path(name), os.O_WRONLY|flags, 0o666)
	ok(m.T, err)
	m.Cleanup(func() { file.Close() })
	must(file.WriteString(content))
	return file
}

// stored returns the content that the server has.
func (m *mount) stored(name string) string { return m.store.get(name) }

// put imitates another client's write.
func (m *mount) put(name, content string) { m.store.put(name, content) }

// memory returns a field of the daemon's /proc status, in bytes.
func (m *mount) memory(field string) (bytes int) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", m.daemon.Process.Pid)))), field+":")
	must(fmt.Sscan(rest, &bytes))
	return bytes << 10
}
