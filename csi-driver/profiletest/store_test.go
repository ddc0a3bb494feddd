//go:build guest

// The store is SeaweedFS. Each test has a proxy in front of it, which imitates the quirks and faults of real
// stores.

package profiletest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"mountwarden.invalid/csi-driver/internal/s3"
)

const (
	bucket = "bucket"
	// The daemons' key may use only this prefix.
	tenant = "team"
)

var (
	admin     = s3.Client{Endpoint: "http://127.0.0.1:8333", Region: "us-east-1", KeyID: "made-up-admin", Key: "made-up-admin-key"}
	tenantKey = stringMap{"accessKeyID": "made-up-id", "secretAccessKey": "made-up-key"}
	folders   atomic.Int32
)

func startSeaweedFS() {
	identity := func(id, key string, actions ...string) any {
		return map[string]any{"name": id, "credentials": []stringMap{{"accessKey": id, "secretKey": key}}, "actions": actions}
	}
	own := ":" + bucket + "/" + tenant + "/*"
	folder := trees + "/seaweedfs"
	check(os.Mkdir(folder, 0o700))
	check(os.WriteFile(folder+"/keys.json", must(json.Marshal(map[string]any{"identities": []any{
		identity(admin.KeyID, admin.Key, "Admin"),
		identity(tenantKey["accessKeyID"], tenantKey["secretAccessKey"], "Read"+own, "Write"+own, "List"+own),
	}})), 0o600))
	server := exec.Command("weed", "server", "-dir=.", "-ip=127.0.0.1", "-master.peers=none", "-master.telemetry=false",
		"-master.volumeSizeLimitMB=1024", "-volume.max=20", "-volume.minFreeSpace=0", "-s3", "-s3.config=keys.json",
		"-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock")
	server.Dir = folder
	check(server.Start())
	works := func(path, body string) bool {
		reply, err := admin.Do(context.Background(), http.MethodPut, path, nil, []byte(body))
		return err == nil && reply.Status == http.StatusOK
	}
	if !eventually(func() bool { return works(bucket, "") }) || !eventually(func() bool { return works(bucket+"/up", "up") }) {
		log.Fatal("SeaweedFS does not answer")
	}
}

// store is one test's prefix, and the proxy through which its daemons reach it.
type store struct {
	t      *testing.T
	prefix string
	server *httptest.Server

	isDown, refusesWrites, corruptsUploads atomic.Bool
	// ETags are not MD5s, as with SSE-KMS.
	hasOpaqueETags atomic.Bool
	delay          atomic.Int64
	// If set, it sees each request first. It returns true if it has answered.
	intercept atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]

	lock     sync.Mutex
	requests map[string]int
	markers  map[string]bool
}

func newStore(t *testing.T) *store {
	s := &store{t: t, prefix: fmt.Sprint(tenant, "/", folders.Add(1)), requests: map[string]int{}, markers: map[string]bool{}}
	s.server = httptest.NewServer(s)
	t.Cleanup(func() {
		s.server.CloseClientConnections()
		s.server.Close()
	})
	return s
}

func (s *store) ServeHTTP(reply http.ResponseWriter, request *http.Request) {
	if s.isDown.Load() {
		panic(http.ErrAbortHandler)
	}
	time.Sleep(time.Duration(s.delay.Load()))
	body, err := io.ReadAll(request.Body)
	if err != nil {
		return
	}
	isMarker := strings.HasSuffix(request.URL.Path, "/") && request.URL.Path != "/"+bucket+"/"
	s.lock.Lock()
	s.requests[request.Method]++
	s.markers[request.URL.Path] = s.markers[request.URL.Path] || request.Method == http.MethodPut
	isMarked := s.markers[request.URL.Path]
	s.lock.Unlock()

	switch intercept := s.intercept.Load(); {
	case intercept != nil && (*intercept)(reply, request):
	case s.refusesWrites.Load() && request.Method != http.MethodGet && request.Method != http.MethodHead:
		http.Error(reply, "<Error><Code>AccessDenied</Code></Error>", http.StatusForbidden)
	case isMarker && !isMarked && request.Method != http.MethodDelete:
		// SeaweedFS has real folders. Other stores have only the objects that were put.
		http.NotFound(reply, request)
	case s.hasOpaqueETags.Load() && request.Method == http.MethodPost && request.URL.Query().Has("uploadId"):
		// The list of parts is signed, so the store's own ETags go in a new request.
		completed := must(admin.Do(request.Context(), request.Method, request.URL.Path[1:], request.URL.Query(), reverseETags(body)))
		reply.WriteHeader(completed.Status)
		reply.Write(reverseETags(completed.Body))
	default:
		if s.corruptsUploads.Load() && request.Method == http.MethodPut && len(body) > 0 {
			body[len(body)/2]++
			// SeaweedFS checks only Content-MD5. AWS checks the signed hash too.
			if signed := request.Header.Get("X-Amz-Content-Sha256"); len(signed) == 64 && signed != fmt.Sprintf("%x", sha256.Sum256(body)) {
				http.Error(reply, "<Error><Code>XAmzContentSHA256Mismatch</Code></Error>", http.StatusBadRequest)
				return
			}
		}
		request.Body = io.NopCloser(bytes.NewReader(body))
		s.forward(reply, request)
	}
}

