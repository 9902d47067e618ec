package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
)

// defaultAllocationLimit is that of [Config].
const defaultAllocationLimit = 4 << 30

// probeInterval is the time between two looks, over a provider that does not tell of arrivals.
const probeInterval = 500 * time.Microsecond

// Probe waits for a message that [Recv] with these arguments would take, and leaves it for
// a receive. Count is in elements of the sender's type.
//
// Another goroutine's receive may come first. To make a buffer of the right size, use [RecvNew].
func Probe(ctx context.Context, c *Comm, from, tag int) (Status, error) {
	defer c.begin("Probe").end(0)
	status, _, err := c.probe(ctx, message{op: fabric.OpRecv, rank: from, tag: tag}, 0)
	return status, failed("probe", err)
}

// TryProbe is [Probe] without blocking. It makes progress, and reports whether there is such a message.
// That a rank has closed the communicator is no error here, so a last look is safe. That it has died is.
func TryProbe(c *Comm, from, tag int) (status Status, found bool, err error) {
	m := message{op: fabric.OpRecv, rank: from, tag: tag}
	if err := c.check(m); err != nil {
		return status, false, failed("probe", err)
	}
	status, _, found, err = c.peek(m, 0)
	c.job.observer.polled(found)
	if err == nil || errors.Is(err, fabric.ErrPeerLost) && c.stopped.Load() == nil && c.hasFinished(c.partner(from), err) {
		return status, found, nil
	}
	err = failed("probe", c.failure(m, err))
	c.spreadRevocation(context.Background(), err)
	return status, false, err
}

// hasFinished reports whether a partner that has gone, for that reason, did so by closing.
func (c *Comm) hasFinished(p *partner, why error) bool {
	if p.finished.Load() {
		return true
	}
	finished := errors.Is(why, fabric.ErrPeerClosed)
	if p.rank == AnyRank {
		finished = errors.Is(why, errAllGone)
		for rank := 0; rank < c.Size() && finished; rank++ {
			finished = rank == c.Rank() || c.hasFinished(c.partner(rank), *c.partner(rank).gone.Load())
		}
	} else if !finished && !p.heard.Load() {
		finished = !c.job.died(p.worldRank)
	}
	if finished {
		p.finished.Store(true)
	}
	return finished
}

// RecvNew is [Recv] into a new slice, which is as long as the message. A message above
// [Config.AllocationLimit] gives [fabric.ErrTruncated], and is used up. No other goroutine's
// receive can come between the look at the length and the receive.
func RecvNew[T any](ctx context.Context, c *Comm, from, tag int) ([]T, Status, error) {
	elem, err := element.Of[T]()
	if err != nil {
		return nil, Status{}, refusal(fabric.OpRecv, err)
	}
	return receiveNew[T](ctx, c, "RecvNew", message{fabric.OpRecv, elem, from, tag})
}

func receiveNew[T any](ctx context.Context, c *Comm, name string, m message) (buf []T, status Status, err error) {
	v := c.begin(name)
	for again := true; again; {
		buf, status, again, err = receiveClaimed[T](ctx, c, m)
	}
	if err != nil {
		buf = nil
	}
	v.end(sizeOf(buf))
	return buf, status, err
}

// receiveClaimed takes a message out of matching, and receives it. If its sender cancels it in
// between, that must have no effect here, and the caller tries again.
func receiveClaimed[T any](ctx context.Context, c *Comm, m message) (buf []T, _ Status, again bool, _ error) {
	status, claimed, err := c.probe(ctx, m, fabric.Claim)
	if err != nil {
		return nil, status, false, err
	}
	m.rank, m.tag = status.Rank, status.Tag
	t, err := c.transferFor(m)
	if t == nil {
		return nil, status, false, err
	}
	tooLong := claimed.Size > c.job.allocationLimit
	if claimed.Data == uint64(m.elem) && !tooLong {
		buf = make([]T, status.Count)
	}
	status, err = c.complete(ctx, nil, t, c.post(t, element.Bytes(buf), claimed.Ticket))
	if tooLong && errors.Is(err, fabric.ErrTruncated) {
		err = c.failure(m, fmt.Errorf("%w: it has %d bytes, and Config.AllocationLimit is %d", fabric.ErrTruncated, claimed.Size, c.job.allocationLimit))
	}
	return buf, status, errors.Is(err, fabric.ErrCanceled), err
}

// probe is peek until there is a message.
func (c *Comm) probe(ctx context.Context, m message, flags fabric.Flags) (Status, fabric.Message, error) {
	if err := c.check(m); err != nil {
		return Status{}, fabric.Message{}, refusal(m.op, err)
	}
	var arrivals fabric.Counter
	var before uint64
	for {
		if arrivals != nil {
			before, _ = arrivals.Value()
		}
		status, seen, found, err := c.peek(m, flags)
		switch {
		case found:
			return status, seen, nil
		case err != nil:
		case arrivals == nil:
			if arrivals, err = c.beginProbing(m); err == nil {
				defer c.endProbing(m)
			}
		default:
			err = c.awaitArrival(ctx, arrivals, before+1)
		}
		if err != nil {
			err = c.failure(m, err)
			c.spreadRevocation(ctx, err)
			return status, seen, err
		}
	}
}

func (c *Comm) peek(m message, flags fabric.Flags) (status Status, seen fabric.Message, found bool, err error) {
	if m.rank == NoRank {
		return fromNobody, seen, true, nil
	}
	p := c.partner(m.rank)
	if !p.asked.Load() {
		c.ask(p)
	}
	gone := c.whyGone(p) // first, since all that it sent is here by then
	tag, ignore := c.pattern(m.tag)
	seen, found, err = c.channel.Peek(fabric.RecvOp{From: p.peer, Tag: tag, Ignore: ignore, Flags: flags})
	switch {
	case found:
		return c.statusOf(m.rank, seen.From, seen.Tag, element.Type(seen.Data).Count(seen.Size)), seen, true, nil
	case gone != nil:
		err = gone
	case errors.Is(err, fabric.ErrPeerLost):
		err = c.loss(m.rank, err)
	}
	return status, seen, false, err
}

// beginProbing returns the counter that rises when it is worth looking again.
func (c *Comm) beginProbing(m message) (fabric.Counter, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.arrivals.Load() == nil {
		arrivals, err := c.ep.OpenCounter()
		if inspector, ok := c.channel.(fabric.Inspector); ok && err == nil {
			err = inspector.CountArrivals(arrivals)
		}
		if err != nil {
			return nil, err
		}
		c.arrivals.Store(&arrivals)
	}
	c.probes = append(c.probes, m)
	return *c.arrivals.Load(), nil
}

func (c *Comm) endProbing(m message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.probes, m)
	c.probes = slices.Delete(c.probes, i, i+1)
}

func (c *Comm) awaitArrival(ctx context.Context, arrivals fabric.Counter, n uint64) error {
	if _, counted := c.channel.(fabric.Inspector); counted {
		return arrivals.Wait(ctx, n)
	}
	brief, cancel := context.WithTimeout(ctx, probeInterval)
	defer cancel()
	if err := arrivals.Wait(brief, n); brief.Err() == nil {
		return err
	}
	return ctx.Err()
}

// wakeProbes follows the news that some messages will never come.
func (c *Comm) wakeProbes() {
	if arrivals := c.arrivals.Load(); arrivals != nil {
		(*arrivals).Add(1)
	}
}
