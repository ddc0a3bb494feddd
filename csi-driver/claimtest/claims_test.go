//go:build guest

package claimtest

import (
	"crypto/ed25519"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sync/errgroup"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const byName = "${pvc.namespace}/${pvc.name}"

var keys = stringMap{"accessKeyID": store.KeyID, "secretAccessKey": store.Key}

// inBucket takes further parameters as pairs.
func inBucket(pairs ...string) stringMap {
	parameters := stringMap{"profile": "s3", "endpoint": store.Endpoint, "bucket": "bucket"}
	for i := 0; i < len(pairs); i += 2 {
		parameters[pairs[i]] = pairs[i+1]
	}
	return parameters
}

func prefixOf(volume *v1.PersistentVolume) string {
	return volume.Spec.CSI.VolumeAttributes["prefix"]
}

func (t team) put(objects ...string) {
	var all errgroup.Group
	all.SetLimit(8)
	for _, key := range objects {
		all.Go(func() error {
			if !eventually(func() bool { return request(http.MethodPut, "bucket/"+key, "data") }) {
				return fmt.Errorf("cannot put %s", key)
			}
			return nil
		})
	}
	check(all.Wait())
}

func (t team) expectObjects(prefix string, want int) {
	t.Helper()
	reply := must(store.Do(t.Context(), http.MethodGet, "bucket", url.Values{"list-type": {"2"}, "prefix": {prefix}}, nil))
	if got := strings.Count(string(reply.Body), "<Key>"); reply.Status != http.StatusOK || got != want {
		t.Errorf("%s has %d objects, want %d: %.600s", prefix, got, want, reply.Body)
	}
}

// It restarts the provisioner, so it does not run in parallel.
func TestADeletionPagesThroughALargePrefixAndResumesAfterAKill(t *testing.T) {
	var deletions atomic.Int32
	proxy, killed := httputil.NewSingleHostReverseProxy(must(url.Parse(store.Endpoint))), make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		if request.Method == http.MethodDelete && deletions.Add(1) == 200 {
			// As when its container is killed, the command ends too.
			shell(fmt.Sprintf("kill -9 %d $(cat /proc/%[1]d/task/*/children)", provisioner.Process.Pid))
			close(killed)
		}
		proxy.ServeHTTP(reply, request)
	}))
	defer server.Close()
	team := newTeam(t, "large", inBucket("endpoint", server.URL), keys, "")
	volume := team.bind("data")
	var objects []string
	for number := range 2400 {
		objects = append(objects, fmt.Sprintf("%s/%d/%d", prefixOf(volume), number%3, number))
	}
	team.put(objects...)
	team.deleteClaim("data")
	<-killed
	provisioner.Wait()
	team.expectObjects("large/", 1000)
	must(team.volume(volume.Name))

	startProvisioner()
	team.awaitGone(volume)
	team.expectObjects("large/", 0)
	// The library may repeat a deletion after its volume has gone.
	team.waitUntil("the secrets to go", func() bool { return len(must(filepath.Glob("work/rclone/run/secrets/*"))) == 0 })
}

// It restarts the provisioner too.
func TestAHealthyProvisionerLogsNoWarning(t *testing.T) {
	check(provisioner.Process.Kill())
	provisioner.Wait()
	before := len(must(os.ReadFile("provisioner.log")))
	startProvisioner()
	team := newTeam(t, "healthy", inBucket(), keys, "")
	volume := team.bind("data")
	team.deleteClaim("data")
	team.awaitGone(volume)
	// Kubernetes' libraries begin a line with its level's letter.
	logged := must(os.ReadFile("provisioner.log"))[before:]
	if regexp.MustCompile(`(?m)^[WEF]\d{4} | (WARN|ERROR) `).Match(logged) || !strings.Contains(string(logged), "INFO deleted") {
		t.Errorf("it logged:\n%s", logged)
	}
}

