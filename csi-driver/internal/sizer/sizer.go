// Package sizer makes the memory request of the agent's pod follow what the agent's units request.
//
// The pod is critical, so kubelet would end other pods to let it grow. The sizer therefore grows it only into room
// that is free, and otherwise tells the agent why a start must be refused.
package sizer

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	pb "mountwarden.invalid/api/mountwardenv1"
	"mountwarden.invalid/csi-driver/internal/kube"
)

const (
	// A start waits 20 s. It may arrive just after an attempt has begun, and must still learn the cause.
	apiTimeout = 9 * time.Second
	// A request that is too large is kept this long, since a pod that has gone is often replaced.
	firstDelay = 10 * time.Second
	// A node that stays full asks the API server this often.
	longestDelay = time.Minute
)

// Options name the agent's pod, and how to reach it and Kubernetes.
type Options struct {
	Agent                      pb.AgentServiceClient
	API                        *kube.Client
	Node, Namespace, DaemonSet string
	Sizes
}

// sizer serves one agent process, since a new one may be in a new pod.
type sizer struct {
	Options
	budget, reserved uint64
	// isChecked is whether reserved has come from the API server.
	isChecked bool
	// cannotResize is the API server's refusal. The budget is fixed until a later attempt succeeds.
	cannotResize error
	lastProblem  string
}

// Run follows each agent that serves on the node, until ctx ends.
func Run(ctx context.Context, options Options) {
	for last := ""; ctx.Err() == nil; time.Sleep(time.Second) {
		if err := (&sizer{Options: options}).follow(ctx); ctx.Err() == nil && err.Error() != last {
			last = err.Error()
			slog.Info("waiting for the agent", "error", err)
		}
	}
}

// follow answers each demand until the agent goes. It calls the API server only while the request is not the right one.
func (s *sizer) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	demands := make(chan *pb.WatchDemandResponse, 1)
	go func() { cancel(s.watch(ctx, demands)) }()
	info, err := s.Agent.Info(ctx, &pb.InfoRequest{})
	if err != nil {
		return err
	}
	s.budget, s.reserved = info.MemoryBudgetBytes, info.GetMemoryReservedBytes()

	var demand *pb.WatchDemandResponse
	var again <-chan time.Time
	for delay := firstDelay; ; {
		mayShrink := false
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case demand = <-demands:
			delay = firstDelay
		case <-again:
			again, mayShrink, delay = nil, true, min(2*delay, longestDelay)
		}
		if err := s.answer(ctx, demand, mayShrink); err != nil {
			return err
		}
		if s.isChecked && s.reserved == s.ideal(demand) {
			again = nil
		} else if again == nil || !mayShrink && s.reserved < s.ideal(demand) {
			again = time.After(delay)
		}
	}
}

// watch keeps only the latest demand in the channel.
func (s *sizer) watch(ctx context.Context, demands chan *pb.WatchDemandResponse) error {
	stream, err := s.Agent.WatchDemand(ctx, &pb.WatchDemandRequest{})
	if err != nil {
		return err
	}
	for {
		demand, err := stream.Recv()
		if err != nil {
			return err
		}
		select {
		case <-demands:
		default:
		}
		demands <- demand
	}
}

// limit is the agent's budget, unless units from before it was lowered exceed that.
func (s *sizer) limit(demand *pb.WatchDemandResponse) uint64 {
	return max(s.budget, demand.RequestedBytes)
}

// ideal is the request on a node with room to spare.
func (s *sizer) ideal(demand *pb.WatchDemandResponse) uint64 {
	bytes, _ := need(demand, s.limit(demand))
	return s.request(bytes, s.budget)
}

// answer resizes the pod if it should be, and tells the agent the result.
func (s *sizer) answer(ctx context.Context, demand *pb.WatchDemandResponse, mayShrink bool) error {
	var obstacle error
	if !s.isChecked || mayShrink || s.reserved < s.ideal(demand) {
		obstacle = s.resize(ctx, demand, mayShrink)
	}
	reply := &pb.ReserveRequest{Serial: demand.Serial, ReservedBytes: s.reserved}
	_, isAll := need(demand, s.reserved)
	switch {
	case s.cannotResize != nil:
		reply.ReservedBytes = max(s.reserved, min(s.Fixed, s.budget))
		reply.Problem = fmt.Sprintf("this node cannot resize pods, so its budget is fixed, and the scheduler knows of only %s; "+
			"set the chart's agent.memoryBudget (%v)", show(s.reserved), s.cannotResize)
	case !isAll && s.reserved < s.ideal(demand):
		reply.Problem = fmt.Sprint(obstacle)
	case !isAll:
		reply.Problem = fmt.Sprintf("other starts take the rest of the ceiling of %s; raise the chart's agent.memoryCeiling", show(s.budget))
	}
	if reply.Problem != "" && reply.Problem != s.lastProblem {
		slog.Warn("the agent's pod is too small", "problem", reply.Problem)
	}
	s.lastProblem = reply.Problem
	_, err := s.Agent.Reserve(ctx, reply)
	return err
}

// resize returns what keeps the pod from growing further.
func (s *sizer) resize(ctx context.Context, demand *pb.WatchDemandResponse, mayShrink bool) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	room, err := s.readRoom(ctx)
	if err != nil {
		return unreachable(err)
	}
	s.reserved, s.isChecked = room.request, true
	needed, _ := need(demand, min(room.most, s.limit(demand)))
	wanted := min(s.request(needed, s.budget), room.most)
	if wanted < room.request && !mayShrink {
		wanted = room.request
	} else if wanted < room.request {
		// The agent gives the memory up first. It may have admitted a unit since this demand.
		reply, err := s.Agent.Reserve(ctx, &pb.ReserveRequest{ReservedBytes: wanted})
		if err != nil {
			return err
		}
		wanted = min(max(wanted, reply.RequestedBytes), room.request)
		s.reserved = wanted
	}
	if wanted != room.request {
		err := s.API.SetMemoryRequest(ctx, s.Namespace, room.pod, agentContainer, show(wanted))
		if kube.HasStatus(err, http.StatusNotFound, http.StatusUnprocessableEntity) {
			s.cannotResize = err
		}
		if err != nil {
			s.isChecked = false
			return unreachable(err)
		}
		slog.Info("resized the agent's pod", "from", show(room.request), "to", show(wanted))
		s.reserved = wanted
	}
	s.cannotResize = nil
	return fmt.Errorf("the node's pods have requested all but %s of its memory, and the agent's pod evicts no one; "+
		"move a pod to another node, or ask for less", show(room.most-wanted))
}

func unreachable(err error) error {
	return fmt.Errorf("the sizer cannot resize the agent's pod; check the API server and the sizer's rights (%w)", err)
}
