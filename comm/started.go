package comm

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/cause"
	"github.com/weft-fabric/weft/internal/waits"
)

// This file has the non-blocking collectives. The group ends them in order, each with
// a completion that goes to the handler.

// A collective is the part of a transfer that only a collective uses.
type collective struct {
	ends    fabric.Counter // counts its uses that have ended
	uses    uint64
	outcome error // set before ends rises
	later   *collective
	notice  uint64 // see notify; under Comm.mu
}

// collectives is a queue of those in flight.
type collectives struct {
	oldest, newest *collective
	shelf
}

func (c *Comm) startCollective(name string, bytes int, start func() error) (Request, error) {
	defer c.begin(name).end(bytes)
	t, err := c.takeForCollective()
	if err != nil {
		return Request{}, failed("start collective", err)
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

func (c *Comm) endOldestCollective(err error) {
	q := &c.collectives
	k := q.oldest
	notice := k.notice
	q.oldest, k.later, k.outcome, k.notice = k.later, nil, err, 0
	k.ends.Add(1)
	if notice != 0 {
		c.job.endings.note(notice &^ endedContext)
	}
}

// counted reports whether its latest use has ended.
func (k *collective) counted() bool {
	n, _ := k.ends.Value()
	return n >= k.uses
}

func (c *Comm) awaitCollective(ctx context.Context, k *collective) error {
	if err := k.ends.Wait(ctx, k.uses); err != nil && !k.counted() {
		c.abandonCollective(err)
		if k.ends.Wait(context.Background(), k.uses) != nil { // the endpoint is closed, which frees the buffers too
			return &fabric.OpError{Op: "wait", Err: fabric.ErrClosed}
		}
	}
	return k.outcome
}

// abandonCollective revokes the communicator, for a wait that has given up.
func (c *Comm) abandonCollective(why error) {
	c.group.Revoke(fmt.Errorf("%s: %w", c.describeCollective(), cause.Of(why)))
}

// describeCollective says what the oldest collective in flight waits for.
func (c *Comm) describeCollective() string {
	if w, ok := c.collectiveWait(); ok {
		return w.What
	}
	return "a collective"
}

func (c *Comm) collectiveWait() (waits.Wait, bool) {
	head, ok := c.group.Waiting()
	if !ok {
		return waits.Wait{}, false
	}
	w := waits.Wait{
		What:       fmt.Sprintf("%s (collective %d)", head.Call, head.Number),
		Collective: fmt.Sprint(c.slot, c.id, c.partner(0).worldRank, head.Number),
	}
	for _, rank := range head.Ranks {
		w.Ranks = append(w.Ranks, c.partner(rank).worldRank)
	}
	slices.Sort(w.Ranks)
	if len(w.Ranks) > 0 {
		w.What += ", which needs " + c.nameAll(w.Ranks)
	} else {
		w.Ranks, w.Guess = c.others(), true
	}
	return w, true
}
