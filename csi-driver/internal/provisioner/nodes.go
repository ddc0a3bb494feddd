package provisioner

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"mountwarden.invalid/csi-driver/internal/claim"
	"mountwarden.invalid/csi-driver/internal/directory"
)

const maxSizeBytes = 1 << 60

// errNodeIsSilent means that a task may still be done later.
var errNodeIsSilent = errors.New("has not finished yet")

// unfitNodeError means that a node cannot have the directory, and has made nothing.
type unfitNodeError struct {
	error
}

// nodeDirectories makes, resizes and deletes directories of nodes. Nodes have no credentials to watch claims with,
// so each task is a short-lived pod that calls its node's agent.
type nodeDirectories struct {
	api kubernetes.Interface
	// The PodTemplate of those pods.
	namespace, template string
}

func (n nodeDirectories) create(ctx context.Context, of claim.Volume, place claim.Place, size resource.Quantity) (directory.Result, error) {
	return n.run(ctx, directory.Create, of, place, size, nil)
}

func (n nodeDirectories) resize(ctx context.Context, of claim.Volume, place claim.Place, size resource.Quantity) (directory.Result, error) {
	return n.run(ctx, directory.Resize, of, place, size, nil)
}

func (n nodeDirectories) delete(ctx context.Context, pv *v1.PersistentVolume, place claim.Place) error {
	// The node may come back, with its disk.
	if _, err := n.api.CoreV1().Nodes().Get(ctx, place.Node, metav1.GetOptions{}); err != nil {
		return err
	}
	// The pod goes with the volume. It would otherwise wait for a node that is down, and then delete data that
	// the operator has chosen to keep, or that a new claim has.
	owner := &metav1.OwnerReference{APIVersion: "v1", Kind: "PersistentVolume", Name: pv.Name, UID: pv.UID}
	_, err := n.run(ctx, directory.Delete, volumeOf(pv), place, resource.Quantity{}, owner)
	return err
}

func (n nodeDirectories) run(ctx context.Context, action directory.Action, of claim.Volume, place claim.Place, size resource.Quantity,
	owner *metav1.OwnerReference) (directory.Result, error) {
	if size.CmpInt64(maxSizeBytes) > 0 {
		return directory.Result{}, errors.New("the size is more than 1Ei; ask for less")
	}
	name, err := n.start(ctx, place.Node, owner, directory.Task{
		Action: action, Root: path.Clean(strings.TrimSuffix(place.Path, of.Folder)), Folder: of.Folder,
		SizeBytes: uint64(size.Value()), RequireMountPoint: of.RequireMountPoint,
	})
	if err != nil {
		return directory.Result{}, err
	}
	result, err := n.await(ctx, place.Node, name)
	switch {
	case err != nil:
	case result.IsRefused:
		err = unfitNodeError{errors.New(result.Error)}
	case result.Error != "":
		err = errors.New(result.Error)
	}
	if err != nil {
		return result, fmt.Errorf("node %s: %w", place.Node, err)
	}
	return result, nil
}

// start names the pod after its task and owner, so a provisioner that was restarted finds it again. The default
// owner is the PodTemplate.
func (n nodeDirectories) start(ctx context.Context, node string, owner *metav1.OwnerReference, task directory.Task) (name string, err error) {
	template, err := n.api.CoreV1().PodTemplates(n.namespace).Get(ctx, n.template, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return "", errors.New("local claims are off, because the agent has no source roots; add localPath to the chart's agent.sourceRoots")
	} else if err != nil {
		return "", err
	}
	text, err := json.Marshal(task)
	if err != nil {
		return "", err
	}
	pod := &v1.Pod{ObjectMeta: template.Template.ObjectMeta, Spec: template.Template.Spec}
	owner = cmp.Or(owner, &metav1.OwnerReference{APIVersion: "v1", Kind: "PodTemplate", Name: template.Name, UID: template.UID})
	pod.OwnerReferences = []metav1.OwnerReference{*owner}
	pod.Name = fmt.Sprintf("%s-%s-%.10x", n.template, task.Action, sha256.Sum256(fmt.Appendf(nil, "%s %s %s", text, node, owner.UID)))
	pod.Spec.NodeName = node
	// Kubelet would expand $(NAME).
	pod.Spec.Containers[0].Args = []string{"--task=" + strings.ReplaceAll(string(text), "$", "$$")}
	if _, err := n.api.CoreV1().Pods(n.namespace).Create(ctx, pod, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
		return "", err
	}
	return pod.Name, nil
}

// await removes the pod once it has ended. It does not wait for a node that is down, whose tasks would soon hold all
// workers. The pod stays, and a later attempt gets its result.
func (n nodeDirectories) await(ctx context.Context, node, name string) (result directory.Result, err error) {
	pods := n.api.CoreV1().Pods(n.namespace)
	var status v1.PodStatus
	err = wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		pod, err := pods.Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return false, err
		} else if err == nil {
			status = pod.Status
		}
		hasEnded := status.Phase == v1.PodSucceeded || status.Phase == v1.PodFailed
		if !hasEnded && n.isDown(ctx, node) {
			return false, fmt.Errorf("the pod %s/%s %w, because the node is not ready", n.namespace, name, errNodeIsSilent)
		}
		return hasEnded, nil
	})
	if ctx.Err() != nil {
		return result, fmt.Errorf("the pod %s/%s %w; check that pod and the node", n.namespace, name, errNodeIsSilent)
	} else if err != nil {
		return result, err
	}
	if err := pods.Delete(ctx, name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return result, err
	}
	var message string
	if containers := status.ContainerStatuses; len(containers) > 0 && containers[0].State.Terminated != nil {
		message = containers[0].State.Terminated.Message
	}
	if status.Phase == v1.PodFailed || json.Unmarshal([]byte(message), &result) != nil {
		return result, fmt.Errorf("the pod %s/%s gave no result: %s", n.namespace, name, cmp.Or(message, status.Message, "it was killed"))
	}
	return result, nil
}

// isDown is false if the API does not say.
func (n nodeDirectories) isDown(ctx context.Context, name string) bool {
	node, err := n.api.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	return err == nil && slices.ContainsFunc(node.Status.Conditions, func(condition v1.NodeCondition) bool {
		return condition.Type == v1.NodeReady && condition.Status != v1.ConditionTrue
	})
}
