//go:build guest

// The servers besides S3 and SSH: Go's own for WebDAV, fake-gcs-server, and Azurite. All keys are made up.

package profiletest

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"golang.org/x/net/webdav"
)

const (
	webdavEndpoint = "http://127.0.0.1:8081"
	gcsEndpoint    = "http://127.0.0.1:8082"
	azureEndpoint  = "http://127.0.0.1:8083"

	webdavUser, webdavPassword = "made up", "made-up pässword "
	azureAccount, azureKey     = "madeup", "bWFkZS11cC1rZXk="
	googleToken                = "made-up-token"
)

// storeFor returns a store of the kind that a profile mounts.
func storeFor(t *testing.T, profile string) *store {
	s := newStore(t)
	switch profile {
	case "webdav":
		s.upstream, s.objects = webdavEndpoint, files(trees+"/webdav")
	case "sftp":
		s.objects = files(trees + "/sftp")
	case "sshfs":
		s.objects = files(trees + "/sshd/scratch")
	case "gcs":
		s.upstream, s.objects = gcsEndpoint, gcsObjects{}
	case "azure-blob":
		s.upstream, s.objects = azureEndpoint, azureObjects{azureAdmin()}
	}
	if root, hasFolders := s.objects.(files); hasFolders {
		check(os.MkdirAll(root.file(s.prefix), 0o755))
		if profile == "sftp" {
			s.mountOnSSHServer(root.file(s.prefix))
		}
	}
	return s
}

// access returns a volume's attributes and Secret, and the store's folder as rclone's cache names it.
func (s *store) access(profile string) (attributes, secrets stringMap, cached string) {
	switch profile {
	case "webdav":
		return stringMap{"endpoint": s.server.URL + "/dav/ann@example.test", "path": s.prefix},
			stringMap{"username": webdavUser + "\n", "password": webdavPassword + "\r\n"}, s.prefix
	case "sshfs", "sftp":
		address := sshAddress
		if profile == "sftp" {
			address = s.relaySSH()
		}
		knownHosts := strings.Replace(sshKey["knownHosts"], ":2222", address[strings.Index(address, ":"):], 1)
		return stringMap{"endpoint": "ssh://" + address, "user": "root", "path": "/scratch/" + s.prefix},
			stringMap{"privateKey": sshKey["privateKey"], "knownHosts": knownHosts}, "scratch/" + s.prefix
	case "gcs":
		attributes = stringMap{"endpoint": s.server.URL, "tokenEndpoint": s.server.URL + "/token", "bucket": bucket}
		secrets = stringMap{"key.json": serviceAccountKey(googleKey())}
	case "azure-blob":
		attributes = stringMap{"endpoint": s.server.URL + "/" + azureAccount, "account": azureAccount, "container": bucket}
		secrets = stringMap{"accountKey": azureKey + "\n"}
	default:
		attributes = stringMap{"endpoint": s.server.URL, "bucket": bucket}
		secrets = stringMap{"accessKeyID": tenantKey["accessKeyID"], "secretAccessKey": tenantKey["secretAccessKey"]}
	}
	attributes["prefix"] = s.prefix
	return attributes, secrets, bucket + "/" + s.prefix
}

func startWebDAVServer() {
	check(os.Mkdir(trees+"/webdav", 0o755))
	server := &webdav.Handler{Prefix: "/dav/ann@example.test", FileSystem: webdav.Dir(trees + "/webdav"), LockSystem: webdav.NewMemLS()}
	listener := must(net.Listen("tcp", strings.TrimPrefix(webdavEndpoint, "http://")))
	go http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		if user, password, _ := request.BasicAuth(); user != webdavUser || password != webdavPassword {
			reply.WriteHeader(http.StatusUnauthorized)
			return
		}
		server.ServeHTTP(reply, request)
	}))
}

// files is the folder that a server serves.
type files string

func (f files) file(path string) string { return filepath.Join(string(f), path) }
func (f files) delete(path string)      { check(os.Remove(f.file(path))) }

// save dates a new file back, because these servers tell versions of one size apart only by whole seconds.
func (f files) save(path, content string) {
	_, err := os.Stat(f.file(path))
	check(os.MkdirAll(filepath.Dir(f.file(path)), 0o755))
	check(os.WriteFile(f.file(path), []byte(content), 0o644))
	if err != nil {
		check(os.Chtimes(f.file(path), time.Time{}, time.Now().Add(-time.Hour)))
	}
}

func (f files) load(path string) string {
	if content, err := os.ReadFile(f.file(path)); err == nil {
		return string(content)
	}
	return missing
}

func (f files) list(prefix string) (paths []string) {
	filepath.WalkDir(f.file(prefix), func(file string, entry fs.DirEntry, err error) error {
		if err == nil {
			paths = append(paths, file[len(f)+1:]+map[bool]string{true: "/"}[entry.IsDir()])
		}
		return nil
	})
	return paths
}

