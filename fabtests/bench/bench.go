// Package bench measures any provider, through the public interfaces alone.
//
// Two processes each open a [Node]. One calls [Node.Serve], and the other
// [Node.Measure] with the first one's name. Buffers are page-aligned and on the
// Go heap, and every measurement checks its payload.
package bench

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/units"
)

// A Test is a kind of work.
type Test string

// The tests.
const (
	// Latency is tagged ping-pong: the mean one-way time, in microseconds.
	Latency Test = "latency"
	// Rate is windows of 64 tagged sends to 64 posted receives, each window
	// answered by 8 bytes: million messages a second.
	Rate Test = "rate"
	// Bandwidth is the work of Rate, in MB/s.
	Bandwidth Test = "bandwidth"
	// Put is windows of 64 remote writes, in MB/s.
	Put Test = "put"
	// Get is windows of 64 remote reads, in MB/s.
	Get Test = "get"
	// MRHit registers one buffer for local use, which a cache may serve, and
	// closes the region: microseconds for both.
	MRHit Test = "mr-hit"
	// MRMiss is MRHit with the right to read remotely, which is never cached.
	MRMiss Test = "mr-miss"
	// Allreduce sums float64s of two ranks into a second buffer: microseconds a call.
	Allreduce Test = "allreduce"
	// Allgather gathers float64s from two ranks: microseconds a call.
	Allgather Test = "allgather"
	// Triggered is Latency, with each answer posted ahead and started by a counter.
	Triggered Test = "triggered"
)

const (
	// MaxSize is the largest size of a [Case]. A node holds up to three buffers of it.
	MaxSize = 256 << 20
	// DefaultTime is the Time of a [Case] that has none.
	DefaultTime = 400 * time.Millisecond

	window = 64
)

// A kind is all that differs between tests.
type kind struct {
	test    Test
	unit    unit
	ops     int64    // operations in one step
	warmUp  [2]int64 // steps in the rounds before calibration
	element int      // the size is a multiple of this
	alone   bool     // it needs no server
	prepare func(l *link, size int) (work, error)
}

// kinds is indexed by the number of a test on the wire, so it only grows.
var kinds = []kind{
	{Latency, microseconds, 2, [2]int64{2, 50}, 1, false, pingPong},
	{Rate, millionMessages, window, [2]int64{2, 3}, 1, false, windows},
	{Bandwidth, megabytes, window, [2]int64{2, 3}, 1, false, windows},
	{Put, megabytes, window, [2]int64{2, 3}, 1, false, remoteAccess(fabric.RemoteWrite)},
	{Get, megabytes, window, [2]int64{2, 3}, 1, false, remoteAccess(fabric.RemoteRead)},
	{MRHit, microseconds, 1, [2]int64{2, 50}, 1, true, registration(0)},
	{MRMiss, microseconds, 1, [2]int64{2, 50}, 1, true, registration(fabric.RemoteRead)},
	{Allreduce, microseconds, 1, [2]int64{5, 50}, 8, false, allreduce},
	{Allgather, microseconds, 1, [2]int64{5, 50}, 8, false, allgather},
	{Triggered, microseconds, 2, [2]int64{2, 50}, 1, false, triggeredPingPong},
}

type unit string

const (
	microseconds    unit = "us"
	millionMessages unit = "Mmsg/s"
	megabytes       unit = "MB/s"
)

// of converts the seconds that one operation took.
func (u unit) of(seconds float64, size int) float64 {
	switch u {
	case millionMessages:
		return 1 / seconds / 1e6
	case megabytes:
		return float64(size) / seconds / 1e6
	}
	return seconds * 1e6
}

// Tests lists the tests.
func Tests() []Test {
	var tests []Test
	for _, k := range kinds {
		tests = append(tests, k.test)
	}
	return tests
}

// A Case is one thing to measure.
type Case struct {
	Test Test
	// Size is the bytes in one operation, up to [MaxSize]. For a collective it is
	// each rank's share, and a multiple of 8.
	Size int
	// Time is about how long the measured round lasts. Warming up adds a quarter.
	Time time.Duration
}

// Validate reports what is wrong with the case, as a [fabric.ErrInvalid].
func (c Case) Validate() error {
	i := c.number()
	switch {
	case i < 0:
		var names []string
		for _, t := range Tests() {
			names = append(names, string(t))
		}
		return fmt.Errorf("%w: unknown test %q: want one of %s", fabric.ErrInvalid, c.Test, strings.Join(names, ", "))
	case c.Size < 0 || c.Size > MaxSize:
		return fmt.Errorf("%w: size %d: want 0 to %s", fabric.ErrInvalid, c.Size, units.FormatSize(MaxSize))
	case c.Size%kinds[i].element != 0:
		return fmt.Errorf("%w: size %d: %s wants a multiple of %d, the size of a float64", fabric.ErrInvalid, c.Size, c.Test, kinds[i].element)
	case c.Time < 0:
		return fmt.Errorf("%w: time %v: want more than 0", fabric.ErrInvalid, c.Time)
	}
	return nil
}

func (c Case) number() int {
	return slices.IndexFunc(kinds, func(k kind) bool { return k.test == c.Test })
}

// A Result is one measurement.
type Result struct {
	Value float64
	Unit  string // "us", "Mmsg/s" or "MB/s"
	// Ops counts the operations of the measured round: messages (one way),
	// remote accesses, registrations or collective calls.
	Ops int64
	// AllocsPerOp is all heap allocations of both nodes' processes during that
	// round, divided by Ops.
	AllocsPerOp float64
	// Path is the transport that carried the traffic, if there was any.
	Path string
}