func TestDeleteRemovesAClaimsObjectsAndNotThoseOfASiblingWhoseNameBeginsAlike(t *testing.T) {
	t.Parallel()
	for _, profile := range []string{"s3", "rclone-s3", "s3fs"} {
		t.Run(profile, func(t *testing.T) {
			team := newTeam(t, profile, inBucket("profile", profile, "prefix", "/my claims/", "pathTemplate", byName), keys, "")
			volume, base := team.bind("data"), "my claims/"+profile+"/"
			team.bind("data-2")
			team.put(base+"data/a", base+"data/deep/b c", base+"data-2/a", base+"data.txt")
			team.deleteClaim("data")
			team.awaitGone(volume)
			team.expectObjects(base+"data/", 0)
			team.expectObjects(base, 2)
		})
	}
}

func TestAClaimGetsAFolderOfAFileServer(t *testing.T) {
	t.Parallel()
	_, key := must2(ed25519.GenerateKey(nil))
	private := string(pem.EncodeToMemory(must(ssh.MarshalPrivateKey(key, ""))))
	public := string(ssh.MarshalAuthorizedKey(must(ssh.NewPublicKey(key.Public()))))
	check(os.WriteFile("ssh.key", []byte(private), 0o600))
	check(os.WriteFile("ssh.pub", []byte(public), 0o600))
	check(os.Mkdir("files", 0o755))
	const served = " files --config= --dir-cache-time 10ms --addr 127.0.0.1:"
	start("webdav", "rclone serve webdav"+served+"7001 --user team --pass made-up-password")
	start("sftp", "rclone serve sftp"+served+"7002 --key ssh.key --authorized-keys ssh.pub")

	for profile, parameters := range map[string]stringMap{
		"webdav": {"endpoint": "http://127.0.0.1:7001"},
		"sftp":   {"endpoint": "ssh://127.0.0.1:7002", "user": "team"},
		"sshfs":  {"endpoint": "ssh://127.0.0.1:7002", "user": "team"},
	} {
		t.Run(profile, func(t *testing.T) {
			if !eventually(func() bool { return listens("127.0.0.1:7001") && listens("127.0.0.1:7002") }) {
				t.Fatal("the servers do not listen")
			}
			parameters["profile"], parameters["path"], parameters["pathTemplate"] = profile, "/claims", byName
			keys := stringMap{"username": "team", "password": "made-up-password", "privateKey": private, "knownHosts": "[127.0.0.1]:7002 " + public}
			team := newTeam(t, profile, parameters, keys, "")
			volume := team.bind("data")
			team.bind("data-2")
			inFolder := "cd files/claims/" + profile + ";"
			shell(inFolder + "mkdir data/deep; touch data/deep/a data-2/b")
			team.deleteClaim("data")
			team.awaitGone(volume)
			if left := shell(inFolder + "find . -mindepth 1"); left != "./data-2\n./data-2/b" {
				t.Errorf("left: %q", left)
			}
		})
	}
}

func must2[A, B any](a A, b B, err error) (A, B) {
	check(err)
	return a, b
}

func TestRetainKeepsTheDataAndAClaimThatIsMadeAgainGetsAnotherPrefix(t *testing.T) {
	t.Parallel()
	team := newTeam(t, "retain", inBucket(), keys, `"reclaimPolicy": "Retain",`)
	first := team.bind("data")
	team.put(prefixOf(first) + "/a")
	team.deleteClaim("data")
	second := team.bind("data")
	team.expectObjects(prefixOf(second)+"/", 0)
	team.deleteVolume(first.Name)
	team.awaitGone(first)
	team.expectObjects(prefixOf(first)+"/", 1)
	if mode := second.Spec.AccessModes[0]; mode != v1.ReadWriteMany {
		t.Errorf("kubelet would send the mode %s", mode)
	}
}

func TestATemplateOfNamesGivesRetainedDataBackOnlyWhenItsVolumeIsGone(t *testing.T) {
	t.Parallel()
	team := newTeam(t, "again", inBucket("pathTemplate", byName), keys, `"reclaimPolicy": "Retain",`)
	first := team.bind("data")
	team.put("again/data/a")
	team.deleteClaim("data")
	team.request("data")
	team.awaitWarning("data", "overlaps that of the PersistentVolume "+first.Name)
	team.deleteVolume(first.Name)
	team.expectObjects(prefixOf(team.awaitBound("data"))+"/", 1)
}

