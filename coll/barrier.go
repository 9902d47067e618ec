package coll

import (
	"encoding/binary"
	"math/rand/v2"
	"reflect"

	"github.com/weft-fabric/weft/coll/internal/kernel"
	"github.com/weft-fabric/weft/fabric"
)

// offload is the state of the barrier that a provider may run. A group's first
// barrier is a vote on it.
type offload struct {
	refuse  bool
	planned bool           // the vote has been started
	barrier fabric.Barrier // what the provider offered
	adopted bool           // every member has one
	lost    error          // some member's link has gone down
	running bool           // the group's head awaits the provider's completion

	// For watch.go.
	watched bool
	polls   int
	polling bool // a barrierPolled is on its way
}

func (o *offload) drop() {
	if o.barrier != nil {
		_ = o.barrier.Close() // fails only if the channel is closed
		o.barrier = nil
	}
}

// BarrierOffloaded reports whether the provider runs the group's barriers. The
// members settle that in their first barrier, and until it ends the answer is false.
func (g *Group) BarrierOffloaded() bool {
	g.mu.lock()
	defer g.mu.unlock()
	return g.offload.adopted
}

func (g *Group) planBarrier(op *operation) {
	p := &op.plan
	switch {
	case p.size == 1:
	case !g.offload.planned:
		g.offload.planned = true
		op.shape.dst = -1 // no later call may use this plan
		op.combine = kernel.Find(kernel.And, reflect.Uint8, 1)
		p.vote()
	default:
		// The vote may not have ended yet, so the choice is a step of the plan.
		p.add(step{action: doOffload})
		p.equalBlocks(0)
		switch {
		case p.hosts.count > 1:
			p.throughLeaders(dstBuffer)
		case p.team > 1:
			p.inTeams(dstBuffer)
		default:
			for d := 1; d < p.size; d *= 2 { // dissemination
				p.shift(d, span{}, span{})
				p.wait()
			}
		}
	}
}

// vote is a star round rank 0, which gives it the links that an offloaded
// barrier needs: all report, it sends the barrier's ID, all vote, it sends the
// outcome.
func (p *plan) vote() {
	id, yes := p.temp(8), p.temp(1)
	p.greet()
	if p.rank != 0 {
		p.send(0, span{})
		p.recv(0, id)
		p.phase++
		p.wait()
		p.add(step{action: doOffer, at: yes, a: id})
		p.send(0, yes)
		p.wait()
		p.recv(0, yes)
		p.wait()
		p.add(step{action: doAdopt, at: yes})
		return
	}
	votes := p.temp(p.size)
	for rank := 1; rank < p.size; rank++ {
		p.recv(rank, span{})
	}
	p.wait()
	p.add(step{action: doOffer, at: yes, a: id})
	for rank := 1; rank < p.size; rank++ {
		p.send(rank, id)
	}
	p.phase++
	for rank := 1; rank < p.size; rank++ {
		p.recv(rank, votes.block(rank, 1))
	}
	p.wait()
	for rank := 1; rank < p.size; rank++ {
		p.combine(yes, yes, votes.block(rank, 1))
	}
	p.add(step{action: doAdopt, at: yes})
	for rank := 1; rank < p.size; rank++ {
		p.send(rank, yes)
	}
}

func (g *Group) offloadStep(op *operation, s *step) error {
	o := &g.offload
	switch {
	case s.action == doOffer:
		op.bytes(&s.at)[0] = 0
		if g.offer(op.bytes(&s.a)) {
			op.bytes(&s.at)[0] = 1
		}
	case s.action == doAdopt:
		o.adopted = op.bytes(&s.at)[0] == 1 && o.barrier != nil
		if !o.adopted {
			o.drop()
		}
	case o.adopted && o.lost != nil:
		return o.lost // it cannot have passed a barrier that we have not entered
	case o.adopted:
		o.running, o.watched, o.polls = true, false, 0 // if Start fails, the revocation undoes this
		op.pc = len(op.plan.steps)
		return o.barrier.Start(barrierEnded)
	}
	return nil
}

// endBarrier takes the provider's completion. A revocation stops waiting for that, and
// leaves the barrier open: to close it would show the other members a loss, ahead of
// the notice with the real cause.
func (g *Group) endBarrier(err error) {
	if !g.offload.running {
		return
	}
	g.offload.running = false
	g.openings.cancel(g.head.ticket)
	if err != nil {
		g.fail(g.head.ticket, err)
	}
}

// offer asks the provider for a barrier. Rank 0 chooses the ID.
func (g *Group) offer(id []byte) bool {
	if g.rank == 0 {
		binary.LittleEndian.PutUint64(id, rand.Uint64())
	}
	provider, ok := g.data.(fabric.BarrierOffloader)
	if !ok || g.offload.refuse {
		return false
	}
	cfg := fabric.BarrierConfig{Members: g.peers(), Rank: g.rank, ID: binary.LittleEndian.Uint64(id)}
	b, err := provider.OffloadBarrier(cfg)
	if err == nil { // whatever the trouble, messages will do
		g.offload.barrier = b
	}
	return err == nil
}
