// The kinds of attribute value. Each kind accepts the spellings that people and other tools use.

package config

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"mountwarden.invalid/csi-driver/internal/provider"
)

// kinds maps each kind to the function that normalizes its values. An inline value comes from a pod's author,
// and so has stricter rules.
var kinds = map[string]func(value string, inline bool) (string, error){
	"bucket":    cleanBucket,
	"container": cleanContainer,
	"prefix":    cleanPrefix,
	"path":      cleanPath,
	"folder":    cleanFolder,

	"switch":     anywhere(CleanSwitch),
	"mode":       anywhere(cleanMode),
	"duration":   anywhere(cleanDuration),
	providerKind: anywhere(provider.Name),
}

// anywhere adapts a kind that has the same rules in an inline volume.
func anywhere(clean func(string) (string, error)) func(string, bool) (string, error) {
	return func(value string, _ bool) (string, error) { return clean(value) }
}

var (
	bucketURL  = regexp.MustCompile(`(?i)^(s3a?|gs|az)://`)
	bucketName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,254}$`)
	// safePath is safeValue plus spaces and non-ASCII letters. It allows no comma, because a profile may put
	// the path in an option list.
	safePath = regexp.MustCompile(`^([\pL\pN_/][\pL\pM\pN _/.:@+=-]*)?$`)
)

func trimBucket(value string) string {
	return strings.Trim(bucketURL.ReplaceAllString(value, ""), "/")
}

func cleanBucket(value string, _ bool) (string, error) {
	value = trimBucket(value)
	if !bucketName.MatchString(value) {
		return "", errors.New("give the bucket's name alone, in letters, digits, dots, dashes and underscores; " +
			"its server goes in endpoint, and a folder of it in prefix")
	}
	return value, nil
}

// cleanContainer is cleanBucket for Azure, which keeps an account's website and logs under names of its own.
func cleanContainer(value string, inline bool) (string, error) {
	if name := trimBucket(value); name == "$web" || name == "$logs" {
		return name, nil
	}
	return cleanBucket(value, inline)
}

func cleanPrefix(value string, inline bool) (string, error) {
	if bucketURL.MatchString(value) {
		return "", errors.New("give only the folder within the bucket, such as data/reports")
	}
	// A daemon would resolve "..", and mount a different prefix than the one that was named.
	if slices.Contains(strings.Split(value, "/"), "..") {
		return "", errors.New("has a .. in it; write the folder's own path within the bucket")
	}
	return joinFolders("", value, inline)
}

// cleanPath treats a relative path as relative to the user's home directory.
func cleanPath(value string, inline bool) (string, error) {
	if strings.HasPrefix(value, "/") {
		return joinFolders("/", value, inline)
	}
	return joinFolders("", strings.TrimPrefix(value+"/", "~/"), inline)
}

// cleanFolder is cleanPath for a daemon that repeats the path in its cache, where ".." would lead outside.
func cleanFolder(value string, inline bool) (string, error) {
	if strings.Contains(value, "://") {
		return "", errors.New("give only the folder, such as data/reports; its server goes in endpoint")
	}
	if slices.Contains(strings.Split(value, "/"), "..") {
		return "", errors.New("has a .. in it; write the folder's own path")
	}
	return cleanPath(value, inline)
}

// joinFolders removes redundant slashes and "." components.
func joinFolders(root, value string, inline bool) (string, error) {
	folders := slices.DeleteFunc(strings.Split(value, "/"), func(name string) bool { return name == "" || name == "." })
	value = root + strings.Join(folders, "/")
	if strings.ContainsFunc(value, unicode.IsControl) {
		return "", errors.New("has a line break or another control character; write it on one line")
	}
	if inline && (!safePath.MatchString(value) || slices.Contains(folders, "..")) {
		return "", errors.New("in an inline volume use only letters, digits, spaces and _/.:@+=-, with none of .:@+=- " +
			"first and no ..; a PersistentVolume may name any path")
	}
	return value, nil
}

// CleanSwitch returns "true" or "false".
func CleanSwitch(value string) (string, error) {
	switch strings.ToLower(value) {
	case "true", "yes", "on", "1":
		return "true", nil
	case "false", "no", "off", "0":
		return "false", nil
	}
	return "", errors.New(`give "true" or "false"`)
}

// cleanMode returns four octal digits.
func cleanMode(value string) (string, error) {
	mode, err := strconv.ParseUint(strings.TrimPrefix(value, "0o"), 8, 32)
	if err != nil || mode > 0o777 {
		return "", errors.New(`give an octal mode of up to "0777", such as "0755"`)
	}
	return fmt.Sprintf("%04o", mode), nil
}

// durationWords are those of mount-s3's metadata-ttl.
var durationWords = map[string]string{"minimal": "0s", "indefinite": "8760h"}

func cleanDuration(value string) (string, error) {
	duration, err := parseDuration(cmp.Or(durationWords[value], value))
	return duration.String(), err
}

// parseDuration reads a bare number as seconds, as most FUSE daemons do.
func parseDuration(value string) (time.Duration, error) {
	if strings.Trim(value, "0123456789.") == "" {
		value += "s"
	}
	duration, err := time.ParseDuration(strings.ReplaceAll(value, " ", ""))
	if err != nil || duration < 0 {
		return 0, errors.New("give a duration, such as 30s, 5m or 2h")
	}
	return duration, nil
}
