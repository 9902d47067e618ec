package coll

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
)

// This file posts one round of a plan, and checks how it ended. All its posts
// name the group's one request.

// The context of a post is the other member's rank, with one of these for a send.
// So one Cancel finds all the receives from a member.
const (
	sendContext  = 1 * MaxMembers
	greetContext = 2 * MaxMembers
)

// A tag holds the group's ID, and the low bits of the ticket and of the phase.
// Messages match in order, so the low bits are enough.
func (g *Group) tag(ticket uint64, phase uint16) uint64 {
	return uint64(g.id)<<32 | uint64(uint16(ticket))<<16 | uint64(phase)
}

// postRound runs the steps of the next round.
func (g *Group) postRound(op *operation) error {
	if op.pc == 0 {
		if len(g.scratch) < op.plan.scratch {
			g.scratch = make([]byte, op.plan.scratch)
		}
		op.buffers[scratchBuffer] = g.scratch
	}
	for {
		s := &op.plan.steps[op.pc]
		op.pc++
		err := g.runStep(op, s)
		if err != nil || op.pc == len(op.plan.steps) || op.plan.steps[op.pc].newRound || g.revoked(op.ticket) {
			return err
		}
	}
}

func (g *Group) runStep(op *operation, s *step) error {
	switch s.action {
	case doSend:
		if lost := g.members[s.rank].lost; lost != nil {
			return lost
		}
		return g.send(op, s, sendContext)
	case doGreet:
		if g.members[s.rank].lost == nil {
			return g.send(op, s, greetContext)
		}
	case doExpect:
		return g.expectOpening(opening{ticket: op.ticket, signature: op.shape.signature})
	case doRecv:
		return g.recv(op, s)
	case doCombine:
		op.combine(op.bytes(&s.at), op.bytes(&s.a), op.bytes(&s.b))
	case doCopy:
		if to, from := op.bytes(&s.at), op.bytes(&s.a); !same(to, from) {
			copy(to, from)
		}
	default:
		return g.offloadStep(op, s)
	}
	return nil
}

func (op *operation) bytes(s *span) []byte { return op.buffers[s.buffer][s.off : s.off+s.len] }

// rest returns the part of a span that wraps round to the start of its buffer.
func (g *Group) rest(op *operation, s *span) [][]byte {
	if s.wrap == 0 {
		return nil
	}
	g.wrapped[0] = op.buffers[s.buffer][:s.wrap]
	return g.wrapped[:]
}

func (g *Group) send(op *operation, s *step, context uint64) error {
	err := g.data.Send(op.bytes(&s.at), fabric.SendOp{
		To: g.members[s.rank].peer, Tag: g.tag(op.ticket, s.phase), Data: uint64(op.shape.signature),
		Context: context + uint64(s.rank), Rest: g.rest(op, &s.at), Request: g.round,
	})
	g.posted = g.posted || err == nil
	return err
}

func (g *Group) recv(op *operation, s *step) error {
	from := &g.members[s.rank]
	from.awaited = s.at.len + s.at.wrap
	err := g.data.Recv(op.bytes(&s.at), fabric.RecvOp{
		From: from.peer, Tag: g.tag(op.ticket, s.phase), Context: uint64(s.rank), Rest: g.rest(op, &s.at), Request: g.round,
	})
	if err != nil {
		return err
	}
	g.posted = true
	if from.lost != nil && !g.round.Done() {
		g.cancelReceives(s.rank)
	}
	return nil
}

// cancelReceives is for a lost member, whose messages are here already or will
// never come. A receive that was posted after the loss would wait on a new link.
func (g *Group) cancelReceives(rank int) {
	_ = g.data.Cancel(uint64(rank)) // not found if all have matched
	g.checkRoundSoFar()
}

// checkRound takes the completions of a round that has ended.
func (g *Group) checkRound(op *operation) {
	g.posted = false
	results, _ := g.round.Wait(context.Background()) // each completion has its own error
	g.checkResults(op, results)
}

// checkRoundSoFar follows the loss of a member. A post that has failed by that must
// not wait for the rest of its round, which a slow member may hold up.
func (g *Group) checkRoundSoFar() {
	if g.posted {
		g.checkResults(g.head, g.round.Ended(nil))
	}
}

func (g *Group) checkResults(op *operation, results []fabric.Completion) {
	for i := 0; i < len(results) && !g.revoked(op.ticket); i++ {
		c := &results[i]
		var err error
		rank := int(c.Context % MaxMembers)
		switch {
		case c.Context < sendContext:
			err = g.checkMessage(c, op.shape.signature, g.members[rank].awaited)
		case c.Context < greetContext && c.Err != nil: // a member may finish and leave before it is greeted
			err = g.blame(rank, c.Err)
		}
		if err != nil {
			g.fail(op.ticket, err)
		}
	}
}

// checkMessage judges the end of a receive. Nothing is used or passed on before its
// sender's signature is seen to be ours, so a result comes only from members that agree.
func (g *Group) checkMessage(c *fabric.Completion, own signature, size int) error {
	rank, theirs := int(c.Context), signature(c.Data)
	switch {
	case !arrived(c):
		return g.blame(rank, c.Err)
	case theirs != own:
		return g.disagreement(rank, theirs, own)
	case c.Size != size:
		return fmt.Errorf("%w: rank %d sent %d bytes where rank %d expected %d", ErrMismatch, rank, c.Size, g.rank, size)
	}
	return nil
}

func (g *Group) disagreement(rank int, theirs, own signature) error {
	return fmt.Errorf("%w: rank %d called %v, and rank %d called %v", ErrMismatch, rank, theirs, g.rank, own)
}

// arrived reports whether a receive got a message, of whatever size.
func arrived(c *fabric.Completion) bool { return c.Err == nil || errors.Is(c.Err, fabric.ErrTruncated) }

// blame says why a post to or from a member failed.
func (g *Group) blame(rank int, cause error) error {
	if lost := g.members[rank].lost; lost != nil {
		return lost
	}
	return fmt.Errorf("rank %d: %w", rank, cause)
}

// noteLoss records a link that went down. That is no failure yet: the member
// may have done its part and left.
func (g *Group) noteLoss(peer fabric.Peer, cause error) {
	if peer == fabric.AnyPeer { // the endpoint was closed
		g.fail(0, fabric.ErrClosed)
		return
	}
	rank, ok := g.ranks[peer]
	if !ok || g.members[rank].lost != nil {
		return
	}
	g.members[rank].lost = g.blame(rank, cause)
	g.offload.lost = g.members[rank].lost
	if g.ledger != nil && rank == g.previous() {
		g.ledger.blind = true
	}
	g.cancelReceives(rank)
}
