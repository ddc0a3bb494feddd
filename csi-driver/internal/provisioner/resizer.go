package provisioner

import (
	"context"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"mountwarden.invalid/csi-driver/internal/config"
)

// resizer expands the volumes whose claims ask for more. A quota changes under running pods, so kubelet has no part
// in it. A store has no size, so only the numbers change there.
type resizer struct {
	api    kubernetes.Interface
	config *config.Config
	claims corelisters.PersistentVolumeClaimLister
	nodes  nodeDirectories
	events record.EventRecorder
	queue  workqueue.TypedRateLimitingInterface[cache.ObjectName]
}

func newResizer(options Options, claims coreinformers.PersistentVolumeClaimInformer, nodes nodeDirectories, events record.EventRecorder) (*resizer, error) {
	r := &resizer{
		api: options.API, config: options.Config, claims: claims.Lister(), nodes: nodes, events: events,
		queue: workqueue.NewTypedRateLimitingQueue(backOff[cache.ObjectName]()),
	}
	enqueue := func(object any) {
		if pvc := object.(*v1.PersistentVolumeClaim); asksForMore(pvc) {
			r.queue.Add(cache.MetaObjectToName(pvc))
		}
	}
	_, err := claims.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    enqueue,
		UpdateFunc: func(_, object any) { enqueue(object) },
	})
	return r, err
}

func asksForMore(pvc *v1.PersistentVolumeClaim) bool {
	return pvc.Status.Phase == v1.ClaimBound && pvc.Spec.Resources.Requests.Storage().Cmp(*pvc.Status.Capacity.Storage()) > 0
}

func (r *resizer) run(ctx context.Context) {
	context.AfterFunc(ctx, r.queue.ShutDown)
	var all sync.WaitGroup
	for range workers {
		all.Go(func() {
			for r.handleNext(ctx) {
			}
		})
	}
	all.Wait()
}

// handleNext returns false once the queue is shut down.
func (r *resizer) handleNext(ctx context.Context) bool {
	name, isShutDown := r.queue.Get()
	if isShutDown {
		return false
	}
	defer r.queue.Done(name)
	if pvc, err := r.claims.PersistentVolumeClaims(name.Namespace).Get(name.Name); err == nil && asksForMore(pvc) {
		if err := r.expand(ctx, pvc); err != nil {
			// A conflict only means that the claim has changed meanwhile.
			if !apierrors.IsConflict(err) {
				r.events.Event(pvc, v1.EventTypeWarning, "VolumeResizeFailed", err.Error())
			}
			r.queue.AddRateLimited(name)
			return true
		}
	}
	r.queue.Forget(name)
	return true
}

func (r *resizer) expand(ctx context.Context, pvc *v1.PersistentVolumeClaim) error {
	ctx, cancel := context.WithTimeout(ctx, provisionTimeout)
	defer cancel()
	pv, err := r.api.CoreV1().PersistentVolumes().Get(ctx, pvc.Spec.VolumeName, metav1.GetOptions{})
	if err != nil || !isProvisioned(pv) || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != pvc.UID {
		return err
	}
	if size := pvc.Spec.Resources.Requests.Storage(); size.Cmp(*pv.Spec.Capacity.Storage()) > 0 {
		if err := r.raiseQuota(ctx, pvc, pv); err != nil {
			return err
		}
		patch := fmt.Appendf(nil, `{"spec": {"capacity": {"storage": %q}}}`, size)
		if pv, err = r.api.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return err
		}
	}
	pvc = pvc.DeepCopy()
	pvc.Status.Capacity = pv.Spec.Capacity
	if _, err := r.api.CoreV1().PersistentVolumeClaims(pvc.Namespace).UpdateStatus(ctx, pvc, metav1.UpdateOptions{}); err != nil {
		return err
	}
	r.events.Eventf(pvc, v1.EventTypeNormal, "VolumeResizeSuccessful", "The volume has %s now", pv.Spec.Capacity.Storage())
	return nil
}

func (r *resizer) raiseQuota(ctx context.Context, pvc *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) error {
	stored := volumeOf(pv)
	place, err := stored.OwnPlace(r.config)
	if err != nil || place.Daemon != nil {
		return err
	}
	result, err := r.nodes.resize(ctx, stored, place, *pvc.Spec.Resources.Requests.Storage())
	if err == nil && !result.SizeEnforced {
		warnOfUnenforcedSize(r.events, pvc, place.Node)
	}
	return err
}
