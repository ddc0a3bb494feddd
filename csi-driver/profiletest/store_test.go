//go:build guest

// Each test has a proxy in front of its store's server, which imitates the quirks and faults of real stores.
// The S3 server is SeaweedFS.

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
	// Anyone may read this prefix.
	public = "public"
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
		map[string]any{"name": "anonymous", "actions": []string{"Read:" + bucket + "/" + public + "/*", "List:" + bucket + "/" + public + "/*"}},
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
	// The server behind the proxy, and another client's access to it.
	upstream string
	objects

	isDown, corruptsUploads atomic.Bool
	refusesWrites           fault
	// ETags are not MD5s, as with SSE-KMS.
	hasOpaqueETags atomic.Bool
	delay          atomic.Int64
	// If set, it sees each request first. It returns true if it has answered.
	intercept atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]

	lock     sync.Mutex
	requests map[string]int
	markers  map[string]bool
}

// objects is access to a server by whole path.
type objects interface {
	save(path, content string)
	// load returns missing if there is no such object.
	load(path string) string
	delete(path string)
	// list returns the paths that begin with a prefix. It includes the markers of folders.
	list(prefix string) []string
}

// fault is a switch that may have to do more than tell the proxy.
type fault struct {
	atomic.Bool
	apply func(isOn bool)
}

func (f *fault) Store(isOn bool) {
	if f.Swap(isOn) != isOn && f.apply != nil {
		f.apply(isOn)
	}
}

// newStore returns an S3 store.
func newStore(t *testing.T) *store {
	s := &store{t: t, prefix: fmt.Sprint(tenant, "/", folders.Add(1)), requests: map[string]int{}, markers: map[string]bool{}}
	s.server, s.upstream, s.objects = httptest.NewServer(s), admin.Endpoint, s3Objects{}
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
	request.Body = io.NopCloser(bytes.NewReader(body))
	isMarker := s.upstream == admin.Endpoint && strings.HasSuffix(request.URL.Path, "/") && request.URL.Path != "/"+bucket+"/"
	s.lock.Lock()
	s.requests[request.Method]++
	s.markers[request.URL.Path] = s.markers[request.URL.Path] || request.Method == http.MethodPut
	isMarked := s.markers[request.URL.Path]
	s.lock.Unlock()

	switch intercept := s.intercept.Load(); {
	case intercept != nil && (*intercept)(reply, request):
	case s.upstream == gcsEndpoint && actAsGoogle(reply, request, body):
	case s.refusesWrites.Load() && !slices.Contains([]string{http.MethodGet, http.MethodHead, "PROPFIND"}, request.Method):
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
		s.forward(reply, request)
	}
}

