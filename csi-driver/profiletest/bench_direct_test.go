//go:build guest

// The benchmark's limit: transfers from and to memory, with no mount and no checksums.

package profiletest

import (
	"context"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
)

const streams = 8

func (s *distantStore) send(method, name, byteRange, body string, receive func(*http.Response) error) error {
	const unsigned = "UNSIGNED-PAYLOAD"
	request := must(http.NewRequest(method, s.server.URL+"/"+bucket+"/"+s.prefix+"/"+name, strings.NewReader(body)))
	request.Header.Set("X-Amz-Content-Sha256", unsigned)
	if byteRange != "" {
		request.Header.Set("Range", "bytes="+byteRange)
	}
	keys := aws.Credentials{AccessKeyID: admin.KeyID, SecretAccessKey: admin.Key}
	check(v4.NewSigner().SignHTTP(context.Background(), keys, request, unsigned, "s3", admin.Region, time.Now()))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusMultipleChoices {
		return fmt.Errorf("%s %s: %s", method, name, response.Status)
	}
	return receive(response)
}

func drain(response *http.Response) error {
	_, err := io.Copy(io.Discard, response.Body)
	return err
}

func (s *distantStore) readDirectly(name, content string) error {
	size := len(content) / streams
	return together(streams, func(number int) error {
		return s.send(http.MethodGet, name, fmt.Sprint(number*size, "-", (number+1)*size-1), "", func(response *http.Response) error {
			return readsAs(response.Body, content[number*size:][:size])
		})
	})
}

func (s *distantStore) writeDirectly(name, content string) error {
	var upload struct{ UploadId string }
	err := s.send(http.MethodPost, name+"?uploads=", "", "", func(response *http.Response) error {
		return xml.NewDecoder(response.Body).Decode(&upload)
	})
	if err != nil {
		return err
	}
	name, size, parts := name+"?uploadId="+url.QueryEscape(upload.UploadId), len(content)/streams, make([]string, streams)
	err = together(streams, func(number int) error {
		return s.send(http.MethodPut, fmt.Sprint(name, "&partNumber=", number+1), "", content[number*size:][:size], func(response *http.Response) error {
			parts[number] = fmt.Sprintf("<Part><PartNumber>%d</PartNumber><ETag>%s</ETag></Part>", number+1, response.Header.Get("ETag"))
			return nil
		})
	})
	if err != nil {
		return err
	}
	return s.send(http.MethodPost, name, "", "<CompleteMultipartUpload>"+strings.Join(parts, "")+"</CompleteMultipartUpload>", drain)
}

func (s *distantStore) putDirectly(folder string, count int, content string) error {
	return together(streams, func(first int) (err error) {
		for number := first; number < count && err == nil; number += streams {
			err = s.send(http.MethodPut, numbered(folder, number), "", content, drain)
		}
		return err
	})
}
