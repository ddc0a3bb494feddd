// Package provider knows the providers of S3 stores, and the forms in which they hand out their endpoints.
package provider

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
)

// The providers, in rclone's spelling.
const (
	aws   = "AWS"
	gcs   = "GCS"
	r2    = "Cloudflare"
	other = "Other"
)

var (
	names = map[string]string{
		"aws": aws, "amazon": aws, "gcs": gcs, "google": gcs, "r2": r2, "cloudflare": r2,
		"minio": "Minio", "ceph": "Ceph", "other": other,
	}
	hosts = map[string]*regexp.Regexp{
		aws: regexp.MustCompile(`\.amazonaws\.com(\.cn)?$`),
		gcs: regexp.MustCompile(`^storage\.([a-z0-9-]+\.rep\.)?googleapis\.com$`),
		r2:  regexp.MustCompile(`\.r2\.cloudflarestorage\.com$`),
	}
	// service matches what follows the bucket in a bucket's own host name.
	service = regexp.MustCompile(`^(s3[.-].+\..+|storage\.googleapis\.com|\w+(\.\w+)?\.r2\.cloudflarestorage\.com|` +
		`[\w-]+\.(digitaloceanspaces|linodeobjects|your-objectstorage)\.com)$`)
	// regionInHost also fits the many providers that copy AWS's host names.
	regionInHost = regexp.MustCompile(`(?:^|\.)s3[.-](?:fips\.)?(?:dualstack\.)?([a-z]{2,4}(?:-[a-z]+)+-\d+)\.`)
)

// Name returns rclone's name for a provider.
func Name(given string) (string, error) {
	name, isKnown := names[strings.ToLower(given)]
	if !isKnown {
		return "", errors.New("give one of: AWS, GCS, R2, MinIO, Ceph, Other")
	}
	return name, nil
}

// Store says where a bucket is. Provider comes from [Name], and Endpoint is a URL. All but Bucket may be empty.
type Store struct {
	Provider, Endpoint, Region, Bucket string
}

// Complete derives what is missing, and takes the bucket out of the endpoint. Only AWS is left with no
// endpoint, because its client derives that from the region and then corrects a wrong region.
func (s Store) Complete() (Store, error) {
	if s.Endpoint != "" {
		if err := s.readEndpoint(); err != nil {
			return Store{}, err
		}
	}
	s.Provider = cmp.Or(s.Provider, aws)
	if s.Provider == gcs {
		s.Endpoint = cmp.Or(s.Endpoint, "https://storage.googleapis.com")
	}
	if s.Endpoint == "" && s.Provider != aws {
		return Store{}, fmt.Errorf("is missing; the provider %s needs one", s.Provider)
	}
	if s.Provider == gcs || s.Provider == r2 {
		s.Region = cmp.Or(s.Region, "auto")
	}
	s.Region = cmp.Or(s.Region, "us-east-1")
	return s, nil
}

func (s *Store) readEndpoint() error {
	address, err := url.Parse(s.Endpoint)
	if err != nil {
		return errors.New("is not a URL; write it like https://s3.example.com")
	}
	address.Host = strings.ToLower(address.Host)
	if rest, hasBucket := strings.CutPrefix(address.Host, s.Bucket+"."); hasBucket && service.MatchString(rest) {
		address.Host = rest
	} else {
		address.Path = strings.TrimSuffix(address.Path, "/"+s.Bucket)
	}
	s.Endpoint = address.String()
	for name, host := range hosts {
		if host.MatchString(address.Hostname()) {
			s.Provider = cmp.Or(s.Provider, name)
		}
	}
	s.Provider = cmp.Or(s.Provider, other)
	if parts := regionInHost.FindStringSubmatch(address.Host); parts != nil {
		s.Region = cmp.Or(s.Region, parts[1])
	}
	if s.Provider == aws && s.Endpoint == "https://s3.amazonaws.com" {
		s.Endpoint = ""
	}
	return nil
}
