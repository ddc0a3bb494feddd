//go:build guest

// Tests of the commands that make and remove a claim's folder.

package profiletest

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

var withClaims = byStore + " rclone-s3 s3fs sshfs"

// claimVolume returns a volume that runs in the runtime of the profile's claim commands.
func claimVolume(t *testing.T, profile string) *mount {
	m := volumeOf(t, profile)
	if runtime := m.settings.Profiles[profile].Claims.Runtime; runtime != "" {
		m.enter(runtime)
	}
	return m
}

func create(command config.Command) []string { return command.Create }
func purge(command config.Command) []string  { return command.Delete }

// claimCommand is for a folder in which OWN stands for the store's own.
func (m *mount) claimCommand(choose func(config.Command) []string, folder string) *exec.Cmd {
	own := m.attributes[m.folderAttribute()]
	defer func() { m.attributes[m.folderAttribute()] = own }()
	m.attributes[m.folderAttribute()], m.attributes["profile"] = strings.Replace(folder, "OWN", own, 1), m.profile
	ok(m.T, m.replan())
	daemon := must(source.ForNode(m.settings, source.Parameters{Attributes: m.attributes}, "")).(source.Daemon)
	command := must(daemon.Profile.Render(daemon.Values, daemon.Limits, ""))
	m.plan.Spec.GetProgram().Env = command.ClaimEnv
	return m.command(choose(command))
}

func TestAPurgeRemovesItsFolderAndNoOther(t *testing.T) {
	each(t, withClaims, func(t *testing.T, profile string) {
		m := claimVolume(t, profile)
		const claim = "né claim"
		root, hasFolders := m.store.objects.(files)
		for range 2 {
			ok(t, m.claimCommand(create, "OWN/space/"+claim).Run())
		}
		if hasFolders {
			equal(t, "a folder was made", must(os.Stat(root.file(m.store.prefix+"/space/"+claim))).IsDir(), true)
		}
		for _, name := range []string{"-2/file", ".txt", "/file", "/a/b/*?#%.txt", "/link.rclonelink", "/file.0123abcd.mountwarden"} {
			m.put("space/"+claim+name, "data")
		}
		if !hasFolders {
			m.put("space/"+claim+"/", "")
			m.put("space/"+claim+"/empty/", "")
		} else if profile != "webdav" {
			check(os.Symlink("../"+claim+"-2", root.file(m.store.prefix+"/space/"+claim+"/outside")))
		}
		for _, folder := range []string{claim, claim, "never/made"} {
			ok(t, m.claimCommand(purge, "OWN/space/"+folder).Run())
		}
		equal(t, "what is left", fmt.Sprint(m.store.names()), fmt.Sprintf("[space/%s-2/file space/%[1]s.txt]", claim))
		equal(t, "folders and markers", fmt.Sprint(m.store.list(m.store.prefix+"/space/"+claim+"/")), "[]")
	})
}

func TestAPurgeRefusesARoot(t *testing.T) {
	each(t, byStore, func(t *testing.T, profile string) {
		m := claimVolume(t, profile)
		// Should the check fail, no other test loses its files.
		m.store.isDown.Store(true)
		for _, path := range []string{"", "/", "./", "//.", "a/..", "/a/../..", "bucket", "/bucket//", "bucket/."} {
			if m.folderAttribute() == "path" && strings.Contains(path, "bucket") {
				continue
			}
			check(os.WriteFile(m.own("log"), nil, 0o600))
			command := m.claimCommand(purge, "OWN")
			command.Args[2] = "store:" + path
			if command.Run() == nil || !strings.Contains(m.log(), "name the claim's own") {
				t.Errorf("%q: %s", path, m.log())
			}
		}
	})
}

func TestClaimCommandsFailWhileTheStoreRefuses(t *testing.T) {
	each(t, byStore, func(t *testing.T, profile string) {
		m := claimVolume(t, profile)
		m.put("claim/file", "data")
		m.store.refusesWrites.Store(true)
		equal(t, "the purge failed", m.claimCommand(purge, "OWN/claim").Run() != nil, true)
		m.spoilSecret()
		equal(t, "the mkdir failed", m.claimCommand(create, "OWN/claim").Run() != nil, true)
	})
}

func TestAPurgeOfSeveralPagesResumesAfterAKill(t *testing.T) {
	each(t, quickOr("s3", "gcs azure-blob sftp"), func(t *testing.T, profile string) {
		m := claimVolume(t, profile)
		var writers sync.WaitGroup
		for folder := range 4 {
			writers.Go(func() {
				for i := range 300 {
					m.put(fmt.Sprintf("claim/%d/%03d", folder, i), "")
				}
			})
		}
		writers.Wait()
		before := len(m.store.names())
		m.store.delay.Store(20e6)
		killed := m.claimCommand(purge, "OWN/claim")
		ok(t, killed.Start())
		waitUntil(t, "the first deletion", func() bool { return m.store.count(http.MethodDelete) > 20 || len(m.store.names()) < before })
		killed.Process.Kill()
		killed.Wait()
		m.store.delay.Store(0)
		equal(t, "the kill left objects", len(m.store.names()) > 0, true)
		ok(t, m.claimCommand(purge, "OWN/claim").Run())
		equal(t, "objects", len(m.store.names()), 0)
	})
}

// The proxy simulates the objects. A purge that listed them all first would send no deletion.
func TestAPurgeDeletesBeforeItHasListedALargePrefix(t *testing.T) {
	each(t, quickOr("s3", "gcs azure-blob"), func(t *testing.T, profile string) {
		m := claimVolume(t, profile)
		m.store.fill("claim", 50_000_000)
		command := m.claimCommand(purge, "OWN/claim")
		ok(t, command.Start())
		defer command.Wait()
		defer syscall.Kill(command.Process.Pid, syscall.SIGKILL)
		waitUntil(t, "a second page of deletions", func() bool { return m.store.count(http.MethodDelete) > 1100 })
		if pages := m.store.count(http.MethodGet); pages > 5 {
			t.Errorf("it has listed %d pages", pages)
		}
	})
}
