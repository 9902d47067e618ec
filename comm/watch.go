package comm

import (
	"fmt"

	"github.com/weft-fabric/weft/fabric"
)

// This file finds out whether a rank that has gone has finished or died.
//
// A receive from any rank must outlast the ranks that finish, and end when one
// dies. Only over a link that it has used is a rank sure to say that it is
// closing, so such a receive asks every rank for an answer.

// The tags of the empty messages on the watch channel.
const (
	question = iota
	answer
)

// ask comes before the first message to or from a partner. For the question to one rank, see endpoint.go.
func (c *Comm) ask(p *partner) {
	if p.rank == AnyRank {
		c.watchAll()
	} else if !p.asked.Swap(true) && p.gone.Load() == nil {
		c.ep.tell(p.peer, haveYouLeft, c.slot, c.id)
	}
}

// watchAll asks every rank, once.
func (c *Comm) watchAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for rank := range c.Size() {
		p := c.partner(rank)
		c.ask(p)
		c.tell(p, question)
		c.judge(p)
	}
	c.partner(AnyRank).asked.Store(true)
}

// judge ends the receives from any rank, if p was lost without a goodbye and has died.
// For one that was never heard, see fate.go.
func (c *Comm) judge(p *partner) {
	if !p.unjudged || c.whyGone(c.partner(AnyRank)) != nil {
		return
	}
	p.unjudged = false
	if p.heard.Load() {
		c.giveUp(c.partner(AnyRank), *p.gone.Load())
	} else if c.job.died(p.worldRank) {
		c.giveUp(c.partner(AnyRank), fmt.Errorf("%s died, or exited without Close: %w", c.name(p.rank), *p.gone.Load()))
	}
}

// tell sends a rank one message at most, so there is always room for it. A question
// serves as an answer too, and only a rank that was heard is answered.
func (c *Comm) tell(p *partner, tag uint64) {
	if !p.told && p.rank != c.Rank() && c.whyGone(p) == nil {
		p.told = true
		_ = c.watch.Send(nil, fabric.SendOp{To: p.peer, Tag: tag, Flags: fabric.Quiet}) // fails only after Close
	}
}

func (c *Comm) listen() error { return c.watch.Recv(nil, fabric.RecvOp{Ignore: question | answer}) }

func (c *Comm) handleWatch(e fabric.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch e.Op {
	case fabric.OpSend: // it failed
		c.noteLoss(e.Peer, e.Err)
	case fabric.OpRecv:
		if rank, ok := c.ranks[e.Peer]; ok && e.Err == nil {
			p := c.partner(rank)
			c.hear(p)
			if p.heard.Load() && e.Tag == question {
				c.tell(p, answer)
			}
		}
		_ = c.listen() // fails only once the channel is closed
	default:
	}
}

// hear notes that a rank has used a link whose end we will be told of. The
// link may instead have gone before the channel was open.
func (c *Comm) hear(p *partner) {
	if p.heard.Load() || p.gone.Load() != nil {
		return
	}
	info, _ := c.ep.PeerInfo(p.peer) // on an error, no link is up
	if info.State == fabric.LinkUp {
		p.heard.Store(true)
	}
}
