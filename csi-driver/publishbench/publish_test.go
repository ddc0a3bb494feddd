//go:build guest

// Package publishbench times NodePublishVolume against a bare start of the same daemon. scripts/bench-publish runs it
// in a guest, with the real driver and the real agent.
package publishbench

import (
	"fmt"
	"log"
	"os"
	"slices"
	"testing"
	"time"
)

const rounds = 15

// timeline holds the moments that divide a start into parts.
type timeline []time.Time

func (t timeline) total() time.Duration { return t[len(t)-1].Sub(t[0]) }

func TestMain(m *testing.M) {
	if os.Getenv("MOUNTWARDEN_GUEST") != "1" {
		log.Fatal("this changes the machine's mounts and cgroups; run it with scripts/bench publish")
	}
	os.Exit(m.Run())
}

func TestAPublishAgainstABareStart(t *testing.T) {
	store := startStore()
	node, bare := startNode(store), newBareRoot(store)
	for _, profile := range []string{"s3", "rclone-s3"} {
		program := node.program(profile)
		var published, started, plain []timeline
		for range rounds + 1 {
			published = append(published, node.publish(profile))
			started = append(started, bare.start(program))
			plain = append(plain, bare.startPlain(program))
		}
		// The first round fills the page cache.
		published, started, plain = published[1:], started[1:], plain[1:]
		printParts(profile+": a publish", publishParts, published)
		printParts("a bare start of its daemon: "+ratio(published, started), bareParts, started)
		printParts("a bare start of plain rclone: "+ratio(published, plain), nil, plain)
	}
}

// ratio compares within each round, because the emulator's speed drifts.
func ratio(published, bare []timeline) string {
	var ratios []float64
	for round := range rounds {
		ratios = append(ratios, published[round].total().Seconds()/bare[round].total().Seconds())
	}
	slices.Sort(ratios)
	return fmt.Sprintf("a publish takes %.2f times as long, with quartiles %.2f and %.2f", ratios[rounds/2], ratios[rounds/4], ratios[rounds*3/4])
}

func printParts(title string, parts []string, starts []timeline) {
	median := func(from, to int) int64 {
		var times []int64
		for _, start := range starts {
			times = append(times, start[to].Sub(start[from]).Milliseconds())
		}
		slices.Sort(times)
		return times[len(times)/2]
	}
	fmt.Printf("%5d ms  %s\n", median(0, len(starts[0])-1), title)
	for i, part := range parts {
		fmt.Printf("%5d ms    %s\n", median(i, i+1), part)
	}
}

func await(what string, condition func() bool) {
	for deadline := time.Now().Add(2 * time.Minute); !condition(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			log.Fatalf("gave up waiting for %s", what)
		}
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
