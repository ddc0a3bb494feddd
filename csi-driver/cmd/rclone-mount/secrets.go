// Turning a volume's secret files into the settings of its remote. S3's keys come from rclone-helper instead,
// because they are renewed.

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/rclone/rclone/fs/config/obscure"

	"mountwarden.invalid/csi-driver/internal/remote"
)

func secretFile(key string) string {
	folder := os.Getenv("MOUNTWARDEN_SECRETS")
	if _, err := os.Stat(filepath.Join(folder, key)); folder == "" || err != nil {
		return ""
	}
	return filepath.Join(folder, key)
}

// secret drops what an editor adds to a file. It keeps spaces, because a password may end with one.
func secret(key string) string {
	text, _ := os.ReadFile(secretFile(key))
	return strings.Trim(strings.TrimPrefix(string(text), "\ufeff"), "\r\n")
}

func applySecrets(name remote.Name) error {
	if password := secret("password"); password != "" {
		name.SetDefault("pass", obscure.MustObscure(password))
	}
	switch name.Type() {
	case "webdav":
		name.SetDefault("user", strings.TrimSpace(secret("username")))
	case "sftp":
		return sshServer{name}.applySecrets()
	case "gcs":
		return applyServiceAccount(name)
	case "azureblob":
		name.SetDefault("key", strings.TrimSpace(secret("accountKey")))
		if token := strings.TrimSpace(secret("sasToken")); token != "" {
			// Only the query counts, even if a whole URL was pasted. A Secret must not choose the server.
			name.SetDefault("sas_url", name.Setting("endpoint")+"?"+token[strings.Index(token, "?")+1:])
		}
	}
	return nil
}

func applyServiceAccount(name remote.Name) error {
	if secretFile("serviceAccountKey") == "" {
		return nil
	}
	// Other fields are dropped. Google's library ignores the case of a name, so one of them could pass for token_uri.
	var key struct {
		Type         string `json:"type"`
		ClientEmail  string `json:"client_email"`
		PrivateKeyID string `json:"private_key_id"`
		PrivateKey   string `json:"private_key"`
		TokenURI     string `json:"token_uri"`
	}
	if json.Unmarshal([]byte(secret("serviceAccountKey")), &key) != nil || key.Type != "service_account" {
		return errors.New("the Secret's serviceAccountKey is not the JSON key file of a service account")
	}
	// Empty means Google's.
	key.TokenURI = os.Getenv("GCS_TOKEN_URI")
	text, err := json.Marshal(key)
	if err != nil {
		return fmt.Errorf("the Secret's serviceAccountKey: %w", err)
	}
	name.SetDefault("service_account_credentials", string(text))
	return nil
}
