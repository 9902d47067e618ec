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
func TryProbe(c *Comm, from, tag int) (status Status, found bool, err error) {
	status, _, found, err = c.peek(message{op: fabric.OpRecv, rank: from, tag: tag}, 0)
	c.job.observer.polled(found)
	if err != nil {
		c.spreadRevocation(context.Background(), err)
	}
	return status, found, failed("probe", err)
}

// RecvNew is [Recv] into a new slice, which is as long as the message. A message above
// [Config.AllocationLimit] gives [fabric.ErrTruncated], and is left for Recv.
func RecvNew[T any](ctx context.Context, c *Comm, from, tag int) ([]T, Status, error) {
	elem, err := element.Of[T]()
	if err != nil {
		return nil, Status{}, refusal(fabric.OpRecv, err)
	}
	return receiveNew[T](ctx, c, "RecvNew", message{fabric.OpRecv, elem, from, tag})
}

func receiveNew[T any](ctx context.Context, c *Comm, name string, m message) ([]T, Status, error) {
	v := c.begin(name)
	t, status, claimed, err := c.claim(ctx, m)
	if t == nil {
		v.end(0)
		return nil, status, err
	}
	var buf []T
	if claimed.Data == uint64(m.elem) && claimed.Size <= c.job.allocationLimit {
		buf = make([]T, status.Count)
	}
	if status, err = c.complete(ctx, v, t, c.post(t, element.Bytes(buf), claimed.Ticket)); err != nil {
		return nil, status, err
	}
	return buf, status, nil
}

// claim takes a message out of matching, and returns the transfer to receive it with.
func (c *Comm) claim(ctx context.Context, m message) (_ *transfer, status Status, seen fabric.Message, err error) {
	status, seen, err = c.probe(ctx, m, 0)
	if err == nil && seen.Size > c.job.allocationLimit {
		err = c.failure(message{m.op, m.elem, status.Rank, status.Tag}, fmt.Errorf("%w: it has %d bytes, and Config.AllocationLimit is %d",
			fabric.ErrTruncated, seen.Size, c.job.allocationLimit))
	}
	if err == nil {
		status, seen, err = c.probe(ctx, m, fabric.Claim)
	}
	if err != nil {
		return nil, status, seen, err
	}
	t, err := c.transferFor(message{m.op, m.elem, status.Rank, status.Tag})
	return t, status, seen, err
}

// probe is peek until there is a message.
func (c *Comm) probe(ctx context.Context, m message, flags fabric.Flags) (Status, fabric.Message, error) {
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
			c.spreadRevocation(ctx, err)
			return status, seen, err
		case arrivals == nil:
			if arrivals, err = c.beginProbing(m); err == nil {
				defer c.endProbing(m)
			}
		default:
			err = c.awaitArrival(ctx, arrivals, before+1)
		}
		if err != nil {
			return status, seen, c.failure(m, err)
		}
	}
}

func (c *Comm) peek(m message, flags fabric.Flags) (status Status, seen fabric.Message, found bool, err error) {
	if err := c.check(m); err != nil {
		return status, seen, false, refusal(m.op, err)
	} else if m.rank == NoRank {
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
	case err == nil:
		return status, seen, false, nil
	}
	return status, seen, false, c.failure(m, err)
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
