// Package remote reads the names of rclone's remotes, without linking rclone.
package remote

import (
	"os"
	"regexp"
	"strings"
)

var isRoot = regexp.MustCompile(`^:?([^:'"]|'[^']*'|"[^"]*")*:$`)

// Name is NAME[,SETTING...]:PATH or :TYPE[,SETTING...]:PATH.
type Name string

// Type returns the remote's type, such as s3. It is empty if a configuration file defines the remote.
func (n Name) Type() string {
	if strings.HasPrefix(string(n), ":") {
		return n.firstWord()
	}
	return n.Setting("type")
}

func (n Name) firstWord() string {
	word, _, _ := strings.Cut(strings.TrimPrefix(string(n), ":"), ":")
	word, _, _ = strings.Cut(word, ",")
	return word
}

func (n Name) variable(setting string) string {
	if strings.HasPrefix(string(n), ":") {
		return strings.ToUpper("RCLONE_" + n.firstWord() + "_" + setting)
	}
	return strings.ToUpper("RCLONE_CONFIG_" + n.firstWord() + "_" + setting)
}

// Setting returns one of the remote's settings in the environment.
func (n Name) Setting(name string) string {
	return os.Getenv(n.variable(name))
}

// SetDefault puts a setting in the environment, unless it is there already or the value is empty.
func (n Name) SetDefault(name, value string) {
	if value != "" && n.Setting(name) == "" {
		os.Setenv(n.variable(name), value)
	}
}

// AsFolder adds a final slash. Without it, rclone asks whether the path is an object, which a key that is
// limited to a prefix may not ask.
func (n Name) AsFolder() Name {
	// A setting in quotes may hold colons, and so may the path.
	if isRoot.MatchString(string(n)) || strings.HasSuffix(string(n), "/") {
		return n
	}
	return n + "/"
}
