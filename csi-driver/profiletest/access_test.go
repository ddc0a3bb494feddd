//go:build guest

// Tests of each way to get into a store: keys, tokens, and none.

package profiletest

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
)

// spoilSecret leaves a key that is well formed, and wrong.
func (m *mount) spoilSecret() {
	for key, wrong := range map[string]func() string{
		"secretAccessKey": rand.Text,
		"password":        rand.Text,
		"accountKey":      func() string { return "d3Jvbmc=" },
		"key.json":        func() string { return serviceAccountKey(must(rsa.GenerateKey(rand.Reader, 2048))) },
		"privateKey":      func() string { return string(must(os.ReadFile(trees + "/sshd/tmp/other"))) },
	} {
		if m.secrets[key] != "" {
			m.secrets[key] = wrong()
		}
	}
}

func TestAWrongKeyOrPlaceFailsTheStart(t *testing.T) {
	each(t, byStore, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.spoilSecret()
		m.failsToStart("check the endpoint, the bucket and the keys")

		m = volumeOf(t, profile)
		for _, name := range []string{"bucket", "container", "path"} {
			if m.attributes[name] != "" {
				m.attributes[name] += "-misspelt"
			}
		}
		m.failsToStart("check the endpoint")
	})
}

func TestAnSFTPServerMustHaveAKnownKey(t *testing.T) {
	t.Parallel()
	m := volumeOf(t, "sftp")
	host, _, _ := strings.Cut(m.secrets["knownHosts"], " ")
	m.secrets["knownHosts"] = host + " " + string(must(os.ReadFile(trees+"/sshd/tmp/user.pub")))
	m.failsToStart("key mismatch")
	m.secrets["knownHosts"] = sshKey["knownHosts"]
	m.failsToStart("has no key for " + host)
}

// An operator's profile may use any store of rclone. This one has real folders.
func TestTheCheckOfPlainRcloneTakesAHealthyServer(t *testing.T) {
	t.Parallel()
	m := volumeOf(t, "webdav")
	m.put("file", "old")
	env := m.settings.Profiles["webdav"].Env
	env["RCLONE_CONFIG_STORE_TYPE"] = literal("alias")
	env["RCLONE_CONFIG_STORE_REMOTE"] = literal(`":webdav:"`)
	env["RCLONE_WEBDAV_URL"] = literal(strings.Replace(m.attributes["endpoint"], "//", "//made%20up:made-up%20p%C3%A4ssword%20@", 1))
	equal(t, "the file", m.start().read("file"), "old")
	m.kill()
	m.attributes["path"] += "-misspelt"
	m.failsToStart("directory not found")
}

func TestAPublicBucketIsReadWithNoSecret(t *testing.T) {
	each(t, quickOr("s3", "gcs azure-blob"), func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.store.prefix = public + "/" + m.store.prefix
		m.put("file", "old")
		if azure, isAzure := m.store.objects.(azureObjects); isAzure {
			options := &container.CreateOptions{Access: new(container.PublicAccessTypeContainer)}
			must(azure.CreateContainer(context.Background(), public, options))
			must(azure.UploadBuffer(context.Background(), public, m.store.prefix+"/file", []byte("old"), nil))
			m.attributes["container"] = public
		}
		m.secrets, m.attributes["prefix"], m.attributes["anonymous"] = nil, m.store.prefix, "true"
		equal(t, "the file", m.start().read("file"), "old")
		equal(t, "a write is refused", errors.Is(os.WriteFile(m.path("new"), nil, 0o666), syscall.EROFS), true)
	})
}

func TestAzureTakesASharedAccessSignature(t *testing.T) {
	each(t, quickOr("", "azure-blob"), func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		rights := sas.ContainerPermissions{Read: true, Write: true, Delete: true, List: true, Create: true}
		m.secrets = stringMap{"sasToken": must(azureAdmin().ServiceClient().NewContainerClient(bucket).GetSASURL(rights, time.Now().Add(time.Hour), nil))}
		m.start().write("file", "new")
		m.flush()
		equal(t, "the object", m.stored("file"), "new")
	})
}

func TestEachProviderWorksWithAWSsKeyNamesAndTheBucketInTheEndpoint(t *testing.T) {
	each(t, "aws GCS r2 MinIO ceph", func(t *testing.T, provider string) {
		m := volumeOf(t, "s3")
		m.attributes["provider"] = provider
		m.attributes["endpoint"] += "/" + bucket + "/"
		m.secrets = stringMap{"AWS_ACCESS_KEY_ID": m.secrets["accessKeyID"] + "\n", "AWS_SECRET_ACCESS_KEY": m.secrets["secretAccessKey"]}
		m.store.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
			// Google's front end changes this header.
			if provider == "GCS" {
				request.Header.Set("Accept-Encoding", "identity,gzip(gfe)")
			}
			return false
		}))
		m.put("old", "old")
		m.start().write("new", m.read("old")+"er")
		m.flush()
		equal(t, "the object", m.stored("new"), "older")
	})
}

