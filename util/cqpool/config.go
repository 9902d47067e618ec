package cqpool

import (
	"errors"
	"fmt"
)

// The default settings.
const (
	DefaultCQEntries = 4096
	DefaultBatch     = 4
)

// Config describes a device and a pool. Q is the provider's handle for a CQ.
// The callbacks run one at a time, and must not call the pool.
type Config[Q any] struct {
	// Device names the device. Pools with one name share one count of load.
	Device string
	// Vectors is the device's number of completion vectors.
	Vectors int
	// MaxEntries is the size of the device's largest CQ.
	MaxEntries int
	// Create makes a CQ with room for at least this many entries.
	Create func(entries, vector int) (Q, error)
	// Destroy is called once for each CQ.
	Destroy func(Q) error

	// CQEntries is the size of a shared CQ, unless a request needs more. Zero
	// means [DefaultCQEntries]. It is lowered to MaxEntries.
	CQEntries int
	// Growth makes each further shared CQ of a vector this many times as large as the one
	// before, up to MaxEntries, so that many users share few CQs. Zero means 1.
	Growth int
	// Batch is the most CQs that the pool makes when it grows. Zero means [DefaultBatch].
	Batch int
	// VectorOfCPU returns the vector whose interrupts a CPU takes. If it is nil,
	// or returns no vector of the device, [NearCPU] takes the CPU modulo Vectors.
	VectorOfCPU func(cpu int) int
}

func (c *Config[Q]) check() error {
	switch {
	case c.Create == nil || c.Destroy == nil:
		return errors.New("cqpool: Config needs both Create and Destroy")
	case c.Device == "":
		return errors.New("cqpool: Config needs the name of the Device")
	case c.Vectors < 1 || c.MaxEntries < 1:
		return fmt.Errorf("cqpool: Vectors (%d) and MaxEntries (%d) must be positive", c.Vectors, c.MaxEntries)
	case c.CQEntries < 0 || c.Batch < 0:
		return fmt.Errorf("cqpool: CQEntries (%d) and Batch (%d) must not be negative", c.CQEntries, c.Batch)
	case c.Growth < 0:
		return fmt.Errorf("cqpool: Growth (%d) must not be negative", c.Growth)
	}
	return nil
}

// A Request asks for room in a CQ. Only Entries is required.
type Request struct {
	// Entries is the most completions that the caller can have outstanding.
	Entries int
	// Exclusive asks for a CQ of the caller's own, which is destroyed at Put.
	Exclusive bool
	// Policy chooses the completion vector.
	Policy Policy
	// Vector is the vector for [Fixed].
	Vector int
	// CPU is the hint for [NearCPU].
	CPU int
}

// resolve checks req, and returns its vector if its policy names one.
func (c *Config[Q]) resolve(req Request) (int, error) {
	if req.Entries < 1 || req.Entries > c.MaxEntries {
		return 0, fmt.Errorf("cqpool: asked for %d entries, but a CQ of %s holds 1 to %d", req.Entries, c.Device, c.MaxEntries)
	}
	switch req.Policy {
	case LeastLoaded, RoundRobin:
		return 0, nil
	case Fixed:
		if req.Vector < 0 || req.Vector >= c.Vectors {
			return 0, fmt.Errorf("cqpool: asked for vector %d, but %s has 0 to %d", req.Vector, c.Device, c.Vectors-1)
		}
		return req.Vector, nil
	case NearCPU:
		if req.CPU < 0 {
			return 0, fmt.Errorf("cqpool: CPU is negative: %d", req.CPU)
		}
		if c.VectorOfCPU != nil {
			if v := c.VectorOfCPU(req.CPU); v >= 0 && v < c.Vectors {
				return v, nil
			}
		}
		return req.CPU % c.Vectors, nil
	}
	return 0, fmt.Errorf("cqpool: unknown Policy %d", req.Policy)
}

var (
	// ErrReturned means that a Lease was put back before.
	ErrReturned = errors.New("cqpool: lease was already put back")
	// ErrWrongPool means that a Lease is nil, or came from another pool.
	ErrWrongPool = errors.New("cqpool: lease is not from this pool")
	// ErrInUse means that Close found leases outstanding.
	ErrInUse = errors.New("cqpool: leases are still in use")
	// ErrClosed means that the pool is closed.
	ErrClosed = errors.New("cqpool: pool is closed")
)
