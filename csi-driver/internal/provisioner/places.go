package provisioner

import (
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"

	"mountwarden.invalid/csi-driver/internal/claim"
	"mountwarden.invalid/csi-driver/internal/config"
)

// placeRegistry knows where each volume's data is. One template never gives two claims the same folder, but two
// classes can, and so can a claim that is made again under its old name.
type placeRegistry struct {
	config *config.Config
	synced cache.InformerSynced

	lock sync.Mutex
	// By volume name. It includes the volumes that are being made or deleted.
	places map[string]registeredPlace
}

type registeredPlace struct {
	claim.Place
	isProvisioned bool
	// Its PersistentVolume does not exist yet.
	isReserved bool
}

func newPlaceRegistry(settings *config.Config, volumes coreinformers.PersistentVolumeInformer) (*placeRegistry, error) {
	r := &placeRegistry{config: settings, places: map[string]registeredPlace{}}
	handler, err := volumes.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    r.add,
		UpdateFunc: func(_, object any) { r.add(object) },
		DeleteFunc: func(object any) {
			if name, err := cache.DeletionHandlingMetaNamespaceKeyFunc(object); err == nil {
				r.remove(name)
			}
		},
	})
	if err != nil {
		return nil, err
	}
	r.synced = handler.HasSynced
	return r, nil
}

// awaitSync returns when all volumes are known, or when stop is closed.
func (r *placeRegistry) awaitSync(stop <-chan struct{}) {
	cache.WaitForCacheSync(stop, r.synced)
}

func (r *placeRegistry) add(object any) {
	pv := object.(*v1.PersistentVolume)
	if place, err := volumeOf(pv).Place(r.config); err == nil {
		r.lock.Lock()
		defer r.lock.Unlock()
		r.places[pv.Name] = registeredPlace{Place: place, isProvisioned: isProvisioned(pv)}
	}
}

// reserve fails if a new volume would share data with another. An operator's volume of a whole store is no obstacle.
func (r *placeRegistry) reserve(name string, place claim.Place) error {
	r.lock.Lock()
	defer r.lock.Unlock()
	for otherName, other := range r.places {
		if otherName != name && (place.Contains(other.Place) || other.isProvisioned && other.Contains(place)) {
			return fmt.Errorf("the path %q overlaps that of the PersistentVolume %s; delete that volume, or give the claim another name", place.Path, otherName)
		}
	}
	if _, exists := r.places[name]; !exists {
		r.places[name] = registeredPlace{Place: place, isProvisioned: true, isReserved: true}
	}
	return nil
}

// release ends a reservation.
func (r *placeRegistry) release(name string) {
	r.lock.Lock()
	defer r.lock.Unlock()
	if r.places[name].isReserved {
		delete(r.places, name)
	}
}

func (r *placeRegistry) remove(name string) {
	r.lock.Lock()
	defer r.lock.Unlock()
	delete(r.places, name)
}

// beginDeletion fails if deleting a volume would delete another's data. Until end is called, no claim gets the place,
// even if the volume goes meanwhile: the library may repeat a deletion from a cache that is behind.
func (r *placeRegistry) beginDeletion(name string, place claim.Place) (end func(), err error) {
	r.lock.Lock()
	defer r.lock.Unlock()
	for otherName, other := range r.places {
		if otherName != name && place.Contains(other.Place) {
			return nil, fmt.Errorf("the path %q holds the data of the PersistentVolume %s; delete that volume first", place.Path, otherName)
		}
	}
	key := name + ", which is being deleted"
	r.places[key] = registeredPlace{Place: place, isProvisioned: true}
	return func() { r.remove(key) }, nil
}
