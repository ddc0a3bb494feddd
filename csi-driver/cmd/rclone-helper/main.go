// Command rclone-helper runs in rclone's runtime, and adds what `rclone mount` lacks. It fails the start on a
// wrong key, waits for and counts uploads, and supplies rotated keys.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"mountwarden.invalid/csi-driver/internal/remote"
	"mountwarden.invalid/csi-driver/internal/vfscache"
)

const usage = `usage:
  rclone-helper mount REMOTE TARGET [FLAG...]  list REMOTE, then exec rclone mount
  rclone-helper flush CACHE_DIR                wait until every file in the cache is uploaded
  rclone-helper report CACHE_DIR               count the pending uploads
  rclone-helper credentials                    print the S3 keys, as an AWS credential_process`

// safeMount is the command rclone-mount, installed under the process name that operators look for. It is a
// separate binary because it is large.
const safeMount = "/usr/libexec/mountwarden/rclone"

// safeTypes are the stores that rclone-mount has.
var safeTypes = []string{"s3", "gcs", "azureblob", "webdav", "sftp"}

// folderNotFound is an exit code of rclone.
const folderNotFound = 3

// skipUploadChecks stops rclone from comparing each upload with the stored object, and deleting the object if
// they differ. They differ if the ETag is not an MD5, or if another node has written meanwhile. An S3 store
// still checks the Content-MD5 of every upload.
var skipUploadChecks = []string{"RCLONE_IGNORE_CHECKSUM", "RCLONE_IGNORE_SIZE", "RCLONE_NO_CHECKSUM"}

func main() {
	log.SetFlags(0)
	log.SetPrefix("rclone-helper: ")
	err := errors.New(usage)
	switch args := os.Args[1:]; {
	case len(args) >= 3 && args[0] == "mount":
		err = mount(remote.Name(args[1]), args[2:])
	case len(args) == 2 && args[0] == "flush":
		err = flush(vfscache.Cache(args[1]))
	case len(args) == 2 && args[0] == "report":
		err = report(vfscache.Cache(args[1]))
	case len(args) == 1 && args[0] == "credentials":
		err = printCredentials(os.Stdout, os.Getenv("MOUNTWARDEN_SECRETS"))
	}
	if err != nil {
		log.Fatal(err)
	}
}

func mount(name remote.Name, rest []string) error {
	for _, variable := range skipUploadChecks {
		if _, isSet := os.LookupEnv(variable); !isSet {
			os.Setenv(variable, "true")
		}
	}
	folder, program := string(name.AsFolder()), safeMount
	if !slices.Contains(safeTypes, name.Type()) {
		var err error
		if program, err = checkWithRclone(folder); err != nil {
			return err
		}
	}
	return syscall.Exec(program, append([]string{"rclone", "mount", folder}, rest...), os.Environ())
}

// checkWithRclone asks the store first. rclone mounts without any request, so with a wrong key a pod would
// start and get only EIO.
func checkWithRclone(folder string) (rclone string, err error) {
	if rclone, err = exec.LookPath("rclone"); err != nil {
		return "", err
	}
	list := func(folder string) (complaints []byte, err error) {
		var output bytes.Buffer
		check := exec.Command(rclone, "lsf", "--retries=1", "--low-level-retries=2", "--contimeout=15s", "--timeout=20s", "--", folder)
		check.Stderr = &output
		err = check.Run()
		return output.Bytes(), err
	}
	// Listing an empty prefix costs one request, however large a bucket is. A store with real folders has no such thing.
	complaints, err := list(folder + ".mountwarden-check/")
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == folderNotFound {
		complaints, err = list(folder)
	}
	if err != nil {
		os.Stderr.Write(complaints)
		return "", fmt.Errorf("cannot list %s (%w); check the endpoint, the bucket and the keys", folder, err)
	}
	return rclone, nil
}

func flush(cache vfscache.Cache) error {
	if err := cache.CheckExists(); err != nil {
		return err
	}
	for reported := ""; ; {
		began := time.Now()
		pending, err := cache.Pending()
		if pending.Files == 0 || err != nil {
			return err
		}
		if pending.Example != reported {
			reported = pending.Example
			log.Printf("waiting for %d uploads, such as %q", pending.Files, pending.Example)
		}
		time.Sleep(max(200*time.Millisecond, time.Since(began)))
	}
}

func report(cache vfscache.Cache) error {
	pending, err := cache.Pending()
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(pending)
}
