// The kinds of text that attributes hold. Each takes the ways in which people and other tools write it.

package config

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// A function returns the value as the daemon wants it. A pod's author wrote an inline one.
var kinds = map[string]func(value string, inline bool) (string, error){
	"bucket": cleanBucket,
	"prefix": cleanPrefix,
	"path":   cleanPath,
	"switch": func(value string, _ bool) (string, error) { return CleanSwitch(value) },
}

var (
	bucketURL  = regexp.MustCompile(`(?i)^(s3a?|gs)://`)
	bucketName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,254}$`)
	// As harmless, with spaces and any script. An operator's own args may have a path in an option list.
	harmlessPath = regexp.MustCompile(`^([\pL\pN_/][\pL\pM\pN _/.:@+=-]*)?$`)
)

func cleanBucket(value string, _ bool) (string, error) {
	value = strings.Trim(bucketURL.ReplaceAllString(value, ""), "/")
	if !bucketName.MatchString(value) {
		return "", errors.New("give the bucket's name alone, in letters, digits, dots, dashes and underscores; " +
			"its server goes in endpoint, and a folder of it in prefix")
	}
	return value, nil
}

func cleanPrefix(value string, inline bool) (string, error) {
	if bucketURL.MatchString(value) {
		return "", errors.New("give only the folder within the bucket, such as data/reports")
	}
	// Daemons would resolve it, and so mount another prefix than the store's key of that name.
	if slices.Contains(strings.Split(value, "/"), "..") {
		return "", errors.New("has a .. in it; write the folder's own path within the bucket")
	}
	return joinFolders("", value, inline)
}

// A relative path begins in the user's home.
func cleanPath(value string, inline bool) (string, error) {
	if strings.HasPrefix(value, "/") {
		return joinFolders("/", value, inline)
	}
	return joinFolders("", strings.TrimPrefix(value+"/", "~/"), inline)
}

// joinFolders drops spare slashes and dots.
func joinFolders(root, value string, inline bool) (string, error) {
	folders := slices.DeleteFunc(strings.Split(value, "/"), func(name string) bool { return name == "" || name == "." })
	value = root + strings.Join(folders, "/")
	if strings.ContainsFunc(value, unicode.IsControl) {
		return "", errors.New("has a line break or another control character; write it on one line")
	}
	if inline && (!harmlessPath.MatchString(value) || slices.Contains(folders, "..")) {
		return "", errors.New("in an inline volume use only letters, digits, spaces and _/.:@+=-, with none of .:@+=- " +
			"first and no ..; a PersistentVolume may name any")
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
