package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/memory"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/route"
)

type domain struct {
	fabric.UnsupportedDomain
	cfg     fabric.DomainConfig
	media   []medium
	network network
	world   world
	regions memory.Table[regionInfo]
	hints   route.Memory
	loops   atomic.Pointer[loopSet] // replaced under mu

	mu        sync.Mutex // guards the rest, and who uses each queue and vector
	closed    bool
	lastScope memory.Scope
	endpoints []*endpoint
	queues    []*cq
	vectors   []*addressVector
}

// A loopSet is the loops that a domain has at one time.
type loopSet struct {
	loops   []*progress.Loop
	closed  bool            // the domain is
	current context.Context // ends when the set is replaced
	replace context.CancelFunc
}

func (s *loopSet) has(loop *progress.Loop) bool { return slices.Contains(s.loops, loop) }

// listLoops follows a change to the domain's queues, and returns the new set.
func (d *domain) listLoops() *loopSet {
	s := &loopSet{closed: d.closed && len(d.endpoints) == 0}
	s.current, s.replace = context.WithCancel(context.Background())
	seen := map[*progress.Loop]bool{}
	for _, c := range d.queues {
		if loop := c.state.Load().loop; !seen[loop] {
			seen[loop], s.loops = true, append(s.loops, loop)
		}
	}
	if old := d.loops.Swap(s); old != nil {
		old.replace()
	}
	return s
}

func without[T comparable](s []T, v T) []T {
	if i := slices.Index(s, v); i >= 0 {
		return slices.Delete(s, i, i+1)
	}
	return s
}

// openEndpoints returns those that are open now.
func (d *domain) openEndpoints() []*endpoint {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.endpoints)
}

func (d *domain) Close() error {
	d.mu.Lock()
	again := d.closed
	d.closed = true
	queues, vectors := slices.Clone(d.queues), slices.Clone(d.vectors)
	d.mu.Unlock()
	if again {
		return failure("close domain", fabric.ErrClosed)
	}

	var errs []error
	for _, ep := range d.openEndpoints() {
		if first, err := ep.close(); first {
			errs = append(errs, err)
		}
	}
	d.mu.Lock()
	d.listLoops()
	d.mu.Unlock()
	// These fail only if the caller has closed them meanwhile.
	for _, q := range queues {
		_ = q.Close()
	}
	for _, av := range vectors {
		_ = av.Close()
	}
	for _, m := range d.media {
		if m.err == nil {
			errs = append(errs, m.device.Close())
		}
	}
	return errors.Join(errs...)
}
