// Package identity is CSI's identity service.
package identity

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// Service implements [csi.IdentityServer].
type Service struct {
	csi.UnimplementedIdentityServer
	name, version string
	isReady       func() bool
}

// New returns the identity service of a plugin. isReady answers Probe.
func New(name, version string, isReady func() bool) *Service {
	return &Service{name: name, version: version, isReady: isReady}
}

func (s *Service) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: s.name, VendorVersion: s.version}, nil
}

func (s *Service) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

func (s *Service) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(s.isReady())}, nil
}
