package provider

import (
	"fmt"
	"strings"
	"testing"
)

func TestEachFormOfAnEndpointLeadsToItsBucket(t *testing.T) {
	for given, want := range map[Store]string{
		{}:                    "AWS  us-east-1",
		{Region: "eu-west-1"}: "AWS  eu-west-1",
		{Provider: gcs}:       "GCS https://storage.googleapis.com auto",

		{Endpoint: "https://photos.s3.amazonaws.com"}:                       "AWS  us-east-1",
		{Endpoint: "https://photos.S3.eu-west-1.amazonaws.com"}:             "AWS https://s3.eu-west-1.amazonaws.com eu-west-1",
		{Endpoint: "https://s3-fips.dualstack.us-gov-west-1.amazonaws.com"}: "AWS https://s3-fips.dualstack.us-gov-west-1.amazonaws.com us-gov-west-1",
		{Endpoint: "https://bucket.vpce-1.s3.eu-west-2.vpce.amazonaws.com"}: "AWS https://bucket.vpce-1.s3.eu-west-2.vpce.amazonaws.com eu-west-2",
		{Endpoint: "https://storage.googleapis.com/photos"}:                 "GCS https://storage.googleapis.com auto",
		{Endpoint: "https://0123.eu.r2.cloudflarestorage.com/photos"}:       "Cloudflare https://0123.eu.r2.cloudflarestorage.com auto",
		{Endpoint: "https://photos.nyc3.digitaloceanspaces.com"}:            "Other https://nyc3.digitaloceanspaces.com us-east-1",
		{Endpoint: "https://photos.nl-ams-1.linodeobjects.com"}:             "Other https://nl-ams-1.linodeobjects.com us-east-1",
		{Endpoint: "https://photos.fsn1.your-objectstorage.com"}:            "Other https://fsn1.your-objectstorage.com us-east-1",
		{Endpoint: "https://s3.us-west-004.backblazeb2.com"}:                "Other https://s3.us-west-004.backblazeb2.com us-west-004",
		{Endpoint: "https://x.supabase.co/storage/v1/s3", Region: "local"}:  "Other https://x.supabase.co/storage/v1/s3 local",
		// A server that merely has the bucket's name.
		{Endpoint: "http://photos.storage.svc:9000", Provider: "Minio"}: "Minio http://photos.storage.svc:9000 us-east-1",
	} {
		given.Bucket = "photos"
		store, err := given.Complete()
		if got := fmt.Sprint(store.Provider, " ", store.Endpoint, " ", store.Region); got != want || err != nil {
			t.Errorf("%v: got %q and %v, want %q", given, got, err, want)
		}
	}
}

func TestOnlyAWSAndGCSNeedNoEndpoint(t *testing.T) {
	for _, name := range []string{r2, "Minio", "Ceph", other} {
		if _, err := (Store{Provider: name, Bucket: "photos"}).Complete(); err == nil || !strings.Contains(err.Error(), "needs one") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