// tokenService is a stand-in for STS. It hands out the tenant's key with session tokens that expire soon.
type tokenService struct {
	lock sync.Mutex
	// The only token of a pod that it takes.
	accepts  string
	sessions map[string]time.Time
}

const role = "arn:aws:iam::123456789012:role/made-up"

func (s *tokenService) ServeHTTP(reply http.ResponseWriter, request *http.Request) {
	s.lock.Lock()
	defer s.lock.Unlock()
	if request.FormValue("Action") != "AssumeRoleWithWebIdentity" || request.FormValue("RoleArn") != role ||
		request.FormValue("WebIdentityToken") != s.accepts {
		http.Error(reply, "<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>", http.StatusForbidden)
		return
	}
	session, end := s.accepts+"-"+rand.Text(), time.Now().Add(3*time.Second).UTC()
	s.sessions[session] = end.Add(time.Second)
	fmt.Fprintf(reply, `<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>%s</AccessKeyId>
		<SecretAccessKey>%s</SecretAccessKey><SessionToken>%s</SessionToken><Expiration>%s</Expiration>
		</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`,
		"made-up-session-id", "made-up-session-key", session, end.Format(time.RFC3339))
}

// admit answers for SeaweedFS, which does not know these sessions. It signs a live session's request anew.
func (s *tokenService) admit(reply http.ResponseWriter, request *http.Request, body []byte) {
	s.lock.Lock()
	end := s.sessions[request.Header.Get("X-Amz-Security-Token")]
	s.lock.Unlock()
	if time.Now().After(end) || !regexp.MustCompile(`Credential=made-up-session-id/\d+/eu-west-1/`).MatchString(request.Header.Get("Authorization")) {
		http.Error(reply, "<Error><Code>ExpiredToken</Code></Error>", http.StatusBadRequest)
		return
	}
	answer := must(admin.Do(context.Background(), request.Method, request.URL.Path[1:], request.URL.Query(), body))
	for name, values := range answer.Header {
		reply.Header()[name] = values
	}
	reply.WriteHeader(answer.Status)
	reply.Write(answer.Body)
}

func TestAPodsTokenIsExchangedForKeysAndRenewedUnderARunningDaemon(t *testing.T) {
	t.Parallel()
	service := &tokenService{accepts: "first", sessions: map[string]time.Time{}}
	server := httptest.NewServer(service)
	defer server.Close()
	m := volumeOf(t, "s3")
	m.store.intercept.Store(new(func(reply http.ResponseWriter, request *http.Request) bool {
		service.admit(reply, request, must(io.ReadAll(request.Body)))
		return true
	}))
	giveToken := func(token string) {
		m.attributes["csi.storage.k8s.io/serviceAccount.tokens"] = fmt.Sprintf(`{"sts.amazonaws.com": {"token": %q}}`, token)
	}
	m.secrets, m.attributes["role"], m.attributes["stsEndpoint"], m.attributes["region"] = nil, role, server.URL, "eu-west-1"
	giveToken("another pod's")
	m.failsToStart("AccessDenied")
	giveToken("first")
	m.start().write("first", "one")
	m.flush()

	// Only the second token works from here on, and every session of the first has ended.
	giveToken("second")
	ok(t, m.replan())
	service.lock.Lock()
	service.accepts = "second"
	clear(service.sessions)
	service.lock.Unlock()
	waitUntil(t, "a write with new keys", func() bool { return os.WriteFile(m.path("second"), []byte("two"), 0o666) == nil })
	m.flush()
	equal(t, "the objects", m.stored("first")+m.stored("second"), "onetwo")
}

func TestAMountWaitsLongerForItsStoreThanItsStartDoes(t *testing.T) {
	each(t, quickOr("webdav", "s3 gcs azure-blob"), func(t *testing.T, profile string) {
		m := mounted(t, profile)
		m.store.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
			if isUpload(request) {
				m.store.intercept.Store(nil)
				select {
				case <-request.Context().Done():
					t.Error("the daemon gave up on a slow upload")
				// A start waits for 20 s.
				case <-time.After(22 * time.Second):
				}
			}
			return false
		}))
		m.write("file", "new")
		waitUntil(t, "the upload", func() bool { return m.stored("file") == "new" })
	})
}
