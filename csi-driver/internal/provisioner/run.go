// Package provisioner gives each claim of our StorageClasses a volume, and expands and deletes it.
//
// Every step can be repeated, and all state is in the API's objects. So the provisioner may be killed at any time.
package provisioner

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v11/controller"

	"mountwarden.invalid/csi-driver/internal/chroot"
	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const (
	workers          = 8
	provisionTimeout = 3 * time.Minute
	// A longer deletion gives way to others, and goes on at its next attempt.
	deletionTimeout = 15 * time.Minute
)

// Options configure a provisioner.
type Options struct {
	API    kubernetes.Interface
	Config *config.Config
	Runner *chroot.Runner
	// Namespace and Name are those of the provisioner's ServiceAccount, and of the PodTemplate for nodes.
	Namespace, Name string
}

// Run serves claims until ctx is done. Only one provisioner may run.
func Run(ctx context.Context, options Options) error {
	api := options.API
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&typedcore.EventSinkImpl{Interface: api.CoreV1().Events("")})
	events := broadcaster.NewRecorder(scheme.Scheme, v1.EventSource{Component: volume.DriverName})

	factory := informers.NewSharedInformerFactory(api, 0)
	claims, classes := factory.Core().V1().PersistentVolumeClaims(), factory.Storage().V1().StorageClasses()
	// The library would also delete the volumes that an operator wrote for our driver.
	ownVolumes := coreinformers.NewFilteredPersistentVolumeInformer(api, 0, nil, func(list *metav1.ListOptions) {
		list.LabelSelector = managedByLabel + "=" + volume.DriverName
	})
	places, err := newPlaceRegistry(options.Config, factory.Core().V1().PersistentVolumes())
	if err != nil {
		return err
	}
	nodes := nodeDirectories{api: api, namespace: options.Namespace, template: options.Name}
	resizer, err := newResizer(options, claims, nodes, events)
	if err != nil {
		return err
	}
	p := &provisioner{
		api: api, config: options.Config, classes: classes.Lister(), events: events,
		places: places, nodes: nodes, stores: storeFolders{options},
	}
	library := controller.NewProvisionController(ctx, api, volume.DriverName, p,
		controller.ClaimsInformer(claims.Informer()),
		controller.ClassesInformer(classes.Informer()),
		controller.VolumesInformer(ownVolumes),
		controller.LeaderElection(false),
		controller.Threadiness(workers),
		controller.ProvisionTimeout(provisionTimeout),
		controller.DeletionTimeout(deletionTimeout),
		controller.RateLimiter(backOff[any]()),
		controller.FailedProvisionThreshold(0),
		controller.FailedDeleteThreshold(0),
		// Without this, the library deletes a folder whose volume it cannot save. That folder may hold retained data.
		controller.CreateProvisionedPVLimiter(backOff[any]()),
		// The data is deleted even if the volume is deleted before its claim.
		controller.AddFinalizer(true),
	)

	factory.Start(ctx.Done())
	go ownVolumes.RunWithContext(ctx)
	factory.WaitForCacheSync(ctx.Done())
	places.awaitSync(ctx.Done())
	go resizer.run(ctx)
	library.Run(ctx)
	return nil
}

func backOff[T comparable]() workqueue.TypedRateLimiter[T] {
	return workqueue.NewTypedItemExponentialFailureRateLimiter[T](time.Second, 2*time.Minute)
}
