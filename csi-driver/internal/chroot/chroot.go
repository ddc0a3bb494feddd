// Package chroot runs a profile's programs from their runtime, in a container that has no agent.
//
// A program sees only its runtime and its own secrets, and not the container's API token.
package chroot

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	searchPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// Programs run as this user and group, even if their profile's daemon is root. Root could leave a chroot.
	user = 60917
)

// Command is a program of a runtime. Its arguments and variables may have the agent's placeholders.
type Command struct {
	Runtime string
	Argv    []string
	Env     map[string]string
	// Secrets become files in $MOUNTWARDEN_SECRETS.
	Secrets map[string][]byte
}

// Runner unpacks each runtime at its first use.
type Runner struct {
	archiveDir, workDir string

	lock     sync.Mutex
	unpacked map[string]bool
}

// NewRunner unpacks archiveDir/NAME.tar into workDir/NAME. Secrets go below workDir/NAME/run, which should be a
// tmpfs.
func NewRunner(archiveDir, workDir string) *Runner {
	return &Runner{archiveDir: archiveDir, workDir: workDir, unpacked: map[string]bool{}}
}

// Run returns when the program has ended. An error has the end of its output, with the secrets masked.
func (r *Runner) Run(ctx context.Context, command Command) error {
	root, err := r.prepare(command.Runtime)
	if err != nil {
		return err
	}
	// The folder above cannot be listed, so no other program finds this one.
	secrets := path.Join(secretsDir, rand.Text())
	defer os.RemoveAll(root + secrets)
	if err := writeSecrets(root+secrets, command.Secrets); err != nil {
		return err
	}
	expander := strings.NewReplacer("$$(MOUNTWARDEN_", "$(MOUNTWARDEN_", "$(MOUNTWARDEN_SECRETS)", secrets, "$(MOUNTWARDEN_CACHE)", "/tmp")
	program, err := lookUp(root, command.Argv[0])
	if err != nil {
		return fmt.Errorf("runtime %s: %w", command.Runtime, err)
	}

	run := exec.CommandContext(ctx, program)
	run.Args[0] = command.Argv[0]
	for _, argument := range command.Argv[1:] {
		run.Args = append(run.Args, expander.Replace(argument))
	}
	run.Env = []string{"PATH=" + searchPath, "HOME=/tmp", "MOUNTWARDEN_CACHE=/tmp", "MOUNTWARDEN_SECRETS=" + secrets}
	for name, value := range command.Env {
		run.Env = append(run.Env, name+"="+expander.Replace(value))
	}
	output := &outputTail{}
	run.Dir, run.Stdout, run.Stderr, run.WaitDelay = "/", output, output, 5*time.Second
	run.SysProcAttr = &syscall.SysProcAttr{Chroot: root, Credential: &syscall.Credential{Uid: user, Gid: user}, Setpgid: true}
	run.Cancel = func() error { return syscall.Kill(-run.Process.Pid, syscall.SIGKILL) }
	if err := run.Run(); err != nil {
		if ctx.Err() != nil {
			err = errors.New("it did not finish in time")
		}
		return fmt.Errorf("%s: %w: %s", path.Base(program), err, output.masked(command.Secrets))
	}
	return nil
}

func (r *Runner) prepare(runtime string) (root string, err error) {
	if runtime == "" {
		return "", errors.New("the profile has no runtime, and the provisioner cannot run a node's programs; set claims.runtime")
	}
	r.lock.Lock()
	defer r.lock.Unlock()
	root = filepath.Join(r.workDir, runtime)
	if !r.unpacked[runtime] {
		if err := unpack(filepath.Join(r.archiveDir, runtime+".tar"), root); err != nil {
			return "", fmt.Errorf("cannot unpack the runtime %s from the driver's image: %w", runtime, err)
		}
		r.unpacked[runtime] = true
	}
	return root, nil
}

func writeSecrets(folder string, secrets map[string][]byte) error {
	if err := os.Mkdir(folder, 0o755); err != nil {
		return err
	}
	for name, value := range secrets {
		if err := os.WriteFile(filepath.Join(folder, name), value, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// lookUp returns a program's path within the root.
func lookUp(root, name string) (string, error) {
	if path.IsAbs(name) {
		return name, nil
	}
	for folder := range strings.SplitSeq(searchPath, ":") {
		if _, err := os.Lstat(filepath.Join(root, folder, name)); err == nil {
			return path.Join(folder, name), nil
		}
	}
	return "", fmt.Errorf("there is no program %s; correct the profile's claims", name)
}
