// Command rclone-helper runs beside rclone in its runtime, and makes up for three things that
// `rclone mount` does not do: fail on a wrong key, finish its uploads, and read rotated keys.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const usage = `usage:
  rclone-helper mount REMOTE TARGET [FLAG...]  list REMOTE, then become rclone mount
  rclone-helper flush CACHE_DIR                wait until all in that cache is uploaded
  rclone-helper credentials                    print the S3 keys, as an AWS credential_process`

// How long rclone may go on using a key that was replaced.
const keyLifetime = 15 * time.Second

func main() {
	err := errors.New(usage)
	switch args := os.Args[1:]; {
	case len(args) >= 3 && args[0] == "mount":
		err = mount(args[1], args[2:])
	case len(args) == 2 && args[0] == "flush":
		err = flush(args[1])
	case len(args) == 1 && args[0] == "credentials":
		err = printCredentials(os.Stdout, os.Getenv("MOUNTWARDEN_SECRETS"))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "rclone-helper:", err)
		os.Exit(1)
	}
}

// rclone mounts without a request to the store, so a pod would start and then get only EIO.
func mount(remote string, rest []string) error {
	rclone, err := exec.LookPath("rclone")
	if err != nil {
		return err
	}
	// A prefix with nothing under it costs one request, however large the bucket is.
	check := exec.Command(rclone, "lsf", "--retries=1", "--low-level-retries=2", "--contimeout=15s", "--timeout=20s",
		"--", strings.TrimSuffix(remote, "/")+"/.mountwarden-check/")
	check.Stderr = os.Stderr
	if err := check.Run(); err != nil {
		return fmt.Errorf("cannot list %s (%w); check the endpoint, the bucket and the keys", remote, err)
	}
	return syscall.Exec(rclone, append([]string{"rclone", "mount", remote}, rest...), os.Environ())
}

func flush(cache string) error {
	for reported := ""; ; time.Sleep(200 * time.Millisecond) {
		file, err := firstDirty(cache)
		if file == "" || err != nil {
			return err
		}
		if file != reported {
			reported = file
			fmt.Printf("rclone-helper: waiting for the upload of %q\n", file)
		}
	}
}

// firstDirty reads rclone's notes on its cache. They know more than its upload queue, which a
// changed file joins only after it was closed and the rest of it downloaded.
func firstDirty(cache string) (dirty string, err error) {
	notes := filepath.Join(cache, "vfsMeta")
	err = filepath.WalkDir(notes, func(file string, entry fs.DirEntry, err error) error {
		var text []byte
		if err == nil && !entry.IsDir() {
			text, err = os.ReadFile(file)
		}
		if errors.Is(err, fs.ErrNotExist) && file != notes {
			// rclone has just dropped it from the cache.
			return nil
		}
		if err != nil || entry.IsDir() {
			return err
		}
		// One that is half written, or in a form that is new, proves nothing.
		var note struct{ Dirty *bool }
		if json.Unmarshal(text, &note) != nil || note.Dirty == nil || *note.Dirty {
			dirty = strings.TrimPrefix(file, notes+"/")
			return fs.SkipAll
		}
		return nil
	})
	return dirty, err
}

// The keys are said to expire soon, so that rclone asks again.
func printCredentials(to io.Writer, secrets string) error {
	// A rotation exchanges the folder, so keys that are read through one handle belong together.
	folder, err := os.OpenRoot(secrets)
	if err != nil {
		return fmt.Errorf("MOUNTWARDEN_SECRETS: %w", err)
	}
	defer folder.Close()
	credentials := map[string]any{"Version": 1, "Expiration": time.Now().Add(keyLifetime).UTC().Format(time.RFC3339)}
	for field, file := range map[string]string{"AccessKeyId": "accessKeyID", "SecretAccessKey": "secretAccessKey", "SessionToken": "sessionToken"} {
		value, err := folder.ReadFile(file)
		if err == nil {
			credentials[field] = strings.TrimSpace(string(value))
		} else if field != "SessionToken" || !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return json.NewEncoder(to).Encode(credentials)
}
