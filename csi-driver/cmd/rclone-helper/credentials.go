// Printing the volume's S3 keys in the format of an AWS credential process.

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"
)

// keyLifetime is how long rclone may keep using a key after a rotation.
const keyLifetime = 15 * time.Second

// printCredentials reports a short expiry, so that rclone asks again and picks up rotated keys.
func printCredentials(to io.Writer, secrets string) error {
	// A rotation replaces the whole folder. Read through one handle, so that the keys belong together.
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
