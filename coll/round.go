package coll

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/weft-fabric/weft/fabric"
)

// This file posts one round of a plan, and checks how it ended. All its posts
// name the group's one request.

// The context of a post is the index of its step, or this for the receive of an opening message.
const openingContext = math.MaxUint64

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
	for op.first = op.pc; ; {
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
		return g.send(op, s)
	case doGreet:
		if g.members[s.rank].lost == nil {
			return g.send(op, s)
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
	case doOffer, doAdopt, doOffload:
		return g.offloadStep(op, s)
	default:
		return g.delegateStep(op, s)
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

// signature returns that of a step's message.
func (op *operation) signature(s *step) signature { return op.shape.signature ^ signature(s.count) }

func (g *Group) send(op *operation, s *step) error {
	err := g.data.Send(op.bytes(&s.at), fabric.SendOp{
		To: g.members[s.rank].peer, Tag: g.tag(op.ticket, s.phase), Data: uint64(op.signature(s)),
		Context: uint64(op.pc - 1), Rest: g.rest(op, &s.at), Request: g.round,
	})
	if err != nil {
		return g.blame(s.rank, err)
	}
	g.posted = true
	return nil
}

func (g *Group) recv(op *operation, s *step) error {
	from := &g.members[s.rank]
	err := g.data.Recv(op.bytes(&s.at), fabric.RecvOp{
		From: from.peer, Tag: g.tag(op.ticket, s.phase), Data: uint64(op.signature(s)), Flags: fabric.Guarded,
		Context: uint64(op.pc - 1), Rest: g.rest(op, &s.at), Request: g.round,
	})
	if err != nil {
		return g.blame(s.rank, err)
	}
	g.posted = true
	if from.lost != nil && !g.round.Done() {
		g.cancelReceives(s.rank)
	}
	return nil
}

// cancelReceives is for a lost member, whose messages are here already or will
// never come. A receive that was posted after the loss would wait on a new link.
// Those that have matched are not found.
func (g *Group) cancelReceives(rank int) {
	if rank == g.previous() {
		_ = g.data.Cancel(openingContext)
	}
	if !g.posted {
		return
	}
	op := g.head
	for i := op.first; i < op.pc; i++ {
		if s := &op.plan.steps[i]; s.action == doRecv && s.rank == rank {
			_ = g.data.Cancel(uint64(i))
		}
	}
	// A post that has failed by the loss must not wait for the rest of its round, which
	// a slow member may hold up.
	g.checkResults(op, g.round.Ended(nil))
}

// checkRound takes the completions of a round that has ended.
func (g *Group) checkRound(op *operation) {
	g.posted = false
	results, _ := g.round.Wait(context.Background()) // each completion has its own error
	g.checkResults(op, results)
}

func (g *Group) checkResults(op *operation, results []fabric.Completion) {
	if g.delegate.active {
		g.checkDelegated(op, results)
		return
	}
	for i := 0; i < len(results) && !g.revoked(op.ticket); i++ {
		c := &results[i]
		var err error
		switch s := &op.plan.steps[c.Context]; {
		case s.action == doRecv:
			err = g.checkMessage(c, s.rank, op.signature(s), s.at.len+s.at.wrap)
		case s.action == doSend && c.Err != nil: // but a member may finish and leave before it is greeted
			err = g.blame(s.rank, c.Err)
		}
		if err != nil {
			g.fail(op.ticket, err)
		}
	}
}

// checkMessage judges the end of a receive. Nothing is used or passed on before its
// sender's signature is seen to be ours, so a result comes only from members that agree.
func (g *Group) checkMessage(c *fabric.Completion, rank int, own signature, size int) error {
	switch theirs := signature(c.Data); {
	case !arrived(c):
		return g.blame(rank, c.Err)
	case theirs != own:
		return g.disagreement(rank, theirs, own)
	case c.Size != size:
		return fmt.Errorf("%w: %s sent %d bytes where %s expected %d", ErrMismatch, g.name(rank), c.Size, g.name(g.rank), size)
	}
	return nil
}

func (g *Group) disagreement(rank int, theirs, own signature) error {
	if own.kind().pairwise() && theirs^own <= maxCount {
		elem, detail, _ := own.decode(g.Size())
		expected := detail & maxCount
		return fmt.Errorf("%w: %s sent %d %v where %s expected %d", ErrMismatch, g.name(rank), expected^uint64(theirs^own), elem, g.name(g.rank), expected)
	}
	return fmt.Errorf("%w: %s called %s, and %s called %s", ErrMismatch, g.name(rank), theirs.describe(g.Size()), g.name(g.rank), own.describe(g.Size()))
}

// arrived reports whether a receive got a message, of whatever size.
func arrived(c *fabric.Completion) bool { return c.Err == nil || errors.Is(c.Err, fabric.ErrTruncated) }

// blame says why a post to or from a member failed.
func (g *Group) blame(rank int, cause error) error {
	if lost := g.members[rank].lost; lost != nil {
		return lost
	}
	return fmt.Errorf("%s: %w", g.name(rank), cause)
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
