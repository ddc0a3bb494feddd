package sizer

import (
	"testing"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func TestTheRequestCoversWhatFitsAndSomeHeadroom(t *testing.T) {
	sizes := Sizes{Idle: 64 * mebibyte, Headroom: 128 * mebibyte}
	for name, c := range map[string]struct {
		requested, limit, want uint64
		waiting                []uint64
		isAll                  bool
	}{
		"idle":                          {0, 4096, 64, nil, true},
		"a first start":                 {0, 4096, 256, []uint64{128}, true},
		"a large start blocks no other": {256, 1024, 448, []uint64{2048, 64}, false},
		"a refused start holds nothing": {0, 1024, 64, []uint64{2048}, false},
		"no headroom past the budget":   {2000, 4096, 2048, nil, true},
		"units past a lowered budget":   {3000, 4096, 3000, nil, true},
		"units past the node's room":    {900, 512, 640, []uint64{1}, false},
	} {
		demand := &pb.WatchDemandResponse{RequestedBytes: c.requested * mebibyte}
		for _, waiting := range c.waiting {
			demand.WaitingBytes = append(demand.WaitingBytes, waiting*mebibyte)
		}
		needed, isAll := need(demand, c.limit*mebibyte)
		if got := sizes.request(needed, 2048*mebibyte); got != c.want*mebibyte || isAll != c.isAll {
			t.Errorf("%s: got %s and %v, want %dMi and %v", name, show(got), isAll, c.want, c.isAll)
		}
	}
}
