package driver

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"

	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"mountwarden.invalid/csi-driver/internal/volume"
)

// registrar serves kubelet's plugin registration protocol. Other drivers use a sidecar container for this.
type registrar struct {
	registration.UnimplementedRegistrationServer
	// The CSI socket as kubelet sees it.
	endpoint   string
	registered atomic.Bool
	// Closed when kubelet first accepts the driver.
	accepted     chan struct{}
	acceptedOnce sync.Once
}

func newRegistrar(endpoint string) *registrar {
	return &registrar{endpoint: endpoint, accepted: make(chan struct{})}
}

func (r *registrar) isRegistered() bool {
	return r.registered.Load()
}

// awaitRegistration returns false if ctx ends first.
func (r *registrar) awaitRegistration(ctx context.Context) bool {
	select {
	case <-r.accepted:
		return true
	case <-ctx.Done():
		return false
	}
}

func (r *registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type:              registration.CSIPlugin,
		Name:              volume.DriverName,
		Endpoint:          r.endpoint,
		SupportedVersions: []string{"1.0.0"},
	}, nil
}

// NotifyRegistrationStatus only logs a refusal, because kubelet retries by itself.
func (r *registrar) NotifyRegistrationStatus(_ context.Context, result *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	r.registered.Store(result.PluginRegistered)
	if result.PluginRegistered {
		slog.Info("registered with kubelet")
		r.acceptedOnce.Do(func() { close(r.accepted) })
	} else {
		slog.Error("kubelet refused the registration", "error", result.Error)
	}
	return &registration.RegistrationStatusResponse{}, nil
}
