// Kubelet's registration protocol, which other drivers leave to a sidecar.

package driver

import (
	"context"
	"log/slog"
	"path"

	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"mountwarden.invalid/csi-driver/internal/volume"
)

type registrar struct {
	registration.UnimplementedRegistrationServer
	driver *Driver
	accept func()
}

func (r *registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type:              registration.CSIPlugin,
		Name:              volume.DriverName,
		Endpoint:          path.Join(r.driver.HostPluginDir, pluginSocket),
		SupportedVersions: []string{"1.0.0"},
	}, nil
}

// After a refusal kubelet tries again by itself.
func (r *registrar) NotifyRegistrationStatus(_ context.Context, result *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	r.driver.registered.Store(result.PluginRegistered)
	if result.PluginRegistered {
		slog.Info("registered with kubelet")
		r.accept()
	} else {
		slog.Error("kubelet refused the registration", "error", result.Error)
	}
	return &registration.RegistrationStatusResponse{}, nil
}
