// Package example is the node side of a small CSI driver for s3fs. The examples in docs/drivers.md
// are taken from it.
package example

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	mountwarden "mountwarden.invalid/api"
	pb "mountwarden.invalid/api/mountwardenv1"
)

// Driver keeps no state: the agent has it all.
type Driver struct {
	Agent *mountwarden.Client
}

// Volume is what the driver takes from a NodePublishVolumeRequest.
type Volume struct {
	ID, Endpoint, Bucket string
	// From kubelet's podInfoOnMount.
	Namespace, ServiceAccount string
	// ACCESS_KEY_ID:SECRET_ACCESS_KEY.
	Key string
}

// Connect succeeds also while the agent is down.
func Connect() (*Driver, error) {
	agent, err := mountwarden.Dial(mountwarden.DefaultSocket)
	if err != nil {
		return nil, err
	}
	return &Driver{Agent: agent}, nil
}

// Install is for the driver's start.
func (d *Driver) Install(ctx context.Context) error {
	_, err := d.Agent.ImportProgram(ctx, "s3fs", mountwarden.Contents{
		Programs: []string{"s3fs"},
		Files:    []string{"/etc/passwd", "/etc/group"},
	})
	return err
}

func unitName(v Volume) string {
	identity := fmt.Appendf(nil, "%q", []string{v.ID, v.Endpoint, v.Bucket, v.Namespace, v.ServiceAccount})
	return fmt.Sprintf("s3fs-%x", sha256.Sum256(identity))
}

func spec(v Volume) *pb.Spec {
	return &pb.Spec{
		Source: &pb.Spec_Program{Program: &pb.Program{
			Runtime: "s3fs",
			Argv: []string{
				"s3fs", v.Bucket, "$(MOUNTWARDEN_TARGET)", "-f",
				"-o", "allow_other,use_path_request_style,url=" + v.Endpoint,
				"-o", "passwd_file=$(MOUNTWARDEN_SECRETS)/passwd",
				"-o", "tmpdir=$(MOUNTWARDEN_CACHE)",
			},
			Expand: true,
			Cache:  &pb.Cache{Disposable: true},
		}},
		Target:    &pb.Target{Location: &pb.Target_ChosenByAgent{ChosenByAgent: true}},
		Resources: &pb.Resources{MemoryLimitBytes: proto.Uint64(256 << 20)},
		Stop:      &pb.StopPolicy{WhenUnbound: true},
		Labels:    map[string]string{"driver": "s3.example.com", "volume": v.ID},
	}
}

// Publish is NodePublishVolume.
func (d *Driver) Publish(ctx context.Context, v Volume, target string, readOnly bool) error {
	_, err := d.Agent.Start(ctx, &pb.StartRequest{
		Name:    unitName(v),
		Spec:    spec(v),
		Secrets: map[string][]byte{"passwd": []byte(v.Key)},
		Binds:   []*pb.Bind{{Target: target, ReadOnly: readOnly, Create: true}},
	})
	return err
}

// Unpublish is NodeUnpublishVolume.
func (d *Driver) Unpublish(ctx context.Context, target string) error {
	reply, err := d.Agent.Unbind(ctx, &pb.UnbindRequest{Target: target})
	if result := reply.GetStopResult(); result.GetOutcome() == pb.StopOutcome_STOP_OUTCOME_FORCED {
		slog.Warn("an upload may have been cut short", "target", target, "why", result.Message)
	}
	return err
}

// Rotate follows Publish in a driver that sets requiresRepublish.
func (d *Driver) Rotate(ctx context.Context, v Volume) error {
	_, err := d.Agent.SetSecrets(ctx, &pb.SetSecretsRequest{
		Name:    unitName(v),
		Secrets: map[string][]byte{"passwd": []byte(v.Key)},
	})
	return err
}

// Stats is NodeGetVolumeStats.
func (d *Driver) Stats(ctx context.Context, volumeID, target string) (*pb.StatsResponse, error) {
	list, err := d.Agent.List(ctx, &pb.ListRequest{Labels: map[string]string{"volume": volumeID}})
	if err != nil {
		return nil, err
	}
	for _, unit := range list.Units {
		if slices.ContainsFunc(unit.Binds, func(bind *pb.Bind) bool { return bind.Target == target }) {
			return d.Agent.Stats(ctx, &pb.StatsRequest{Name: unit.Name})
		}
	}
	return nil, status.Errorf(codes.NotFound, "%s is not published at %s", volumeID, target)
}

// Reconcile unpublishes what kubelet has forgotten. It runs before the driver serves calls.
func (d *Driver) Reconcile(ctx context.Context, podExists func(target string) bool) error {
	list, err := d.Agent.List(ctx, &pb.ListRequest{Labels: map[string]string{"driver": "s3.example.com"}})
	if err != nil {
		return err
	}
	for _, unit := range list.Units {
		for _, bind := range unit.Binds {
			if podExists(bind.Target) {
				continue
			}
			if err := d.Unpublish(ctx, bind.Target); err != nil {
				return err
			}
		}
	}
	return nil
}
