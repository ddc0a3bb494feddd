//go:build guest

// Package claimtest runs the provisioner against Kubernetes' control plane and real stores. There is no node, so
// the tests put objects in the stores themselves. scripts/test-claims runs them in their own namespaces.
package claimtest

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"mountwarden.invalid/csi-driver/internal/s3"
)

// Only a failing test reaches this timeout.
const timeout = 90 * time.Second

type stringMap = map[string]string

var (
	api         kubernetes.Interface
	provisioner *exec.Cmd
	store       = s3.Client{Endpoint: "http://127.0.0.1:8333", Region: "us-east-1", KeyID: "made-up-id", Key: "made-up-key"}
)

func TestMain(m *testing.M) {
	if os.Getpid() != 1 {
		log.Fatal("these tests start servers on fixed ports; run them with scripts/test-claims")
	}
	shell(`ip link set lo up
		openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=cluster -keyout tls.key -out tls.crt -addext subjectAltName=IP:127.0.0.1
		echo made-up-token,admin,admin,system:masters >tokens.csv; mkdir weed`)
	startSeaweedFS()
	startControlPlane()
	startProvisioner()
	if m.Run() != 0 {
		fmt.Println(shell("tail -n 30 provisioner.log"))
	}
}

func startSeaweedFS() {
	check(os.WriteFile("keys.json", fmt.Appendf(nil,
		`{"identities": [{"name": "admin", "credentials": [{"accessKey": %q, "secretKey": %q}], "actions": ["Admin"]}]}`, store.KeyID, store.Key), 0o600))
	start("weed", `weed server -dir=weed -ip=127.0.0.1 -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=64
		-volume.max=20 -volume.minFreeSpace=0 -s3 -s3.config=keys.json -filer.localSocket=filer.sock -s3.localSocket=s3.sock`)
	if !eventually(func() bool { return request(http.MethodPut, "bucket", "") }) || !eventually(func() bool { return request(http.MethodPut, "bucket/up", "up") }) {
		log.Fatal("SeaweedFS does not answer")
	}
}

func startControlPlane() {
	writeKubeconfig("admin.conf", "made-up-token")
	start("etcd", "etcd --data-dir etcd --unsafe-no-fsync")
	start("apiserver", `kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 10.99.0.1 --bind-address 127.0.0.1
		--endpoint-reconciler-type none --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv
		--authorization-mode RBAC --service-account-key-file tls.key --service-account-signing-key-file tls.key
		--service-account-issuer https://cluster.invalid --service-cluster-ip-range 10.96.0.0/24 --allow-privileged`)
	cluster := must(clientcmd.BuildConfigFromFlags("", "admin.conf"))
	cluster.QPS = -1
	api = must(kubernetes.NewForConfig(cluster))
	if !eventually(func() bool {
		return api.Discovery().RESTClient().Get().AbsPath("/readyz").Do(context.Background()).Error() == nil
	}) {
		log.Fatal(shell("tail apiserver.log"))
	}
	start("controllers", `kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0
		--controllers persistentvolume-binder,pvc-protection,pv-protection`)
	shell(`export KUBECONFIG=admin.conf; kubectl apply -f chart.yaml
		kubectl -n kube-system get configmap mountwarden-csi -o 'jsonpath={.data.config\.yaml}' >config.yaml`)
	writeKubeconfig("provisioner.conf", shell("kubectl --kubeconfig admin.conf -n kube-system create token mountwarden-provisioner"))
}

func writeKubeconfig(file, token string) {
	check(os.WriteFile(file, fmt.Appendf(nil, `---
{apiVersion: v1, kind: Config, current-context: a, contexts: [{name: a, context: {cluster: a, user: a}}],
 clusters: [{name: a, cluster: {server: "https://127.0.0.1:6443", certificate-authority: tls.crt}}], users: [{name: a, user: {token: %s}}]}`, token), 0o600))
}

// startProvisioner gives it the capabilities that the chart does.
func startProvisioner() {
	provisioner = start("provisioner", `setpriv --no-new-privs --bounding-set=-all,+sys_chroot,+setuid,+setgid,+kill
		mountwarden-provisioner --kubeconfig provisioner.conf --config config.yaml --runtime-dir . --work-dir work`)
}

