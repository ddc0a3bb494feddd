// Command s3fs-helper stands before s3fs on its runtime's PATH, and lets it mount any prefix.
//
// s3fs mounts a prefix only if an object marks that as a folder, or with compat_dir. But with compat_dir
// it does not escape the prefix in its first request. So a prefix that needs escaping gets the marker.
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
	// By default it refuses to start on a disk that is nine tenths full.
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
		// Some stores take the prefix as it is.
		argv = append(argv, "-ocompat_dir")
	}
	log.Fatal(syscall.Exec(s3fs, argv, os.Environ()))
}

// parse returns the first argument that is no flag, and the options of -o.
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

// hasRootObject is true of stores that answer for the key "/" as for the bucket. Newer versions of s3fs
// then take the root for a file, and the mount gives EIO.
func hasRootObject(bucket string, options map[string]string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	client := newClient(options)
	reply, err := client.Do(ctx, http.MethodHead, bucket+"//", nil, nil)
	return err == nil && reply.Status == http.StatusOK
}

func newClient(options map[string]string) s3.Client {
	// Go trusts this file besides the system's folder of roots.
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