func (s *store) forward(reply http.ResponseWriter, request *http.Request) {
	(&httputil.ReverseProxy{
		// Keep the Host header, because it is signed.
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", strings.TrimPrefix(s.upstream, "http://")
			if r.In.TLS != nil {
				// fake-gcs-server puts the scheme in its links.
				r.Out.Header.Set("X-Forwarded-Proto", "https")
			}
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

// put imitates another node's write.
func (s *store) put(name, content string) { s.save(s.prefix+"/"+name, content) }
func (s *store) get(name string) string   { return s.load(s.prefix + "/" + name) }
func (s *store) remove(name string)       { s.delete(s.prefix + "/" + name) }

const missing = "(missing)"

// names lists the objects, without folder markers.
func (s *store) names() (names []string) {
	for _, path := range s.list(s.prefix + "/") {
		if !strings.HasSuffix(path, "/") {
			names = append(names, strings.TrimPrefix(path, s.prefix+"/"))
		}
	}
	slices.Sort(names)
	return names
}

type s3Objects struct{}

func (s3Objects) ask(method, path string, query url.Values, body string) string {
	reply := must(admin.Do(context.Background(), method, path, query, []byte(body)))
	return contentOf(reply.Status, reply.Body)
}

func contentOf(status int, body []byte) string {
	if status == http.StatusNotFound {
		return missing
	} else if status >= http.StatusMultipleChoices {
		log.Panicf("the server answered %d: %s", status, body)
	}
	return string(body)
}

func (o s3Objects) save(path, content string) { o.ask(http.MethodPut, bucket+"/"+path, nil, content) }
func (o s3Objects) load(path string) string   { return o.ask(http.MethodGet, bucket+"/"+path, nil, "") }
func (o s3Objects) delete(path string)        { o.ask(http.MethodDelete, bucket+"/"+path, nil, "") }

func (o s3Objects) list(prefix string) []string {
	var listing struct {
		Keys []string `xml:"Contents>Key"`
	}
	check(xml.Unmarshal([]byte(o.ask(http.MethodGet, bucket, url.Values{"prefix": {prefix}, "max-keys": {"1000"}}, "")), &listing))
	return listing.Keys
}

// fill makes the proxy simulate a folder of empty objects. Creating them would take minutes.
func (s *store) fill(folder string, count int) {
	prefix := s.prefix + "/" + folder + "/"
	if _, hasFolders := s.objects.(files); hasFolders {
		for i := range count {
			s.put(fmt.Sprintf("%s/object-%08d", folder, i), "")
		}
		return
	}
	s.put(folder+"/first", "")
	s.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
		query := request.URL.Query()
		if number, isOurs := strings.CutPrefix(request.URL.Path, "/"+bucket+"/"+prefix+"object-"); isOurs {
			if _, err := strconv.Atoi(number); err != nil || request.Method == http.MethodDelete {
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
		last, _ := strconv.Atoi(strings.TrimPrefix(query.Get("marker")+query.Get("pageToken"), prefix+"object-"))
		format, end, next := listings[s.upstream], min(last+1000, count), ""
		if end < count {
			next = fmt.Sprintf("%sobject-%08d", prefix, end)
		}
		var items []string
		for number := last + 1; number <= end; number++ {
			items = append(items, fmt.Sprintf(format.item, fmt.Sprintf("%sobject-%08d", prefix, number), number))
		}
		strings.NewReplacer("PREFIX", prefix, "MORE", fmt.Sprint(end < count), "NEXT", next, "ITEMS", strings.Join(items, format.separator)).
			WriteString(reply, format.page)
		return true
	}))
}

var listings = map[string]struct{ page, item, separator string }{
	admin.Endpoint: {
		page: `<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><Prefix>PREFIX</Prefix>` +
			`<IsTruncated>MORE</IsTruncated><NextMarker>NEXT</NextMarker>ITEMS</ListBucketResult>`,
		item: `<Contents><Key>%s</Key><Size>1</Size><ETag>"%032x"</ETag><LastModified>1970-01-01T00:00:00Z</LastModified></Contents>`,
	},
	gcsEndpoint: {
		page:      `{"nextPageToken": "NEXT", "items": [ITEMS]}`,
		item:      `{"name": "%s", "size": "1", "md5Hash": "%022d==", "updated": "1970-01-01T00:00:00Z", "mediaLink": "https://storage.test/download/storage/v1/b/bucket/o/%[1]s?generation=1700000000000000&alt=media"}`,
		separator: ",",
	},
	azureEndpoint: {
		page: `<EnumerationResults><Prefix>PREFIX</Prefix><Blobs>ITEMS</Blobs><NextMarker>NEXT</NextMarker></EnumerationResults>`,
		item: `<Blob><Name>%s</Name><Properties><Content-Length>1</Content-Length><Content-MD5>%022d==</Content-MD5></Properties></Blob>`,
	},
}

func isUpload(request *http.Request) bool {
	return request.Method == http.MethodPut || strings.HasPrefix(request.URL.Path, "/upload/")
}

// isRename is true of the request that gives an object its new name.
func isRename(request *http.Request) bool {
	return request.Method == "MOVE" || strings.Contains(request.URL.Path, "/rewriteTo/") ||
		request.Header.Get("X-Amz-Copy-Source")+request.Header.Get("X-Ms-Copy-Source") != ""
}
