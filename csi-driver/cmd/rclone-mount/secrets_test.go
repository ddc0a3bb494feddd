package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"mountwarden.invalid/csi-driver/internal/remote"
)

const testRemote = remote.Name("store:folder")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// giveVolume sets the remote's settings and secret files for one test. An empty setting is one that the test expects.
func giveVolume(t *testing.T, settings, secrets map[string]string) {
	folder := t.TempDir()
	t.Setenv("MOUNTWARDEN_SECRETS", folder)
	for name, value := range settings {
		t.Setenv("RCLONE_CONFIG_STORE_"+name, value)
	}
	for key, value := range secrets {
		if err := os.WriteFile(filepath.Join(folder, key), []byte(value), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if err := applySecrets(testRemote); err != nil {
		t.Fatal(err)
	}
}

func TestNoSpellingInAServiceAccountsKeyChoosesTheTokenService(t *testing.T) {
	const profiles = "http://127.0.0.1:1/profile"
	t.Setenv("GCS_TOKEN_URI", profiles)
	// U+212A is the Kelvin sign, which Go's JSON decoder takes for a k.
	for _, name := range []string{"token_uri", "TOKEN_URI", "to\u212aen_uri"} {
		given := map[string]string{"type": "service_account", "private_key": "made-up", name: "http://127.0.0.1:1/secret"}
		giveVolume(t, map[string]string{"TYPE": "gcs", "SERVICE_ACCOUNT_CREDENTIALS": ""},
			map[string]string{"serviceAccountKey": string(must(json.Marshal(given)))})
		var used struct {
			Key string `json:"private_key"`
			URL string `json:"token_uri"`
		}
		err := json.Unmarshal([]byte(testRemote.Setting("service_account_credentials")), &used)
		if err != nil || used.URL != profiles || used.Key != "made-up" {
			t.Errorf("%+q: got %v, %v", name, used, err)
		}
	}
}
