package engine

import (
	"context"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A counter is an endpoint's or a domain's.
type counter interface {
	// count takes the end of an operation. The lock of that operation's loop is held.
	count(err error)
	// increase is Add, under such a lock. It fails if the counter is closed.
	increase(n uint64) error
	// arm and disarm add and remove a trigger, under the lock of its loop.
	arm(*trigger)
	disarm(*trigger)
}

// A tally is what both kinds of counter keep.
type tally struct {
	successes, errors uint64
	latest            error
	closed            bool
	triggers          triggerHeap
	armed             uint64 // triggers so far
}

func (t *tally) add(err error) {
	if err == nil {
		t.successes++
	} else {
		t.errors++
		t.latest = err
	}
}

func (t *tally) addOpen(n uint64) error {
	if t.closed {
		return failure("counter", fabric.ErrClosed)
	}
	t.successes += n
	return nil
}

func (t *tally) takeErrors() (n uint64, latest error) {
	n, latest = t.errors, t.latest
	t.errors, t.latest = 0, nil
	return n, latest
}

func (t *tally) reached(threshold uint64) bool { return t.successes+t.errors >= threshold }

// result is that of a wait that is over.
func (t *tally) result(threshold uint64) error {
	switch {
	case t.successes >= threshold:
		return nil
	case t.reached(threshold):
		return t.latest
	}
	return failure("wait for counter", fabric.ErrClosed)
}

func (t *tally) close() error {
	if t.closed {
		return failure("close counter", fabric.ErrClosed)
	}
	t.closed = true
	return nil
}

// checkCounter checks the counter of a post or a region, which may be nil.
func (ep *endpoint) checkCounter(given fabric.Counter) error {
	switch c := given.(type) {
	case nil:
		return nil
	case *endpointCounter:
		if c.ep == ep && c.closed {
			return failure("counter", fabric.ErrClosed)
		} else if c.ep == ep {
			return nil
		}
	case *domainCounter:
		if c.dom == ep.dom {
			return c.serve(ep.loop)
		}
	}
	return invalid("the Counter is not from this endpoint, nor from its domain")
}

// An endpointCounter is guarded by the lock of its endpoint's loop.
type endpointCounter struct {
	fabric.UnsupportedCounter
	tally
	ep     *endpoint
	signal progress.Signal
}

func (ep *endpoint) OpenCounter() (fabric.Counter, error) {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	if ep.closing {
		return nil, failure("open counter", fabric.ErrClosed)
	}
	return &endpointCounter{ep: ep}, nil
}

func (c *endpointCounter) count(err error) {
	c.add(err)
	c.changed()
}

func (c *endpointCounter) changed() {
	c.ep.loop.Wake(&c.signal)
	if len(c.triggers) > 0 {
		c.setOff(true)
	}
}

func (c *endpointCounter) increase(n uint64) error {
	defer c.changed()
	return c.addOpen(n)
}

func (c *endpointCounter) arm(t *trigger) {
	c.push(t)
	c.setOff(true)
}

func (c *endpointCounter) disarm(t *trigger) { c.pull(t) }

// Reached implements [progress.Condition].
func (c *endpointCounter) Reached(threshold uint64) bool {
	return c.reached(threshold) || c.closed || c.ep.ended
}

func (c *endpointCounter) Value() (successes, errors uint64) {
	c.ep.loop.Lock()
	defer c.ep.loop.Unlock()
	return c.successes, c.errors
}

func (c *endpointCounter) TakeErrors() (uint64, error) {
	c.ep.loop.Lock()
	defer c.ep.loop.Unlock()
	return c.takeErrors()
}

func (c *endpointCounter) Add(n uint64) {
	loop := c.ep.loop
	loop.Lock()
	c.successes += n
	c.changed()
	loop.Unlock()
}

func (c *endpointCounter) Wait(ctx context.Context, threshold uint64) error {
	loop := c.ep.loop
	loop.Lock()
	if c.reached(threshold) && loop.HasDeferred() {
		loop.Poll() // it is a progress call, so injects must leave
	}
	var err error
	if !c.Reached(threshold) {
		err = waitFailure(ctx, "wait for counter", loop.Wait(ctx, &c.signal, c, threshold))
	}
	if err == nil {
		err = c.result(threshold)
	}
	loop.Unlock()
	return err
}

func (c *endpointCounter) Close() error {
	c.ep.loop.Lock()
	defer c.ep.loop.Unlock()
	err := c.close()
	c.changed()
	return err
}
