package coll

import (
	"context"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
)

// This file runs a group's collectives, one at a time and in order.
//
// A blocking collective that finds the group idle is run by its caller, who posts
// a round, waits for it, and posts the next. Any other goes through the same
// steps in the data channel's handler, which is told when a round has ended.

// An operation is a collective in flight. One that has ended is kept with its
// plan, which a call of the same shape uses again.
type operation struct {
	next    *operation
	ticket  uint64
	shape   shape
	plan    plan
	buffers [bufferCount][]byte
	combine combiner
	first   int  // the first step of the last round that was posted
	pc      int  // the next step
	report  bool // it ends in a completion, with this context
	context uint64
}

// maxSpare is how many ended operations a group keeps.
const maxSpare = 256

// The contexts of the data channel's completions that are not those of posts.
const (
	roundEnded = iota + 1
	openingArrived
	barrierEnded
	barrierPolled
	delegateReady
)

// run is the blocking form of every collective.
func (g *Group) run(ctx context.Context, c *call) error {
	err := g.complete(ctx, c)
	if err == nil {
		return nil
	}
	g.Flush(ctx)
	return &fabric.OpError{Op: c.kind.String(), Err: err}
}

func (g *Group) complete(ctx context.Context, c *call) error {
	g.mu.lock()
	defer g.mu.unlock()
	op, err := g.enqueue(c)
	if err != nil {
		return err
	}
	ticket := op.ticket
	if op == g.head {
		g.runInCaller(ctx, op)
	} else if err := g.awaitEnd(ctx, ticket); err != nil {
		g.abandon(g.gaveUp(err))
		_ = g.awaitEnd(context.Background(), ticket) // fails only if the endpoint is closed, which frees the buffers too
	}
	if ticket > g.ended || ticket >= g.failedFrom {
		return g.revocation.err
	}
	return nil
}

// runInCaller runs the group's head to its end.
func (g *Group) runInCaller(ctx context.Context, op *operation) {
	g.callerRuns = true
	defer func() { g.callerRuns = false }() // even if a Func panics, so that Close can end op
	for !g.proceed(op) {
		var err error
		switch {
		case g.worries() || g.offload.running && !g.offload.watched:
			g.waitBriefly()
		case g.posted:
			err = g.awaitRound(ctx)
		default:
			err = g.sleep(ctx)
		}
		if err != nil {
			g.fail(op.ticket, g.gaveUp(err))
			ctx = context.Background() // the buffers must still come back
		}
	}
	g.finish(op)
	g.advance()
}

// start is the non-blocking form of every collective.
func (g *Group) start(c *call, context uint64) error {
	g.mu.lock()
	defer g.mu.unlock()
	op, err := g.enqueue(c)
	if err != nil {
		return &fabric.OpError{Op: c.kind.String(), Err: err}
	}
	op.report, op.context = true, context
	if op == g.head {
		g.advance()
	}
	return nil
}

// enqueue checks a call, and puts it behind those in flight.
func (g *Group) enqueue(c *call) (*operation, error) {
	ticket := g.started + 1
	if g.closed {
		return nil, fabric.ErrClosed
	}
	if ticket >= g.departure.ticket {
		g.fail(g.departure.ticket, g.departure.err)
	}
	if g.revoked(ticket) {
		g.revocation.unreported = false
		return nil, g.revocation.err
	}
	if len(g.spare) == 0 {
		g.spare = append(g.spare, new(operation))
	}
	last := len(g.spare) - 1
	op := g.spare[last]
	if err := g.prepare(op, c); err != nil {
		g.fail(ticket, err)
		return nil, g.failure(err)
	}
	g.spare[last], g.spare = nil, g.spare[:last]
	g.started = ticket
	op.ticket, op.pc, op.report = ticket, 0, false
	op.buffers[dstBuffer], op.buffers[srcBuffer] = c.dst, c.src
	if g.head == nil {
		g.head = op
	} else {
		g.tail.next = op
	}
	g.tail = op
	return op, nil
}

// resume follows anything that may let the head go on, whoever runs it.
func (g *Group) resume() {
	if !g.callerRuns {
		g.advance()
	}
	g.wake()
}

