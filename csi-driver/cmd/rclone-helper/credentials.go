// The volume's S3 keys, in the form that the AWS SDK takes from a credential process.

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

// How long rclone may go on using a key that was replaced.
const keyLifetime = 15 * time.Second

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
