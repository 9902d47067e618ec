package coll

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// An offloaded barrier sends no message, so only a receive for the opening of some
// other collective can find out that the previous rank disagrees. That receive cannot
// stay posted between barriers, or it would take the next collective's data.
//
// Members that disagree never pass the barrier. So the receive is posted only once
// the barrier has taken a while, and a quick one costs no post and no cancel. A group
// with a ledger uses that instead, at the same moment.

const (
	// briefPolls is the progress calls after which a non-blocking barrier is watched.
	briefPolls = 64
	// A blocking one is watched when its caller is about to sleep. If other traffic keeps
	// the caller awake, that happens after briefChecks looks at its context.
	briefChecks = 1024
)

func (g *Group) watchBarrier() {
	g.offload.watched = true
	if g.ledger != nil {
		g.worry()
	} else if err := g.expectOpening(opening{ticket: g.head.ticket, signature: g.head.shape.signature, unwanted: true}); err != nil {
		g.fail(g.head.ticket, err)
	}
}

// waitBriefly is the first wait of a caller that runs the head. If it gets long, the members
// may disagree.
func (g *Group) waitBriefly() {
	g.brief.checks.Store(0)
	if g.posted && g.awaitRound(&g.brief) == nil || !g.posted && g.sleep(&g.brief) == nil {
		return
	}
	if g.offload.running {
		g.watchBarrier()
	} else {
		g.worry()
	}
}

// pollBarrierBriefly is for a barrier that its caller does not run. It counts progress calls by having each
// call the handler.
func (g *Group) pollBarrierBriefly() {
	o := &g.offload
	switch {
	case o.watched || o.polling:
	case o.polls == briefPolls:
		g.watchBarrier()
	default:
		o.polls++
		// If the channel is closed, the barrier ends by itself.
		o.polling = g.data.Post(fabric.Completion{Op: fabric.OpCollective, Context: barrierPolled}) == nil
	}
}

// A briefContext ends when a wait is about to sleep on it, or has checked it many
// times. Unlike a deadline it needs no timer and no allocation.
type briefContext struct {
	checks atomic.Int64
}

var closedChannel = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

func (c *briefContext) Done() <-chan struct{} {
	c.checks.Store(briefChecks)
	return closedChannel
}

func (c *briefContext) Err() error {
	if c.checks.Add(1) > briefChecks {
		return context.Canceled
	}
	return nil
}

func (*briefContext) Deadline() (time.Time, bool) { return time.Time{}, false }
func (*briefContext) Value(any) any               { return nil } // any: as in context.Context