func startGCSServer() {
	startServer(exec.Command("fake-gcs-server", "-backend=memory", "-scheme=http", "-host=127.0.0.1", "-port=8082", "-log-level=error"),
		strings.TrimPrefix(gcsEndpoint, "http://"))
	gcsObjects{}.ask(http.MethodPost, "/storage/v1/b", `{"name": "`+bucket+`"}`)
}

var googleKey = sync.OnceValue(func() *rsa.PrivateKey { return must(rsa.GenerateKey(rand.Reader, 2048)) })

// serviceAccountKey names a token service that does not exist. The profile's must replace it.
func serviceAccountKey(key *rsa.PrivateKey) string {
	text := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))})
	return string(must(json.Marshal(stringMap{
		"type": "service_account", "client_email": "made-up@example.test", "private_key": string(text), "token_uri": "http://127.0.0.1:1/token",
	})))
}

func isSignedWithGoogleKey(token string) bool {
	end := strings.LastIndex(token, ".")
	signature, _ := base64.RawURLEncoding.DecodeString(token[end+1:])
	sum := sha256.Sum256([]byte(token[:max(end, 0)]))
	return rsa.VerifyPKCS1v15(&googleKey().PublicKey, crypto.SHA256, sum[:], signature) == nil
}

// actAsGoogle adds what fake-gcs-server lacks: a token service, and a check of the token. It returns true if it
// has answered.
func actAsGoogle(reply http.ResponseWriter, request *http.Request, body []byte) bool {
	if request.URL.Path == "/token" {
		if isSignedWithGoogleKey(must(url.ParseQuery(string(body))).Get("assertion")) {
			fmt.Fprintf(reply, `{"access_token": %q, "token_type": "Bearer", "expires_in": 3600}`, googleToken)
			return true
		}
	} else if token := request.Header.Get("Authorization"); token == "Bearer "+googleToken ||
		token == "" && request.Method == http.MethodGet && strings.Contains(request.URL.String(), public) {
		return false
	}
	http.Error(reply, "invalid_grant", http.StatusUnauthorized)
	return true
}

type gcsObjects struct{}

const gcsObjectsPath = "/storage/v1/b/" + bucket + "/o"

func (gcsObjects) ask(method, path, body string) string {
	response := must(http.DefaultClient.Do(must(http.NewRequest(method, gcsEndpoint+path, strings.NewReader(body)))))
	defer response.Body.Close()
	return contentOf(response.StatusCode, must(io.ReadAll(response.Body)))
}

func (o gcsObjects) save(path, content string) {
	o.ask(http.MethodPost, "/upload"+gcsObjectsPath+"?uploadType=media&name="+url.QueryEscape(path), content)
}

func (o gcsObjects) load(path string) string {
	return o.ask(http.MethodGet, gcsObjectsPath+"/"+url.PathEscape(path)+"?alt=media", "")
}

func (o gcsObjects) delete(path string) {
	o.ask(http.MethodDelete, gcsObjectsPath+"/"+url.PathEscape(path), "")
}

func (o gcsObjects) list(prefix string) (paths []string) {
	var listing struct{ Items []struct{ Name string } }
	check(json.Unmarshal([]byte(o.ask(http.MethodGet, gcsObjectsPath+"?prefix="+url.QueryEscape(prefix), "")), &listing))
	for _, item := range listing.Items {
		paths = append(paths, item.Name)
	}
	return paths
}

func startAzurite() {
	server := exec.Command("azurite-blob", "--blobHost=127.0.0.1", "--blobPort=8083", "--inMemoryPersistence", "--disableTelemetry",
		"--skipApiVersionCheck", "--silent")
	server.Env = append(os.Environ(), "AZURITE_ACCOUNTS="+azureAccount+":"+azureKey)
	startServer(server, strings.TrimPrefix(azureEndpoint, "http://"))
	must(azureAdmin().CreateContainer(context.Background(), bucket, nil))
}

func azureAdmin() *azblob.Client {
	return must(azblob.NewClientWithSharedKeyCredential(azureEndpoint+"/"+azureAccount, must(azblob.NewSharedKeyCredential(azureAccount, azureKey)), nil))
}

type azureObjects struct{ *azblob.Client }

func (o azureObjects) save(path, content string) {
	must(o.UploadBuffer(context.Background(), bucket, path, []byte(content), nil))
}

func (o azureObjects) load(path string) string {
	reply, err := o.DownloadStream(context.Background(), bucket, path, nil)
	if bloberror.HasCode(err, bloberror.BlobNotFound) {
		return missing
	}
	defer must(reply, err).Body.Close()
	return string(must(io.ReadAll(reply.Body)))
}

func (o azureObjects) delete(path string) {
	must(o.DeleteBlob(context.Background(), bucket, path, nil))
}

func (o azureObjects) list(prefix string) (paths []string) {
	page := must(o.NewListBlobsFlatPager(bucket, &azblob.ListBlobsFlatOptions{Prefix: &prefix}).NextPage(context.Background()))
	for _, blob := range page.Segment.BlobItems {
		paths = append(paths, *blob.Name)
	}
	return paths
}
