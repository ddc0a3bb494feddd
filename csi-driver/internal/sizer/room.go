// What the scheduler has given out of a node's memory, and so how far the agent's pod may grow.

package sizer

import (
	"context"
	"fmt"
	"net/url"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	podresource "k8s.io/component-helpers/resource"
)

const agentContainer = "agent"

// room is the agent's place on its node.
type room struct {
	pod string
	// request is the memory request of the agent's container, and most is the largest that displaces no pod.
	request, most uint64
}

func (s *sizer) readRoom(ctx context.Context) (room, error) {
	var node v1.Node
	if err := s.API.Get(ctx, "/api/v1/nodes/"+url.PathEscape(s.Node), &node); err != nil {
		return room{}, err
	}
	var pods []v1.Pod
	// A nominated pod waits for the room that preemption has freed for it. It is listed first, so that it is not
	// missed if it is bound meanwhile.
	for _, selector := range []string{"spec.nodeName=,status.nominatedNodeName=", "spec.nodeName="} {
		var list v1.PodList
		query := url.Values{"fieldSelector": {selector + s.Node + ",status.phase!=Succeeded,status.phase!=Failed"}}
		if err := s.API.Get(ctx, "/api/v1/pods?"+query.Encode(), &list); err != nil {
			return room{}, err
		}
		pods = append(pods, list.Items...)
	}

	var found room
	free := node.Status.Allocatable.Memory().Value()
	for _, pod := range pods {
		request, isAgent := s.agentsRequest(&pod)
		// As the scheduler does, this counts the larger amount of a pod that is being resized.
		requests := podresource.PodRequests(&pod, podresource.PodResourcesOptions{UseStatusResources: !isAgent})
		free -= requests.Memory().Value()
		if isAgent {
			found = room{pod: pod.Name, request: request}
		}
	}
	if found.pod == "" {
		return room{}, fmt.Errorf("the DaemonSet %s/%s has no pod on the node %s", s.Namespace, s.DaemonSet, s.Node)
	}
	found.most = found.request + uint64(max(free, 0))/mebibyte*mebibyte
	return found, nil
}

func (s *sizer) agentsRequest(pod *v1.Pod) (request uint64, isAgent bool) {
	owner := metav1.GetControllerOf(pod)
	if pod.Namespace != s.Namespace || owner == nil || owner.Name != s.DaemonSet || pod.DeletionTimestamp != nil {
		return 0, false
	}
	for _, container := range pod.Spec.Containers {
		if container.Name == agentContainer {
			return uint64(container.Resources.Requests.Memory().Value()), true
		}
	}
	return 0, false
}
