// Package directory is the node's side of a local claim: one task for the agent, which the provisioner sends in a pod.
package directory

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

// Action is what a task does. Each can be repeated.
type Action string

const (
	Create Action = "create"
	Resize Action = "resize"
	Delete Action = "delete"
)

// Task is the pod's argument, as JSON.
type Task struct {
	Action            Action
	Root, Folder      string
	SizeBytes         uint64
	RequireMountPoint bool
}

// Result is the pod's termination message, as JSON.
type Result struct {
	Error string
	// IsRefused means that the node lacks the root, or does not allow it.
	IsRefused        bool
	SizeEnforced     bool
	RootIsMountPoint bool
}

// Run asks the agent to do the task.
func (t Task) Run(ctx context.Context, agent pb.AgentServiceClient) Result {
	target := &pb.SourceDirectory{Root: t.Root, Path: t.Folder, RequireMountPoint: t.RequireMountPoint}
	var made *pb.MakeDirectoryResponse
	var err error
	switch t.Action {
	case Create, Resize:
		made, err = agent.MakeDirectory(ctx, &pb.MakeDirectoryRequest{Directory: target, SizeBytes: t.SizeBytes, MustExist: t.Action == Resize})
	case Delete:
		_, err = agent.DeleteDirectory(ctx, &pb.DeleteDirectoryRequest{Directory: target})
	default:
		err = fmt.Errorf("unknown action %.64q", t.Action)
	}
	switch code := status.Code(err); code {
	case codes.OK:
		return Result{SizeEnforced: made.GetSizeEnforced(), RootIsMountPoint: made.GetRootIsMountPoint()}
	case codes.Unimplemented:
		return Result{Error: "the agent is too old for local claims; upgrade it", IsRefused: true}
	default:
		// Kubelet keeps 4 KiB of a termination message.
		message := fmt.Sprintf("%.600s", status.Convert(err).Message())
		return Result{Error: message, IsRefused: code == codes.PermissionDenied || code == codes.FailedPrecondition}
	}
}
