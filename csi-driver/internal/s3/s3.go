// Package s3 makes single signed requests to an S3 store, with path-style addressing.
package s3

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/smithy-go/encoding/httpbinding"
)

// Client uses only the keys that it is given. It never asks a credential provider.
type Client struct {
	Endpoint, Region  string
	KeyID, Key, Token string
}

// Reply is a complete HTTP response, with any status.
type Reply struct {
	Status int
	Header http.Header
	Body   []byte
}

// Escape percent-encodes a path for a URL.
func Escape(path string) string {
	return httpbinding.EscapePath(path, false)
}

// Do sends one request. path is BUCKET or BUCKET/KEY.
func (c Client) Do(ctx context.Context, method, path string, query url.Values, body []byte) (Reply, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.Endpoint+"/"+Escape(path), bytes.NewReader(body))
	if err != nil {
		return Reply{}, err
	}
	request.URL.RawQuery = query.Encode()
	hash := fmt.Sprintf("%x", sha256.Sum256(body))
	request.Header.Set("X-Amz-Content-Sha256", hash)
	keys := aws.Credentials{AccessKeyID: c.KeyID, SecretAccessKey: c.Key, SessionToken: c.Token}
	signer := v4.NewSigner(func(options *v4.SignerOptions) { options.DisableURIPathEscaping = true })
	if err := signer.SignHTTP(ctx, keys, request, hash, "s3", c.Region, time.Now()); err != nil {
		return Reply{}, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return Reply{}, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return Reply{response.StatusCode, response.Header, text}, err
}
