package comm

import (
	"context"

	"github.com/weft-fabric/weft/fabric"
)

// This file has the non-blocking collectives. The group ends them in order, each with
// a completion that goes to the handler.

// A collective is the part of a transfer that only a collective uses.
type collective struct {
	ends    fabric.Counter // counts its uses that have ended
	uses    uint64
	outcome error // set before ends rises
	later   *collective
}

// collectives is a queue of those in flight.
type collectives struct {
	oldest, newest *collective
	shelf
}

func (c *Comm) startCollective(start func() error) (Request, error) {
	t, err := c.takeForCollective()
	if err != nil {
		return Request{}, &fabric.OpError{Op: "start collective", Err: err}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := start(); err != nil {
		c.recycle(t)
		return Request{}, c.reported(err)
	}
	t.op = fabric.OpCollective
	t.uses++
	c.collectives.push(&t.collective)
	return t.handOut(), nil
}

func (c *Comm) takeForCollective() (*transfer, error) {
	if c.closed.Load() {
		return nil, fabric.ErrClosed
	}
	t, err := c.take(nil)
	if err != nil || t.ends != nil {
		return t, err
	}
	counter, err := c.ep.OpenCounter()
	if err != nil {
		c.recycle(t)
		return nil, err
	}
	t.ends = counter
	return t, nil
}

func (q *collectives) push(k *collective) {
	if q.oldest == nil {
		q.oldest = k
	} else {
		q.newest.later = k
	}
	q.newest = k
}

func (q *collectives) endOldest(err error) {
	k := q.oldest
	q.oldest, k.later, k.outcome = k.later, nil, err
	k.ends.Add(1)
}

// counted reports whether its latest use has ended.
func (k *collective) counted() bool {
	n, _ := k.ends.Value()
	return n >= k.uses
}

func (c *Comm) awaitCollective(ctx context.Context, k *collective) error {
	if err := k.ends.Wait(ctx, k.uses); err != nil && !k.counted() {
		c.group.Revoke(err)
		if k.ends.Wait(context.Background(), k.uses) != nil { // the endpoint is closed, which frees the buffers too
			return &fabric.OpError{Op: "wait", Err: fabric.ErrClosed}
		}
	}
	return k.outcome
}