// advance runs the collectives in flight as far as they can go without waiting,
// and has the handler called when they can go further.
func (g *Group) advance() {
	for g.head != nil && !g.notifying {
		switch {
		case g.proceed(g.head):
			g.finish(g.head)
		case g.posted:
			g.worry()
			g.notifying = true
			g.round.Notify(roundEnded)
		case g.offload.running:
			g.pollBarrierBriefly()
			if g.offload.running { // or else it has just been found to have failed
				return
			}
		default: // until the previous rank's signatures arrive
			g.worry()
			return
		}
	}
}

// proceed runs the head until it has to wait, and reports whether it has ended.
func (g *Group) proceed(op *operation) bool {
	for {
		if g.posted {
			if !g.round.Done() {
				return false
			}
			g.checkRound(op)
		}
		switch {
		case g.revoked(op.ticket):
			return true
		case g.offload.running || g.delegate.waiting:
			return false
		case g.delegate.active:
			g.advanceDelegate(op)
			continue
		case op.pc == len(op.plan.steps):
			return true
		case op.pc == 0 && !g.mayBegin(op):
			return false
		case g.revoked(op.ticket): // which mayBegin may have found
			return true
		}
		if err := g.postRound(op); err != nil {
			g.fail(op.ticket, err)
		}
	}
}

func (g *Group) finish(op *operation) {
	var err error
	if g.revoked(op.ticket) {
		g.failedFrom, g.revocation.unreported = min(g.failedFrom, op.ticket), false
		err = &fabric.OpError{Op: op.shape.signature.kind().String(), Err: g.revocation.err}
	} else if l := g.ledger; l != nil && l.rooted != op.ticket {
		l.agreed(op.ticket)
	}
	g.ended, g.head = op.ticket, op.next
	op.next, op.buffers, g.wrapped[0] = nil, [bufferCount][]byte{}, nil
	if len(g.spare) < maxSpare {
		g.spare = append(g.spare, op)
	}
	if op.report {
		// This fails only if the owner has closed the channel.
		_ = g.events.Post(fabric.Completion{Op: fabric.OpCollective, Context: op.context, Err: err})
	}
	g.wake()
}

// takeBox lends n bytes, aligned for an element of that size.
func (g *Group) takeBox(n int) (box []byte) {
	g.mu.lock()
	defer g.mu.unlock()
	if last := len(g.boxes) - 1; last >= 0 {
		box, g.boxes = g.boxes[last], g.boxes[:last]
	}
	if cap(box) < n {
		box = element.Bytes(make([]uint64, (n+7)/8))
	}
	return box[:n]
}

func (g *Group) returnBox(box []byte) {
	g.mu.lock()
	defer g.mu.unlock()
	if len(g.boxes) < maxSpare {
		g.boxes = append(g.boxes, box)
	}
}

// abandon fails the collectives in flight.
func (g *Group) abandon(cause error) {
	if g.head != nil {
		g.fail(g.head.ticket, cause)
		g.resume()
	}
}

func (g *Group) handleData(c fabric.Completion) {
	g.mu.lock()
	defer g.mu.unlock()
	switch {
	case c.Op == fabric.OpPeerLost:
		g.noteLoss(c.Peer, c.Err)
	case c.Context == roundEnded:
		g.notifying = false
	case c.Context == openingArrived:
		g.openings.notifying = false
		g.checkOpenings()
	case c.Context == barrierEnded:
		g.endBarrier(c.Err)
	case c.Context == barrierPolled:
		g.offload.polling = false
	case c.Context == delegateReady:
		g.delegate.waiting = false
	}
	g.resume()
}

// The functions below release the group's mutex while they wait.

func (g *Group) awaitRound(ctx context.Context) error {
	g.mu.unlock()
	defer g.mu.lock()
	return g.round.Await(ctx)
}

// awaitEnd waits for a collective that the caller does not run.
func (g *Group) awaitEnd(ctx context.Context, ticket uint64) error {
	for g.ended < ticket {
		if err := g.sleep(ctx); err != nil && g.ended < ticket {
			return err
		}
	}
	return nil
}

// sleep makes progress until the next wake. It is for whatever is not a round.
func (g *Group) sleep(ctx context.Context) error {
	g.sleeping = true
	next := g.wakeCount + 1
	g.mu.unlock()
	defer g.mu.lock()
	return g.wakes.Wait(ctx, next)
}

func (g *Group) wake() {
	if g.sleeping {
		g.sleeping = false
		g.wakeCount++
		g.wakes.Add(1)
	}
}
