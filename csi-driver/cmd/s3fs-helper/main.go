// Command s3fs-helper wraps s3fs on its runtime's PATH, so that s3fs can mount any prefix.
//
// s3fs mounts a prefix only if it has a folder marker object, or with compat_dir. With compat_dir, s3fs does
// not escape the prefix in its first request. So the helper creates a marker for a prefix that needs
// escaping.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"strings"
	"syscall"
	"time"

	"mountwarden.invalid/csi-driver/internal/s3"
)

const (
	s3fs = "/usr/bin/s3fs"
	// Version 1.90, which does not ask the store about a bucket's root.
	olderS3fs = "/usr/libexec/mountwarden/s3fs-1.90"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("s3fs-helper: ")
	argv := append([]string{"s3fs"}, os.Args[1:]...)
	source, options := parse(os.Args[1:])
	// By default, s3fs refuses to start on a disk that is 90% full.
	if options["ensure_diskfree"] == "" && options["free_space_ratio"] == "" {
		argv = append(argv, "-oensure_diskfree=10")
	}
	bucket, prefix, _ := strings.Cut(source, ":/")
	if bucket != "" && prefix == "" && hasRootObject(bucket, options) {
		log.Fatal(syscall.Exec(olderS3fs, argv, os.Environ()))
	}
	if s3.Escape(prefix) == prefix {
		argv = append(argv, "-ocompat_dir")
	} else if err := markFolder(bucket, prefix, options); err != nil {
		log.Printf("cannot mark the prefix %q as a folder (%v). If s3fs fails too, check the endpoint, the bucket and the keys. "+
			"With a key that may not write, make the empty object %q first", prefix, err, prefix+"/")
		// Some stores accept the unescaped prefix.
		argv = append(argv, "-ocompat_dir")
	}
	log.Fatal(syscall.Exec(s3fs, argv, os.Environ()))
}

// parse returns the first argument that is not a flag, and the options of -o.
func parse(args []string) (source string, options map[string]string) {
	options = map[string]string{}
	for i, word := range args {
		list, isList := strings.CutPrefix(word, "-o")
		if isList || i > 0 && args[i-1] == "-o" {
			for option := range strings.SplitSeq(list, ",") {
				name, value, _ := strings.Cut(option, "=")
				options[name] = value
			}
		} else if !strings.HasPrefix(word, "-") {
			source = cmp.Or(source, word)
		}
	}
	return source, options
}

// hasRootObject reports whether the store answers for the key "/" as if it were an object. Newer versions of
// s3fs then treat the root as a file, and the mount returns EIO.
func hasRootObject(bucket string, options map[string]string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	client := newClient(options)
	reply, err := client.Do(ctx, http.MethodHead, bucket+"//", nil, nil)
	return err == nil && reply.Status == http.StatusOK
}

func newClient(options map[string]string) s3.Client {
	// Go trusts this file in addition to the system's certificate folder.
	os.Setenv("SSL_CERT_FILE", os.Getenv("CURL_CA_BUNDLE"))
	return s3.Client{
		Endpoint: cmp.Or(options["url"], "https://s3.amazonaws.com"), Region: cmp.Or(options["endpoint"], "us-east-1"),
		KeyID: os.Getenv("AWS_ACCESS_KEY_ID"), Key: os.Getenv("AWS_SECRET_ACCESS_KEY"), Token: os.Getenv("AWS_SESSION_TOKEN"),
	}
}

func markFolder(bucket, prefix string, options map[string]string) error {
	client := newClient(options)
	ctx, cancel := context.WithTimeout(context.Background(), 40*time.Second)
	defer cancel()
	marker := bucket + "/" + strings.TrimSuffix(prefix, "/") + "/"
	reply, err := client.Do(ctx, http.MethodHead, marker, nil, nil)
	if err == nil && reply.Status != http.StatusOK {
		reply, err = client.Do(ctx, http.MethodPut, marker, nil, nil)
	}
	if err == nil && reply.Status != http.StatusOK {
		err = fmt.Errorf("status %d: %.300q", reply.Status, reply.Body)
	}
	return err
}
