// How much the agent's pod should request for a demand.

package sizer

import (
	"k8s.io/apimachinery/pkg/api/resource"

	pb "mountwarden.invalid/api/mountwardenv1"
)

const mebibyte = 1 << 20

// Sizes are in bytes.
type Sizes struct {
	// Idle is the request while no unit requests memory.
	Idle uint64
	// Headroom is added to the units' requests, so that the next volume need not wait for the API server.
	Headroom uint64
	// Fixed is the budget on a node whose pods cannot be resized.
	Fixed uint64
}

// need returns what the units need within a limit, and whether that is all that they ask for. A waiting start that
// does not fit is left out, so that it neither holds room nor keeps smaller ones waiting.
func need(demand *pb.WatchDemandResponse, limit uint64) (bytes uint64, isAll bool) {
	bytes, isAll = min(demand.RequestedBytes, limit), demand.RequestedBytes <= limit
	for _, waiting := range demand.WaitingBytes {
		if waiting <= limit-bytes {
			bytes += waiting
		} else {
			isAll = false
		}
	}
	return bytes, isAll
}

// request returns what to request for a need. No unit can use headroom beyond the agent's budget.
func (s Sizes) request(need, budget uint64) uint64 {
	if need == 0 {
		return s.Idle
	}
	bytes := max(min(need+s.Headroom, budget), need, s.Idle)
	return (bytes + mebibyte - 1) / mebibyte * mebibyte
}

func show(bytes uint64) string {
	return resource.NewQuantity(int64(bytes), resource.BinarySI).String()
}
