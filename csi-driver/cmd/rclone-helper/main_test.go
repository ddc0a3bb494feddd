package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"mountwarden.invalid/csi-driver/internal/vfscache"
)

func write(t *testing.T, file, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(file, []byte(text), 0o755); err != nil {
		t.Fatal(err)
	}
}

func TestAFlushEndsOnlyWhenAllMetadataSaysUploaded(t *testing.T) {
	cache := t.TempDir()
	flush := func(folder string) error { return flush(vfscache.Cache(folder)) }
	if flush(cache) == nil {
		t.Error("a folder that is not an rclone cache was taken as flushed")
	}
	write(t, cache+"/vfsMeta/store/a", `{"Dirty": false}`)
	write(t, cache+"/vfs/store/deep/b", "data")
	for _, metadata := range []string{`{"Dirty": true}`, `{"Dir`, `{}`} {
		write(t, cache+"/vfsMeta/store/deep/b", metadata)
		ended := make(chan error, 1)
		go func() { ended <- flush(cache) }()
		select {
		case err := <-ended:
			t.Fatalf("with the metadata %s the flush ended: %v", metadata, err)
		case <-time.After(100 * time.Millisecond):
		}
		write(t, cache+"/vfsMeta/store/deep/b", `{"Dirty": false}`)
		if err := <-ended; err != nil {
			t.Fatal(err)
		}
	}
}

func TestCredentialsAreTheSecretsAndExpireSoon(t *testing.T) {
	secrets := t.TempDir()
	write(t, secrets+"/accessKeyID", "made-up-id\n")
	var output bytes.Buffer
	if err := printCredentials(&output, secrets); err == nil || !strings.Contains(err.Error(), "secretAccessKey") {
		t.Errorf("got %v, want the missing file", err)
	}
	write(t, secrets+"/secretAccessKey", `made"up`)
	if err := printCredentials(&output, secrets); err != nil {
		t.Fatal(err)
	}
	var got struct {
		AccessKeyID, SecretAccessKey string
		Expiration                   time.Time
	}
	err := json.Unmarshal(output.Bytes(), &got)
	if err != nil || got.AccessKeyID != "made-up-id" || got.SecretAccessKey != `made"up` || time.Until(got.Expiration) > time.Minute {
		t.Errorf("got %s, %v", &output, err)
	}
}

func TestAStoreThatRefusesIsNotMounted(t *testing.T) {
	bin := t.TempDir()
	write(t, bin+"/rclone", "#!/bin/sh\nexit 7\n")
	t.Setenv("PATH", bin)
	if err := mount("store:photos", []string{"/target"}); err == nil || !strings.Contains(err.Error(), "cannot list store:photos/ (exit status 7)") {
		t.Errorf("got %v", err)
	}
}
