//go:build guest

// Tests that volumes mount with the spellings that people use.

package profiletest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"
)

// The key of every volume here may use only its prefix.
func TestAnyPrefixOrPathIsMounted(t *testing.T) {
	each(t, overS3+" sshfs"+quickOr("", "gcs azure-blob webdav sftp"), func(t *testing.T, profile string) {
		for written, folder := range (stringMap{
			"data/": "data", "/a//b/./\n": "a/b", "my reports": "my reports", "été 2026/報告": "été 2026/報告",
			`-o,a=b:c"'&#%41+?*`: `-o,a=b:c"'&#%41+?*`, "$(MOUNTWARDEN_SECRETS)": "$(MOUNTWARDEN_SECRETS)",
		}) {
			m := volumeOf(t, profile)
			m.attributes[m.folderAttribute()] += "/" + written
			m.put(folder+"/sub/old", "old")
			m.start()
			equal(t, "reading under "+folder, m.read("sub/old"), "old")
			m.write("new", "new")
			m.flush()
			equal(t, "writing under "+folder, m.stored(folder+"/new"), "new")
			m.kill()
		}
	})
}

func TestTheVeryPrefixOfAKeyIsMountedEvenIfItIsEmpty(t *testing.T) {
	each(t, overS3, func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.put("file", "old")
		m.attributes["prefix"], m.attributes["bucket"] = tenant, "s3://"+bucket+"/"
		equal(t, "the file", m.start().read(strings.TrimPrefix(m.store.prefix, tenant)+"/file"), "old")
		m.kill()
		m.attributes["prefix"] = m.store.prefix + "/unused"
		equal(t, "files", len(must(os.ReadDir(m.start().path("")))), 0)
	})
}

func TestAKeyThatMayNotUseThePrefixFailsTheStart(t *testing.T) {
	each(t, overS3, func(t *testing.T, profile string) {
		for _, prefix := range []string{"others", "other team"} {
			m := volumeOf(t, profile)
			m.attributes["prefix"] = prefix
			m.failsToStart("Access")
		}
	})
}

func TestAnSSHKeyIsTakenHoweverItWasPasted(t *testing.T) {
	t.Parallel()
	for how, change := range map[string]func(string) string{
		"with no final newline": strings.TrimSpace,
		"from Windows":          func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") },
		"indented":              func(text string) string { return "\n  " + strings.ReplaceAll(text, "\n", "\n  ") },
	} {
		for _, profile := range []string{"sshfs", "sftp"} {
			m := volumeOf(t, profile)
			for key, value := range m.secrets {
				m.secrets[key] = change(value)
			}
			m.attributes["endpoint"], m.attributes["path"] = strings.Replace(m.attributes["endpoint"], "ssh:", "SFTP:", 1)+"/", "~/"+m.store.prefix
			m.put("file", "old")
			equal(t, profile+" "+how, m.start().read("file"), "old")
		}
	}
}

func TestTwoHundredOpenFilesFitTheDefaultMemory(t *testing.T) {
	each(t, overS3+" sshfs"+quickOr("", "gcs azure-blob webdav sftp"), func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		content := noise(3 << 20)
		for i := range 200 {
			m.put(fmt.Sprint("file", i), content)
		}
		m.start()
		var readers sync.WaitGroup
		for i := range 200 {
			file := must(os.Open(m.path(fmt.Sprint("file", i))))
			defer file.Close()
			readers.Go(func() {
				start := make([]byte, 256<<10)
				if _, err := io.ReadFull(file, start); err != nil || string(start) != content[:len(start)] {
					t.Errorf("file%d was misread: %v", i, err)
				}
			})
		}
		m.fitsItsMemory(peakDuring(m.ownMemory, readers.Wait))
	})
}

// serveTLS serves the store on an extra TLS address, and returns its CA certificate.
func (s *store) serveTLS() (server *httptest.Server, authority string) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	certificate := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	server = httptest.NewUnstartedServer(s)
	server.EnableHTTP2 = true
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}}, NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	s.t.Cleanup(server.Close)
	return server, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))
}

func (m *mount) trust(authority string) {
	withBundle := m.settings.Profiles[m.profile]
	withBundle.CABundle = authority
	m.settings.Profiles[m.profile] = withBundle
}

// The test adds a made-up CA to the runtime's roots, in place of a public one.
func TestACABundleAddsToThePublicRoots(t *testing.T) {
	each(t, overS3, func(t *testing.T, profile string) {
		s := newStore(t)
		s.put("file", "old")
		public, publicCA := s.serveTLS()
		private, privateCA := s.serveTLS()
		unknown, _ := s.serveTLS()
		for _, server := range []*httptest.Server{public, private, unknown} {
			m := newVolume(s, profile)
			roots := m.root + "/etc/ssl/certs/ca-certificates.crt"
			check(os.WriteFile(roots, append(must(os.ReadFile(roots)), publicCA...), 0o644))
			m.trust(privateCA)
			m.attributes["endpoint"] = server.URL
			if server == unknown {
				m.failsToStart(map[bool]string{false: "unknown authority", true: "Unable to connect"}[profile == "s3fs"])
			} else {
				equal(t, "the file", m.start().read("file"), "old")
			}
			m.kill()
		}
	})
}

func TestAWholeBucketIsMountedEvenWhereItsRootAnswersAsAnObject(t *testing.T) {
	each(t, "rclone-s3 s3fs", func(t *testing.T, profile string) {
		m := volumeOf(t, profile)
		m.store.intercept.Store(new(func(_ http.ResponseWriter, request *http.Request) bool {
			return request.Method == http.MethodHead && request.URL.Path == "/"+bucket+"//"
		}))
		m.put("file", "stored")
		delete(m.attributes, "prefix")
		m.secrets = stringMap{"accessKeyID": admin.KeyID, "secretAccessKey": admin.Key}
		equal(t, "the file", m.start().read(m.store.prefix+"/file"), "stored")
	})
}