// start leaves a server running. All end with the tests' PID namespace.
func start(name, words string) *exec.Cmd {
	argv := strings.Fields(words)
	server := exec.Command(argv[0], argv[1:]...)
	server.Stdout = must(os.OpenFile(name+".log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	server.Stderr = server.Stdout
	check(server.Start())
	return server
}

func listens(address string) bool {
	connection, err := net.Dial("tcp", address)
	return err == nil && connection.Close() == nil
}

func shell(script string) string {
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		panic(fmt.Sprintf("%s: %v: %s", script, err, output))
	}
	return strings.TrimSpace(string(output))
}

func request(method, path, body string) bool {
	reply, err := store.Do(context.Background(), method, path, nil, []byte(body))
	return err == nil && reply.Status == http.StatusOK
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func eventually(condition func() bool) bool {
	for deadline := time.Now().Add(timeout); !condition(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// team is a namespace with a Secret and a StorageClass. All three have the same name.
type team struct {
	*testing.T
	name string
}

// newTeam takes fields of the class, as JSON.
func newTeam(t *testing.T, name string, parameters, keys stringMap, fields string) team {
	meta := metav1.ObjectMeta{Name: name}
	must(api.CoreV1().Namespaces().Create(t.Context(), &v1.Namespace{ObjectMeta: meta}, metav1.CreateOptions{}))
	if keys != nil {
		must(api.CoreV1().Secrets(name).Create(t.Context(), &v1.Secret{ObjectMeta: meta, StringData: keys}, metav1.CreateOptions{}))
		parameters["csi.storage.k8s.io/node-publish-secret-name"] = name
		parameters["csi.storage.k8s.io/node-publish-secret-namespace"] = "${pvc.namespace}"
	}
	class := fmt.Appendf(nil, `{%s "metadata": {"name": %q}, "provisioner": "csi.mountwarden", "parameters": %s}`, fields, name, must(json.Marshal(parameters)))
	check(api.StorageV1().RESTClient().Post().Resource("storageclasses").Body(class).Do(t.Context()).Error())
	return team{t, name}
}

func (t team) waitUntil(what string, condition func() bool) {
	t.Helper()
	if !eventually(condition) {
		t.Fatalf("gave up waiting for %s; the warnings are:\n%s", what, t.warnings(""))
	}
}

func (t team) request(name string, edits ...func(*v1.PersistentVolumeClaim)) {
	claim := &v1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.PersistentVolumeClaimSpec{
		StorageClassName: &t.name,
		AccessModes:      []v1.PersistentVolumeAccessMode{v1.ReadOnlyMany, v1.ReadWriteMany},
		Resources:        v1.VolumeResourceRequirements{Requests: v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Gi")}},
	}}
	for _, edit := range edits {
		edit(claim)
	}
	must(api.CoreV1().PersistentVolumeClaims(t.name).Create(t.Context(), claim, metav1.CreateOptions{}))
}

func (t team) claim(name string) (*v1.PersistentVolumeClaim, error) {
	return api.CoreV1().PersistentVolumeClaims(t.name).Get(t.Context(), name, metav1.GetOptions{})
}

func (t team) volume(name string) (*v1.PersistentVolume, error) {
	return api.CoreV1().PersistentVolumes().Get(t.Context(), name, metav1.GetOptions{})
}

func (t team) awaitBound(name string) *v1.PersistentVolume {
	t.Helper()
	t.waitUntil(name+" to be bound", func() bool { return must(t.claim(name)).Status.Phase == v1.ClaimBound })
	return must(t.volume(must(t.claim(name)).Spec.VolumeName))
}

func (t team) bind(name string) *v1.PersistentVolume {
	t.Helper()
	t.request(name)
	return t.awaitBound(name)
}

func (t team) deleteClaim(name string) {
	t.Helper()
	check(api.CoreV1().PersistentVolumeClaims(t.name).Delete(t.Context(), name, metav1.DeleteOptions{}))
	t.waitUntil(name+" to go", func() bool { _, err := t.claim(name); return err != nil })
}

func (t team) deleteVolume(name string) {
	check(api.CoreV1().PersistentVolumes().Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func (t team) awaitGone(volume *v1.PersistentVolume) {
	t.Helper()
	t.waitUntil(volume.Name+" to go", func() bool { _, err := t.volume(volume.Name); return err != nil })
}

// warnings returns those of the team's claims and of all volumes, or those of one of them.
func (t team) warnings(object string) (text string) {
	for _, event := range must(api.CoreV1().Events("").List(t.Context(), metav1.ListOptions{FieldSelector: "type=Warning"})).Items {
		if about := event.InvolvedObject; (about.Namespace == t.name || about.Namespace == "") && (object == "" || about.Name == object) {
			text += event.Message + "\n"
		}
	}
	return text
}

func (t team) awaitWarning(object, part string) {
	t.Helper()
	t.waitUntil("a warning with "+part, func() bool { return strings.Contains(t.warnings(object), part) })
}