func (s *store) forward(reply http.ResponseWriter, request *http.Request) {
	(&httputil.ReverseProxy{
		// Keep the Host header, because it is signed.
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", strings.TrimPrefix(admin.Endpoint, "http://")
		},
		ModifyResponse: func(response *http.Response) error {
			if !s.hasOpaqueETags.Load() {
				return nil
			}
			response.Header.Set("X-Amz-Server-Side-Encryption", "aws:kms")
			if etag := response.Header.Get("ETag"); etag != "" {
				response.Header.Set("ETag", string(reverseETags([]byte(etag))))
			}
			if !strings.Contains(response.Header.Get("Content-Type"), "xml") {
				return nil
			}
			defer response.Body.Close()
			text, err := io.ReadAll(response.Body)
			response.Body = io.NopCloser(bytes.NewReader(reverseETags(text)))
			return err
		},
		ErrorLog: log.New(io.Discard, "", 0),
	}).ServeHTTP(reply, request)
}

var md5Text = regexp.MustCompile(`\b[0-9a-f]{32}\b`)

// reverseETags reverses each MD5, so that it is wrong but still looks valid.
func reverseETags(text []byte) []byte {
	return md5Text.ReplaceAllFunc(text, func(sum []byte) []byte {
		turned := slices.Clone(sum)
		slices.Reverse(turned)
		return turned
	})
}

func (s *store) count(method string) int {
	s.lock.Lock()
	defer s.lock.Unlock()
	return s.requests[method]
}

func (s *store) ask(method, name, body string) s3.Reply {
	return must(admin.Do(context.Background(), method, bucket+"/"+s.prefix+"/"+name, nil, []byte(body)))
}

// put imitates another node's write.
func (s *store) put(name, content string) {
	equal(s.t, "putting "+name, s.ask(http.MethodPut, name, content).Status, http.StatusOK)
}

const missing = "(missing)"

func (s *store) get(name string) string {
	reply := s.ask(http.MethodGet, name, "")
	if reply.Status == http.StatusNotFound {
		return missing
	}
	equal(s.t, "getting "+name, reply.Status, http.StatusOK)
	return string(reply.Body)
}

// names lists the objects, without folder markers.
func (s *store) names() (names []string) {
	query := url.Values{"prefix": {s.prefix + "/"}, "max-keys": {"1000"}}
	var listing struct {
		Keys []string `xml:"Contents>Key"`
	}
	check(xml.Unmarshal(must(admin.Do(context.Background(), http.MethodGet, bucket, query, nil)).Body, &listing))
	for _, key := range listing.Keys {
		if !strings.HasSuffix(key, "/") {
			names = append(names, strings.TrimPrefix(key, s.prefix+"/"))
		}
	}
	slices.Sort(names)
	return names
}

// fill makes the proxy simulate a folder of empty objects. Creating them would take minutes.
func (s *store) fill(folder string, count int) {
	prefix := s.prefix + "/" + folder + "/"
	s.put(folder+"/first", "")
	s.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
		query := request.URL.Query()
		if number, isOurs := strings.CutPrefix(request.URL.Path, "/"+bucket+"/"+prefix+"object-"); isOurs {
			if _, err := strconv.Atoi(number); err != nil {
				return false
			}
			reply.Header().Set("Content-Type", "text/plain")
			reply.Header().Set("Content-Length", "1")
			reply.Header().Set("Last-Modified", time.Unix(0, 0).UTC().Format(http.TimeFormat))
			return true
		}
		if query.Get("prefix") != prefix {
			return false
		}
		last, _ := strconv.Atoi(strings.TrimPrefix(query.Get("marker"), prefix+"object-"))
		end := min(last+1000, count)
		fmt.Fprintf(reply, `<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><Prefix>%s</Prefix>`, prefix)
		fmt.Fprintf(reply, `<IsTruncated>%v</IsTruncated><NextMarker>%sobject-%08d</NextMarker>`, end < count, prefix, end)
		for number := last + 1; number <= end; number++ {
			fmt.Fprintf(reply, `<Contents><Key>%sobject-%08d</Key><Size>1</Size><ETag>"%032x"</ETag>`, prefix, number, number)
			fmt.Fprint(reply, `<LastModified>1970-01-01T00:00:00Z</LastModified></Contents>`)
		}
		fmt.Fprint(reply, `</ListBucketResult>`)
		return true
	}))
}