func TestAClaimGetsNoFolderThatHoldsThatOfAnotherClass(t *testing.T) {
	t.Parallel()
	inner := newTeam(t, "inner", inBucket("prefix", "outer/data"), keys, "").bind("data")
	outer := newTeam(t, "outer", inBucket("pathTemplate", byName), keys, "")
	outer.request("data")
	outer.awaitWarning("data", "overlaps that of the PersistentVolume "+inner.Name)
}

func TestAnOperatorsVolumeIsNeverDeletedAndKeepsTheDataThatItMounts(t *testing.T) {
	t.Parallel()
	team := newTeam(t, "static", inBucket(), keys, "")
	own := team.bind("data")
	team.put(prefixOf(own)+"/a", "static/other/a")
	write := func(name, prefix string, meta metav1.ObjectMeta) *v1.PersistentVolume {
		meta.Name = name
		volume := &v1.PersistentVolume{ObjectMeta: meta, Spec: *own.Spec.DeepCopy()}
		volume.Spec.CSI.VolumeAttributes["prefix"] = prefix
		// Its claim is gone, so it is released at once.
		volume.Spec.ClaimRef.Name = "gone"
		return must(api.CoreV1().PersistentVolumes().Create(t.Context(), volume, metav1.CreateOptions{}))
	}
	write("by-hand", prefixOf(own), metav1.ObjectMeta{Annotations: own.Annotations})
	write("edited", "static/other", metav1.ObjectMeta{Annotations: own.Annotations, Labels: own.Labels})
	team.awaitWarning("edited", "does not end with the claim's folder")
	team.deleteClaim("data")
	team.awaitWarning(own.Name, "holds the data of the PersistentVolume by-hand")
	team.expectObjects("static/", 2)
	if warnings := team.warnings("by-hand"); warnings != "" {
		t.Errorf("the provisioner has tried to delete it: %s", warnings)
	}

	team.deleteVolume("by-hand")
	team.awaitGone(own)
	team.expectObjects("static/", 1)
}

func TestTheDataGoesEvenIfTheClassAndTheVolumeAreDeletedBeforeTheClaim(t *testing.T) {
	t.Parallel()
	parameters := inBucket("csi.storage.k8s.io/provisioner-secret-name", "admin", "csi.storage.k8s.io/provisioner-secret-namespace", "default")
	team := newTeam(t, "order", parameters, stringMap{"accessKeyID": "for-nodes", "secretAccessKey": "made-up-other"}, "")
	team.request("data")
	team.awaitWarning("data", "cannot read the Secret default/admin")
	admin := &v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "admin"}, StringData: keys}
	must(api.CoreV1().Secrets("default").Create(t.Context(), admin, metav1.CreateOptions{}))
	volume := team.awaitBound("data")
	if got := *volume.Spec.CSI.NodePublishSecretRef; got != (v1.SecretReference{Namespace: "order", Name: "order"}) {
		t.Errorf("nodes get the Secret %v", got)
	}
	team.put(prefixOf(volume) + "/a")
	check(api.StorageV1().StorageClasses().Delete(t.Context(), "order", metav1.DeleteOptions{}))
	team.deleteVolume(volume.Name)
	team.deleteClaim("data")
	team.awaitGone(volume)
	team.expectObjects("order/", 0)
}

func TestWithWorkloadIdentityTheProvisionerPresentsItsOwnToken(t *testing.T) {
	t.Parallel()
	tokenService := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{
			Token: request.FormValue("WebIdentityToken"), Audiences: []string{"sts.amazonaws.com"},
		}}
		review = must(api.AuthenticationV1().TokenReviews().Create(t.Context(), review, metav1.CreateOptions{}))
		if review.Status.User.Username != "system:serviceaccount:kube-system:mountwarden-provisioner" {
			reply.WriteHeader(http.StatusForbidden)
			return
		}
		fmt.Fprintf(reply, `<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
			<AccessKeyId>%s</AccessKeyId><SecretAccessKey>%s</SecretAccessKey><SessionToken/><Expiration>2100-01-01T00:00:00Z</Expiration>
			</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`, store.KeyID, store.Key)
	}))
	defer tokenService.Close()
	team := newTeam(t, "identity", inBucket("role", "arn:aws:iam::1:role/made-up", "stsEndpoint", tokenService.URL), nil, "")
	volume := team.bind("data")
	team.put(prefixOf(volume) + "/a")
	team.deleteClaim("data")
	team.awaitGone(volume)
	team.expectObjects("identity/", 0)
}

