package provisioner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v11/controller"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v11/util"

	"mountwarden.invalid/csi-driver/internal/claim"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const selectedNodeAnnotation = "volume.kubernetes.io/selected-node"

// provisioner answers the library's calls.
type provisioner struct {
	api     kubernetes.Interface
	config  *config.Config
	classes storagelisters.StorageClassLister
	events  record.EventRecorder
	places  *placeRegistry
	stores  storeFolders
	nodes   nodeDirectories
}

// ShouldProvision reports the mistakes of a claim that waits for its first pod. The library skips such a claim.
func (p *provisioner) ShouldProvision(_ context.Context, pvc *v1.PersistentVolumeClaim) bool {
	class, err := p.classes.Get(util.GetPersistentVolumeClaimClass(pvc))
	if err == nil && class.Provisioner == volume.DriverName && waitsForPod(class) && pvc.Annotations[selectedNodeAnnotation] == "" {
		if _, err := p.plan(class, pvc, "pvc-"+string(pvc.UID), "any-node"); err != nil {
			p.events.Eventf(pvc, v1.EventTypeWarning, "ProvisioningFailed", "StorageClass %q: %v", class.Name, err)
		}
	}
	return true
}

func waitsForPod(class *storagev1.StorageClass) bool {
	return class.VolumeBindingMode != nil && *class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer
}

func (p *provisioner) plan(class *storagev1.StorageClass, pvc *v1.PersistentVolumeClaim, volumeName, node string) (claim.Volume, error) {
	switch {
	case pvc.Spec.DataSource != nil || pvc.Spec.DataSourceRef != nil:
		return claim.Volume{}, errors.New("a volume cannot be filled from a dataSource; remove that from the claim")
	case pvc.Spec.Selector != nil:
		return claim.Volume{}, errors.New("a new volume cannot match a selector; remove that from the claim")
	case !waitsForPod(class):
		// No scheduler has named this node. The claim's author has.
		node = ""
	}
	return claim.Plan(p.config, class.Parameters, class.MountOptions,
		claim.Claim{Namespace: pvc.Namespace, Name: pvc.Name, Annotations: pvc.Annotations, VolumeName: volumeName, Node: node})
}

func (p *provisioner) Provision(ctx context.Context, request controller.ProvisionOptions) (*v1.PersistentVolume, controller.ProvisioningState, error) {
	pv, err := p.provision(ctx, request)
	if err == nil {
		slog.Info("provisioned", "volume", pv.Name, "namespace", request.PVC.Namespace, "claim", request.PVC.Name)
		return pv, controller.ProvisioningFinished, nil
	}
	p.places.release(request.PVName)
	switch {
	case errors.As(err, new(unfitNodeError)) && waitsForPod(request.StorageClass) && request.StorageClass.Parameters["storageNode"] == "":
		return nil, controller.ProvisioningReschedule, err
	case errors.Is(err, errNodeIsSilent):
		return nil, controller.ProvisioningInBackground, err
	}
	return nil, controller.ProvisioningFinished, err
}

func (p *provisioner) provision(ctx context.Context, request controller.ProvisionOptions) (*v1.PersistentVolume, error) {
	var selectedNode string
	if request.SelectedNode != nil {
		selectedNode = request.SelectedNode.Name
	}
	planned, err := p.plan(request.StorageClass, request.PVC, request.PVName, selectedNode)
	if err != nil {
		return nil, err
	}
	place, err := planned.OwnPlace(p.config)
	if err != nil {
		return nil, err
	}
	if err := p.places.reserve(request.PVName, place); err != nil {
		return nil, err
	}
	if place.Daemon != nil {
		return newPersistentVolume(request, planned), p.stores.create(ctx, planned, *place.Daemon)
	}
	return p.provisionDirectory(ctx, request, planned, place)
}

func (p *provisioner) provisionDirectory(ctx context.Context, request controller.ProvisionOptions, planned claim.Volume, place claim.Place) (*v1.PersistentVolume, error) {
	node, err := p.api.CoreV1().Nodes().Get(ctx, place.Node, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("%w; check the parameter storageNode", err)
	}
	// A claim's author can write the scheduler's annotation too.
	if planned.IsNodeBound && !isAllowed(node, request.StorageClass.AllowedTopologies) {
		return nil, unfitNodeError{fmt.Errorf("the node %s is not in the class's allowedTopologies; choose another", node.Name)}
	}
	hostname := node.Labels[v1.LabelHostname]
	if planned.IsNodeBound && hostname == "" {
		return nil, unfitNodeError{fmt.Errorf("the node %s lacks the label %s; add it", node.Name, v1.LabelHostname)}
	}
	made, err := p.nodes.create(ctx, planned, place, *request.PVC.Spec.Resources.Requests.Storage())
	if err != nil {
		return nil, err
	}
	if !made.SizeEnforced {
		warnOfUnenforcedSize(p.events, request.PVC, node.Name)
	}
	// If this disk is ever unmounted, a deletion must not take its empty mount point for success.
	planned.RequireMountPoint = made.RootIsMountPoint
	pv := newPersistentVolume(request, planned)
	if planned.IsNodeBound {
		pv.Spec.NodeAffinity = nodeAffinity(onlyHost(hostname))
	}
	return pv, nil
}

func warnOfUnenforcedSize(events record.EventRecorder, pvc *v1.PersistentVolumeClaim, node string) {
	events.Eventf(pvc, v1.EventTypeWarning, "SizeNotEnforced",
		"The volume can grow past its size, because its file system on %s has no project quotas; mount that with prjquota", node)
}

// ShouldDelete skips an outdated copy of a volume, such as one that has just been deleted. The library calls again
// with any newer copy.
func (p *provisioner) ShouldDelete(ctx context.Context, pv *v1.PersistentVolume) bool {
	if pv.Status.Phase != v1.VolumeReleased || pv.Spec.PersistentVolumeReclaimPolicy == v1.PersistentVolumeReclaimRetain {
		return false
	}
	current, err := p.api.CoreV1().PersistentVolumes().Get(ctx, pv.Name, metav1.GetOptions{})
	if err != nil {
		return !apierrors.IsNotFound(err)
	}
	return current.ResourceVersion == pv.ResourceVersion
}

func (p *provisioner) Delete(ctx context.Context, pv *v1.PersistentVolume) error {
	place, err := volumeOf(pv).OwnPlace(p.config)
	if err == nil {
		err = p.delete(ctx, pv, place)
	}
	if err != nil {
		return fmt.Errorf("%w. To leave the data, set the volume's reclaim policy to Retain, and delete the volume", err)
	}
	slog.Info("deleted", "volume", pv.Name, "path", place.Path)
	return nil
}

func (p *provisioner) delete(ctx context.Context, pv *v1.PersistentVolume, place claim.Place) error {
	end, err := p.places.beginDeletion(pv.Name, place)
	if err != nil {
		return err
	}
	defer end()
	if place.Daemon != nil {
		return p.stores.delete(ctx, volumeOf(pv), *place.Daemon)
	}
	return p.nodes.delete(ctx, pv, place)
}
