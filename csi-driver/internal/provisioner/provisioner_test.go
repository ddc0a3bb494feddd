package provisioner

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const (
	nodeRoute = "/api/v1/nodes/n1"
	podRoute  = "/api/v1/namespaces/own/pods/"
)

// newTestProvisioner has an API server on which each pod succeeds. onPod sees the pod first.
func newTestProvisioner(t *testing.T, onPod func(v1.Pod)) *provisioner {
	return newProvisionerWith(t, onPod, func(string) string { return "" })
}

// newProvisionerWith lets answer replace the reply to any route.
func newProvisionerWith(t *testing.T, onPod func(v1.Pod), answer func(route string) string) *provisioner {
	routes := http.NewServeMux()
	for route, body := range map[string]string{
		"/api/v1/namespaces/own/podtemplates/tasks": `{"template": {"spec": {"containers": [{}]}}}`,
		"/api/v1/namespaces/own/pods":               `{}`,
		"/api/v1/persistentvolumes/data":            `{"metadata": {"resourceVersion": "2"}}`,

		nodeRoute: `{}`,
		podRoute:  `{"status": {"phase": "Succeeded", "containerStatuses": [{"state": {"terminated": {"message": "{}"}}}]}}`,
	} {
		routes.HandleFunc(route, func(reply http.ResponseWriter, request *http.Request) {
			var pod v1.Pod
			if request.Method == http.MethodPost && json.NewDecoder(request.Body).Decode(&pod) == nil {
				onPod(pod)
			}
			reply.Header().Set("Content-Type", "application/json")
			fmt.Fprint(reply, cmp.Or(answer(route), body))
		})
	}
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	api := kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL, ContentConfig: rest.ContentConfig{ContentType: "application/json"}})
	settings := &config.Config{}
	return &provisioner{
		api: api, config: settings, nodes: nodeDirectories{api: api, namespace: "own", template: "tasks"},
		places: &placeRegistry{config: settings, places: map[string]registeredPlace{}},
	}
}

// localVolume has the same directory under any name, as with a template that has only the claim's names.
func localVolume(name string) *v1.PersistentVolume {
	pv := &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{
		Name: name, UID: types.UID("uid-" + name), Annotations: map[string]string{folderAnnotation: "blue/data"},
	}}
	pv.Spec.CSI = &v1.CSIPersistentVolumeSource{
		Driver: volume.DriverName, VolumeAttributes: map[string]string{"localPath": "/disk/blue/data", "storageNode": "n1"},
	}
	return pv
}

func TestThePodOfADeletionBelongsToItsVolumeAlone(t *testing.T) {
	t.Parallel()
	pods := make(chan v1.Pod, 1)
	p := newTestProvisioner(t, func(pod v1.Pod) { pods <- pod })
	var earlier string
	for _, pv := range []*v1.PersistentVolume{localVolume("first"), localVolume("second")} {
		if err := p.Delete(t.Context(), pv); err != nil {
			t.Fatal(err)
		}
		pod := <-pods
		if owners := pod.OwnerReferences; len(owners) != 1 || owners[0].Kind != "PersistentVolume" || owners[0].UID != pv.UID {
			t.Errorf("the pod would outlive %s; its owners are %v", pv.Name, owners)
		}
		if pod.Name == earlier {
			t.Errorf("%s would get the result of an earlier volume's pod", pv.Name)
		}
		earlier = pod.Name
	}
}

func TestNoClaimGetsAFolderWhileItIsBeingDeleted(t *testing.T) {
	t.Parallel()
	// The registry does not have the volume, as when that has gone during its deletion.
	gone := localVolume("gone")
	var p *provisioner
	reserve := func() error {
		place, _ := volumeOf(gone).Place(p.config)
		return p.places.reserve("new", place)
	}
	p = newTestProvisioner(t, func(v1.Pod) {
		if reserve() == nil {
			t.Error("a new claim got the folder")
		}
	})
	if err := p.Delete(t.Context(), gone); err != nil {
		t.Fatal(err)
	}
	if err := reserve(); err != nil {
		t.Errorf("after the deletion: %v", err)
	}
}

func TestADeletionFreesItsWorkerWhenItsNodeGoesDownAndEndsOnceThePodHas(t *testing.T) {
	t.Parallel()
	var looks atomic.Int32
	var podHasEnded atomic.Bool
	p := newProvisionerWith(t, func(v1.Pod) {}, func(route string) string {
		const node = `{"status": {"conditions": [{"type": "DiskPressure", "status": "False"}, {"type": "Ready", "status": %q}]}}`
		switch {
		case route == podRoute && !podHasEnded.Load():
			looks.Add(1)
			return `{"status": {"phase": "Running"}}`
		case route == nodeRoute && looks.Load() < 2:
			return fmt.Sprintf(node, v1.ConditionTrue)
		case route == nodeRoute:
			return fmt.Sprintf(node, v1.ConditionUnknown)
		}
		return ""
	})
	// Only a failing test reaches this timeout.
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	if err := p.Delete(ctx, localVolume("data")); !errors.Is(err, errNodeIsSilent) || looks.Load() != 2 {
		t.Fatalf("the node was down from the second look at the pod; after %d looks: %v", looks.Load(), err)
	}
	podHasEnded.Store(true)
	if err := p.Delete(ctx, localVolume("data")); err != nil {
		t.Error(err)
	}
}

func TestOnlyTheCurrentCopyOfAReleasedVolumeIsDeleted(t *testing.T) {
	t.Parallel()
	p := newTestProvisioner(t, func(v1.Pod) {})
	for _, c := range []struct {
		what, name, version string
		phase               v1.PersistentVolumePhase
		isDeleted           bool
	}{
		{"the current copy", "data", "2", v1.VolumeReleased, true},
		{"an outdated copy", "data", "1", v1.VolumeReleased, false},
		{"a volume that has gone", "gone", "2", v1.VolumeReleased, false},
		{"a bound volume", "data", "2", v1.VolumeBound, false},
	} {
		pv := localVolume(c.name)
		pv.ResourceVersion, pv.Status.Phase = c.version, c.phase
		if got := p.ShouldDelete(t.Context(), pv); got != c.isDeleted {
			t.Errorf("%s: ShouldDelete is %v", c.what, got)
		}
	}
}

func TestARetainedVolumeCostsNoRequest(t *testing.T) {
	t.Parallel()
	p := newProvisionerWith(t, func(v1.Pod) {}, func(route string) string {
		t.Errorf("asked for %s", route)
		return ""
	})
	pv := localVolume("data")
	pv.Status.Phase, pv.Spec.PersistentVolumeReclaimPolicy = v1.VolumeReleased, v1.PersistentVolumeReclaimRetain
	if p.ShouldDelete(t.Context(), pv) {
		t.Error("the volume would be deleted")
	}
}