func TestAClaimOfAStoreCanBeExpanded(t *testing.T) {
	t.Parallel()
	team := newTeam(t, "expand", inBucket(), keys, `"allowVolumeExpansion": true,`)
	team.bind("data")
	patch := []byte(`{"spec": {"resources": {"requests": {"storage": "2Gi"}}}}`)
	must(api.CoreV1().PersistentVolumeClaims("expand").Patch(t.Context(), "data", types.MergePatchType, patch, metav1.PatchOptions{}))
	team.waitUntil("the expansion", func() bool { return must(team.claim("data")).Status.Capacity.Storage().String() == "2Gi" })
}

func TestAMistakeShowsOnTheClaim(t *testing.T) {
	t.Parallel()
	must(api.CoreV1().Nodes().Create(t.Context(), &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "n1", Labels: stringMap{v1.LabelHostname: "n1"}},
	}, metav1.CreateOptions{}))
	const waits = `"volumeBindingMode": "WaitForFirstConsumer",`
	const elsewhere = `"allowedTopologies": [{"matchLabelExpressions": [{"key": "disk", "values": ["yes"]}]}],`
	plain := func(*v1.PersistentVolumeClaim) {}
	onNode := func(claim *v1.PersistentVolumeClaim) {
		claim.Annotations = stringMap{"volume.kubernetes.io/selected-node": "n1"}
	}
	cloned := func(claim *v1.PersistentVolumeClaim) {
		claim.Spec.DataSource = &v1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "other"}
	}
	for name, test := range map[string]struct {
		parameters, keys stringMap
		fields           string
		edit             func(*v1.PersistentVolumeClaim)
		want             string
	}{
		"typo":        {inBucket("bukcet", "b"), keys, "", plain, `attribute "bukcet" is not allowed`},
		"no-pod-yet":  {inBucket("memory", "1"), keys, waits, plain, "attribute memory"},
		"option":      {inBucket(), keys, `"mountOptions": ["nonesuch"],`, plain, "nonesuch"},
		"no-secret":   {inBucket(), nil, "", plain, "node-publish-secret-name"},
		"no-key":      {inBucket(), stringMap{"accessKeyID": "a"}, "", plain, "the key secretAccessKey is missing; give the class a Secret"},
		"wrong-key":   {inBucket(), stringMap{"accessKeyID": store.KeyID, "secretAccessKey": "made-up-wrong"}, "", plain, "SignatureDoesNotMatch"},
		"no-bucket":   {inBucket("bucket", "nonesuch"), keys, "", plain, "nonesuch"},
		"clone":       {inBucket(), keys, "", cloned, "dataSource"},
		"no-roots":    {stringMap{"localPath": "/disk"}, nil, waits, onNode, "agent.sourceRoots"},
		"immediate":   {stringMap{"localPath": "/disk"}, nil, "", onNode, "WaitForFirstConsumer"},
		"other-nodes": {stringMap{"localPath": "/disk"}, nil, waits + elsewhere, onNode, "allowedTopologies"},
	} {
		t.Run(name, func(t *testing.T) {
			team := newTeam(t, name, test.parameters, test.keys, test.fields)
			team.request("data", test.edit)
			team.awaitWarning("data", test.want)
			if warnings := team.warnings("data"); strings.Contains(warnings, "made-up-") || must(team.claim("data")).Spec.VolumeName != "" {
				t.Errorf("the claim is bound, or shows a key: %s", warnings)
			}
			team.deleteClaim("data")
		})
	}
}
