// How a claim's volume is stored in a PersistentVolume. Deleting it needs no StorageClass.

package provisioner

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v11/controller"

	"mountwarden.invalid/csi-driver/internal/claim"
	"mountwarden.invalid/csi-driver/internal/volume"
)

const (
	managedByLabel       = "app.kubernetes.io/managed-by"
	folderAnnotation     = volume.DriverName + "/folder"
	mountPointAnnotation = volume.DriverName + "/require-mount-point"
	// As Kubernetes' own provisioner writes them.
	secretNameAnnotation      = "volume.kubernetes.io/provisioner-deletion-secret-name"
	secretNamespaceAnnotation = "volume.kubernetes.io/provisioner-deletion-secret-namespace"
)

func newPersistentVolume(request controller.ProvisionOptions, planned claim.Volume) *v1.PersistentVolume {
	pv := &v1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        request.PVName,
			Labels:      map[string]string{managedByLabel: volume.DriverName},
			Annotations: map[string]string{folderAnnotation: planned.Folder},
		},
		Spec: v1.PersistentVolumeSpec{
			Capacity:                      v1.ResourceList{v1.ResourceStorage: *request.PVC.Spec.Resources.Requests.Storage()},
			AccessModes:                   writersFirst(request.PVC.Spec.AccessModes),
			PersistentVolumeReclaimPolicy: *request.StorageClass.ReclaimPolicy,
			MountOptions:                  planned.MountOptions,
			NodeAffinity:                  nodeAffinity(request.StorageClass.AllowedTopologies),
		},
	}
	pv.Spec.CSI = &v1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: pv.Name, VolumeAttributes: planned.Attributes}
	if secret := planned.PublishSecret; secret != nil {
		pv.Spec.CSI.NodePublishSecretRef = &v1.SecretReference{Namespace: secret.Namespace, Name: secret.Name}
	}
	if secret := planned.ProvisionerSecret; secret != nil {
		pv.Annotations[secretNamespaceAnnotation], pv.Annotations[secretNameAnnotation] = secret.Namespace, secret.Name
	}
	if planned.RequireMountPoint {
		pv.Annotations[mountPointAnnotation] = "true"
	}
	return pv
}

// writersFirst keeps a volume writable, because kubelet sends only its first access mode.
func writersFirst(modes []v1.PersistentVolumeAccessMode) []v1.PersistentVolumeAccessMode {
	writers := slices.DeleteFunc(slices.Clone(modes), func(mode v1.PersistentVolumeAccessMode) bool { return mode == v1.ReadOnlyMany })
	if len(writers) < len(modes) {
		return append(writers, v1.ReadOnlyMany)
	}
	return writers
}

// volumeOf reads any PersistentVolume. That of another driver has no attributes.
func volumeOf(pv *v1.PersistentVolume) claim.Volume {
	stored := claim.Volume{
		MountOptions:      pv.Spec.MountOptions,
		Folder:            pv.Annotations[folderAnnotation],
		RequireMountPoint: pv.Annotations[mountPointAnnotation] == "true",
	}
	if csi := pv.Spec.CSI; csi != nil && csi.Driver == volume.DriverName {
		stored.Attributes = csi.VolumeAttributes
	}
	if name := pv.Annotations[secretNameAnnotation]; name != "" {
		stored.ProvisionerSecret = &claim.SecretRef{Namespace: pv.Annotations[secretNamespaceAnnotation], Name: name}
	}
	return stored
}

func isProvisioned(pv *v1.PersistentVolume) bool {
	return pv.Labels[managedByLabel] == volume.DriverName
}
