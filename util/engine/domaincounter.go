package engine

import (
	"context"
	"slices"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A domainCounter is added to by any loop of its domain. So it has a lock of its
// own, and wakes a sleeper by ending its context, which needs no loop's lock.
type domainCounter struct {
	fabric.UnsupportedCounter
	dom *domain

	mu sync.Mutex
	tally
	loops      []*progress.Loop // whose operations it counts; replaced, never changed
	everywhere bool             // it counts a region of the domain, and so for all loops
	sleepers   []*counterSleeper
}

type counterSleeper struct {
	threshold uint64
	wake      context.CancelFunc
}

func (d *domain) OpenCounter() (fabric.Counter, error) {
	if d.loops.Load().closed {
		return nil, failure("open counter", fabric.ErrClosed)
	}
	return &domainCounter{dom: d}, nil
}

// serve has waits make progress on a loop or, if it is nil, on all.
func (c *domainCounter) serve(loop *progress.Loop) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return failure("counter", fabric.ErrClosed)
	case c.everywhere || slices.Contains(c.loops, loop):
		return nil
	case loop == nil:
		c.everywhere = true
	default:
		open := c.dom.loops.Load()
		c.loops = append(slices.DeleteFunc(slices.Clone(c.loops), func(l *progress.Loop) bool { return !open.has(l) }), loop)
	}
	for _, s := range c.sleepers {
		s.wake()
	}
	return nil
}

// change runs f on the tally, and wakes those whose wait is over.
func (c *domainCounter) change(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
	c.setOff(false)
	for _, s := range c.sleepers {
		if c.reached(s.threshold) || c.closed {
			s.wake()
		}
	}
}

func (c *domainCounter) count(err error) { c.change(func() { c.add(err) }) }

func (c *domainCounter) Add(n uint64) { c.change(func() { c.successes += n }) }

func (c *domainCounter) increase(n uint64) (err error) {
	c.change(func() { err = c.addOpen(n) })
	return err
}

func (c *domainCounter) arm(t *trigger) {
	t.owner.bePolled()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.push(t)
	c.setOff(true) // only t can be due
}

func (c *domainCounter) disarm(t *trigger) { c.change(func() { c.pull(t) }) }

func (c *domainCounter) Close() (err error) {
	c.change(func() { err = c.close() })
	return err
}

func (c *domainCounter) Value() (successes, errors uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.successes, c.errors
}

func (c *domainCounter) TakeErrors() (uint64, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.takeErrors()
}

// Wait polls for a while, which allocates nothing, and then sleeps. It drives one
// loop as any waiter would. Of several it drives the manual ones, in turn.
func (c *domainCounter) Wait(ctx context.Context, threshold uint64) error {
	clock := c.dom.world.scheduler
	var few [4]*progress.Loop
	for start := clock.Now(); ; {
		open := c.dom.loops.Load()
		for _, loop := range c.driven(few[:0], open) {
			loop.Lock()
			loop.Poll()
			loop.Unlock()
		}

		c.mu.Lock()
		if c.reached(threshold) || c.closed || open.closed {
			defer c.mu.Unlock()
			return c.result(threshold)
		}
		c.mu.Unlock()
		err := ctx.Err()
		if err == nil && clock.Now()-start >= defaultSpin {
			err = c.sleep(ctx, threshold, open)
		}
		if err != nil {
			return waitFailure(ctx, "wait for counter", err)
		}
	}
}

// driven appends the loops on which a wait makes progress.
func (c *domainCounter) driven(loops []*progress.Loop, open *loopSet) []*progress.Loop {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, loop := range open.loops {
		if c.everywhere || slices.Contains(c.loops, loop) {
			loops = append(loops, loop)
		}
	}
	if len(loops) > 1 {
		return slices.DeleteFunc(loops, func(l *progress.Loop) bool { return !l.Manual() })
	}
	return loops
}

// sleep returns when the wait may be over, when the loops to drive may have changed,
// or when one of them has work.
func (c *domainCounter) sleep(ctx context.Context, threshold uint64, open *loopSet) error {
	ctx, wake := context.WithCancel(ctx)
	defer wake()
	defer context.AfterFunc(open.current, wake)()
	s := &counterSleeper{threshold, wake}
	c.change(func() { c.sleepers = append(c.sleepers, s) })
	defer c.change(func() { c.sleepers = without(c.sleepers, s) })
	return progress.Drive(ctx, c.driven(nil, open))
}
