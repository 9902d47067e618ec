package comm

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// This file ends the messages that cannot succeed any more.
//
// Whoever learns of a revocation or a lost rank stores the reason, and then cancels
// by context. Whoever posts looks for a reason after the post. So one of the two
// cancels it, and they share no lock.

// All sends have one context, and so do all receives from one partner.
const sendContext = 1 << 32

func recvContext(rank int) uint64 { return uint64(rank - AnyRank) }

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
	_ = c.channel.Cancel(sendContext) // not found if there are none
	for i := range c.partners {
		_ = c.channel.Cancel(recvContext(c.partners[i].rank))
	}
}

// spreadRevocation follows a call that failed. It sees this rank's notices off, once,
// since a caller that has just got an error may never make progress again.
func (c *Comm) spreadRevocation(err error) {
	if !errors.Is(err, ErrRevoked) || c.spread.Swap(true) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = c.job.ep.Flush(ctx, fabric.AnyPeer) // ranks that are gone cannot be told
}

// noteLoss records a link that went down. That is no failure yet: the rank may
// have done its part and left. But messages may be missing, so it is final.
func (c *Comm) noteLoss(peer fabric.Peer, cause error) {
	rank, ok := c.ranks[peer]
	if !ok || c.group == nil {
		return
	}
	p := c.partner(rank)
	if p.gone.Load() != nil {
		c.reviewLater(p) // a post may have tried for a new link
		return
	}
	reason := fmt.Errorf("rank %d: %w", rank, cause)
	c.giveUp(p, reason)
	c.lostRanks++
	if p.heard.Load() && !errors.Is(cause, fabric.ErrPeerClosed) {
		c.giveUp(c.partner(AnyRank), reason)
	} else if c.lostRanks == c.Size()-1 {
		c.giveUp(c.partner(AnyRank), fmt.Errorf("%w: every other rank has gone", fabric.ErrPeerLost))
	}
}

func (c *Comm) giveUp(p *partner, reason error) {
	if p.gone.CompareAndSwap(nil, &reason) {
		_ = c.channel.Cancel(recvContext(p.rank)) // not found if there are none
		c.reviewLater(p)
	}
}

// reviewLater has the handler call review, after the completions that are due now.
func (c *Comm) reviewLater(p *partner) {
	if c.stopped.Load() == nil && !p.reviewDue.Swap(true) {
		_ = c.channel.Post(fabric.Completion{Op: fabric.OpRequest, Context: recvContext(p.rank)}) // fails only after Close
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
