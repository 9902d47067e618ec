package comm

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
)

// This file ends the messages that cannot succeed any more.
//
// Whoever learns of a revocation or a lost rank stores the reason, and then cancels
// by context. Whoever posts looks for a reason after the post. So one of the two
// cancels it, and they share no lock.

// contextOf is that of all messages to and from one partner.
func contextOf(rank int) uint64 { return uint64(rank - AnyRank) }

// whyGone says why nothing more will pass to or from a partner, if that is so.
func (c *Comm) whyGone(p *partner) error {
	reason := c.stopped.Load()
	if reason == nil {
		reason = p.gone.Load()
	}
	if reason == nil {
		return nil
	}
	return *reason
}

// cancelIfGone follows every post, and reports whether it cancelled.
func (c *Comm) cancelIfGone(t *transfer) bool {
	if c.whyGone(t.partner) == nil {
		return false
	}
	t.request.Cancel()
	return true
}

// stop cancels all sends and receives. The group ends its own collectives.
func (c *Comm) stop(reason error) {
	if !c.stopped.CompareAndSwap(nil, &reason) {
		return
	}
	for i := range c.partners {
		_ = c.channel.Cancel(contextOf(c.partners[i].rank)) // not found if there are none
	}
	c.wakeProbes()
}

// spreadRevocation follows a call that failed.
func (c *Comm) spreadRevocation(ctx context.Context, err error) {
	if errors.Is(err, ErrRevoked) {
		c.revocationKnown.Store(true)
		c.group.Flush(ctx)
	}
}

// reported passes on the result of a collective, and notes if that tells the program of a revocation.
func (c *Comm) reported(err error) error {
	if err != nil && errors.Is(err, ErrRevoked) {
		c.revocationKnown.Store(true)
	}
	return err
}

// failCollective passes on the result of a collective that this package makes of several of the
// group's. A failure between two of those must revoke the group too.
func (c *Comm) failCollective(ctx context.Context, err error) error {
	if err != nil && !errors.Is(err, ErrRevoked) && !errors.Is(err, fabric.ErrClosed) {
		err = c.group.Refuse(err)
	}
	c.spreadRevocation(ctx, err)
	return err
}

// noteLoss records a link that went down. That is no failure yet: the rank may
// have done its part and left. But messages may be missing, so it is final.
func (c *Comm) noteLoss(peer fabric.Peer, why error) {
	rank, ok := c.ranks[peer]
	if !ok || c.group == nil {
		return
	}
	p := c.partner(rank)
	p.left.Store(false)
	if p.gone.Load() != nil {
		c.reviewLater(p) // a post may have tried for a new link
		return
	}
	c.giveUp(p, c.loss(rank, why))
	p.unjudged = !errors.Is(why, fabric.ErrPeerClosed)
	if c.partner(AnyRank).asked.Load() {
		c.judge(p)
	}
	c.countGone(p)
}

// noteLeaving records a rank that has closed the communicator. All that it sent is here.
func (c *Comm) noteLeaving(rank int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.partner(rank)
	if p.gone.Load() != nil {
		return
	}
	p.left.Store(true)
	p.finished.Store(true)
	c.giveUp(p, fmt.Errorf("%s: %w: it left the communicator", c.name(rank), fabric.ErrPeerLost))
	c.countGone(p)
}

var errAllGone = fmt.Errorf("%w: every other rank has gone", fabric.ErrPeerLost)

func (c *Comm) countGone(last *partner) {
	if c.lostRanks++; c.lostRanks == c.Size()-1 {
		c.giveUp(c.partner(AnyRank), fmt.Errorf("%w; the last was %s", errAllGone, (*last.gone.Load()).Error()))
	}
}

// forgiven reports whether a send that went nowhere succeeds all the same. It is a
// small one to a rank that has left, which a moment earlier would have succeeded too,
// and then been dropped as a message that nobody received.
func (c *Comm) forgiven(t *transfer) bool {
	return t.op == fabric.OpSend && t.partner.left.Load() && c.group.Err() == nil && t.size <= c.job.eagerLimit
}

func (c *Comm) giveUp(p *partner, reason error) {
	if p.gone.CompareAndSwap(nil, &reason) {
		_ = c.channel.Cancel(contextOf(p.rank)) // not found if there are none
		c.stopAgreeing(p)
		c.wakeProbes()
		c.reviewLater(p)
	}
}

// reviewLater has the handler call review, after the completions that are due now.
func (c *Comm) reviewLater(p *partner) {
	if c.stopped.Load() == nil && !p.reviewDue.Swap(true) {
		_ = c.channel.Post(fabric.Completion{Op: fabric.OpRequest, Context: contextOf(p.rank)}) // fails only after Close
	}
}

// review takes the results of a lost partner's requests that nobody is waiting for.
// One that failed must revoke the communicator now: its owner may be waiting for
// something else, which depends on it.
func (c *Comm) review(p *partner) {
	p.reviewDue.Store(false)
	for _, t := range c.pool.handedOut(&p.shelf) {
		t.tryEnd()
	}
}
