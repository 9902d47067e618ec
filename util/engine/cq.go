package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A cq is a completion queue, as its caller sees it.
type cq struct {
	fabric.UnsupportedCQ
	dom   *domain
	state atomic.Pointer[queue] // changes only if it joins another's loop
	users int                   // endpoints; guarded by dom.mu
}

// A queue is the state of a cq, under the lock of its loop.
type queue struct {
	loop       *progress.Loop
	done       container.Queue[fabric.Completion]
	size       int
	errors     int // in done
	errorsRead uint64
	signal     progress.Signal
	descriptor *progress.Descriptor // once it has been asked for
	closed     bool
	moved      bool     // the cq has another state now
	spaces     []*space // whose notices may be waiting for room here
}

func (d *domain) OpenCQ(cfg fabric.CQConfig) (fabric.CQ, error) {
	const op = "open completion queue"
	if err := setting("Size", &cfg.Size, 16384); err != nil {
		return nil, failure(op, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, failure(op, fabric.ErrClosed)
	}
	loop, err := progress.New(progress.Config{
		Manual: cfg.ManualProgress, Unlocked: cfg.ManualProgress && cfg.SingleGoroutine,
		Spin: cmp.Or(cfg.Spin, d.cfg.Spin, defaultSpin), Scheduler: d.world.scheduler, Log: d.cfg.Logger,
	})
	if err != nil {
		return nil, failure(op, err)
	}
	c := &cq{dom: d}
	c.state.Store(&queue{loop: loop, size: cfg.Size})
	d.queues = append(d.queues, c)
	d.listLoops()
	return c, nil
}

const defaultSpin = 50 * time.Microsecond

// lock returns the queue's state, with its loop locked.
func (c *cq) lock() *queue {
	for {
		q := c.state.Load()
		q.loop.Lock()
		if !q.moved {
			return q
		}
		q.loop.Unlock()
	}
}

// full reports whether a post that will add a completion must wait. A nil queue,
// which is that of a channel with a handler, is never full.
func (q *queue) full() bool { return q != nil && q.done.Len() >= q.size }

// unwatched reports whether a success needs only to be put in done: the queue is
// not nil, and has nobody to wake.
func (q *queue) unwatched() bool { return q != nil && !q.signal.Watched() && q.descriptor == nil }

// completion returns the place of a new completion, and wakes those who wait for one.
func (q *queue) completion(err error) *fabric.Completion {
	c := q.done.Push()
	c.Err = err
	if err != nil {
		q.errors++
	}
	q.loop.WakeOne(&q.signal)
	if q.descriptor.Armed() {
		q.descriptor.Raise()
	}
	return c
}

// Reached implements [progress.Condition].
func (q *queue) Reached(uint64) bool { return q.done.Len() > 0 || q.closed || q.moved }

func (q *queue) take(into []fabric.Completion) int {
	wasFull, done := q.done.Len() >= q.size, q.done.Values()
	into = into[:min(len(into), len(done))]
	for i := range into {
		// Field by field, as they were just stored: wider loads would stall.
		c, from := &into[i], &done[i]
		c.Context, c.Peer, c.Tag, c.Data, c.Len, c.Size = from.Context, from.Peer, from.Tag, from.Data, from.Len, from.Size
		c.Offset, c.Op, c.HasData, c.Err = from.Offset, from.Op, from.HasData, from.Err
		if from.Err != nil {
			q.errors--
			q.errorsRead++
		}
	}
	q.done.Drop(len(into))
	if wasFull {
		for _, s := range q.spaces {
			s.retryNotices()
		}
	}
	return len(into)
}

func (c *cq) Read(into []fabric.Completion) (n int, err error) {
	q := c.state.Load()
	q.loop.Lock()
	if q.closed || q.moved {
		q.loop.Unlock()
		return c.readMoved(q, into)
	}
	q.loop.Poll()
	if q.done.Len() > 0 {
		n = q.take(into)
	}
	q.loop.Unlock()
	return n, nil
}

func (c *cq) readMoved(old *queue, into []fabric.Completion) (int, error) {
	if c.state.Load() == old {
		return 0, failure("read completions", fabric.ErrClosed)
	}
	return c.Read(into)
}

func (c *cq) Wait(ctx context.Context, into []fabric.Completion) (n int, err error) {
	const op = "wait for completions"
	if len(into) == 0 {
		return 0, failure(op, invalid("the slice has no room for a completion"))
	}
	for n == 0 && err == nil {
		q := c.lock()
		if q.closed {
			err = fabric.ErrClosed
		} else if q.done.Len() > 0 {
			q.loop.Poll()
		} else {
			err = q.loop.Wait(ctx, &q.signal, q, 0)
		}
		if err == nil && q.done.Len() > 0 {
			n = q.take(into)
		}
		q.loop.Unlock()
	}
	return n, waitFailure(ctx, op, err)
}

// waitFailure leaves the context's own error bare.
func waitFailure(ctx context.Context, op string, err error) error {
	if err == nil || errors.Is(err, ctx.Err()) {
		return err
	}
	return failure(op, err)
}

func (c *cq) Descriptor() (int, error) {
	q := c.lock()
	defer q.loop.Unlock()
	if err := q.openDescriptor(); err != nil {
		return -1, failure("get wait descriptor", err)
	}
	return q.descriptor.FD(), nil
}

func (q *queue) openDescriptor() (err error) {
	if q.closed {
		return fabric.ErrClosed
	}
	if q.descriptor == nil {
		q.descriptor, err = q.loop.NewDescriptor()
	}
	return err
}

func (c *cq) Arm() (bool, error) {
	q := c.lock()
	if q.descriptor.Armed() {
		q.descriptor.Disarm()
	}
	q.loop.PollFullyNext()
	q.loop.Poll()
	armed, err := false, error(nil)
	if !q.moved { // polling releases the lock
		err = q.openDescriptor()
		armed = err == nil && q.done.Len() == 0 && q.descriptor.Arm()
	}
	q.loop.Unlock()
	if err != nil {
		return false, failure("arm", err)
	}
	return armed, nil
}

func (c *cq) Close() error {
	d := c.dom
	d.mu.Lock()
	q := c.lock()
	var err error
	var ended *progress.Loop
	switch {
	case q.closed:
		err = fabric.ErrClosed
	case c.users > 0:
		err = fmt.Errorf("%w: close its endpoints first", fabric.ErrBusy)
	default:
		d.queues = without(d.queues, c)
		if q.descriptor != nil {
			q.descriptor.Close()
		}
		q.closed, q.descriptor = true, nil
		ended = d.leaveLoop(q)
	}
	q.loop.Unlock()
	d.mu.Unlock()
	if err != nil {
		return failure("close completion queue", err)
	}
	ended.Join()
	return nil
}

// leaveLoop ends the waits on a state that is closed or moved. If no other queue
// has its loop, it closes that and returns it, to be joined.
func (d *domain) leaveLoop(q *queue) *progress.Loop {
	q.loop.Wake(&q.signal)
	if d.listLoops().has(q.loop) {
		return nil
	}
	q.loop.Close()
	return q.loop
}

// shareLoop gives two queues one loop, so that an endpoint can have both. It returns
// a loop that has ended by that, if any, to be joined. The caller holds d.mu, which
// is what allows two loops to be locked at once.
func (d *domain) shareLoop(stays, moves *cq) (ended *progress.Loop, err error) {
	if moves.users > 0 {
		stays, moves = moves, stays
	}
	to, from := stays.state.Load().loop, moves.state.Load().loop
	switch {
	case to == from:
		return nil, nil
	case to.Manual() != from.Manual() || to.Unlocked() != from.Unlocked():
		return nil, invalid("CQ and RecvCQ must agree in ManualProgress and SingleGoroutine")
	case moves.users > 0:
		return nil, invalid("CQ and RecvCQ each serve other endpoints, under different locks; open an endpoint with both first")
	}
	old := moves.lock()
	defer from.Unlock()
	to.Lock()
	defer to.Unlock()
	if old.descriptor != nil {
		if err := old.descriptor.MoveTo(to); err != nil {
			return nil, err
		}
	}
	moves.state.Store(&queue{loop: to, done: old.done, size: old.size, errors: old.errors, descriptor: old.descriptor})
	old.moved, old.done, old.descriptor = true, container.Queue[fabric.Completion]{}, nil
	return d.leaveLoop(old), nil
}
