package coll

import (
	"crypto/rand"
	"errors"
	"math"

	"github.com/weft-fabric/weft/fabric"
)

// A collective that the group's Offloader accepts has two plans in one: steps that hand it
// over, and the ordinary ones, which are skipped if they do. The first such collective
// starts with a vote, so a plan may be made before anyone knows which half will run.

// delegate is the state of [Config.Offloader].
type delegate struct {
	offloader fabric.Offloader
	offload   fabric.Offload
	planned   bool // the vote has been started
	adopted   bool // it has worked on every member
	active    bool // it has the group's head
	waiting   bool // for its completion
	trial     bool
	ended     []fabric.Completion // of its last posts
}

// delegatedPhase is in the tag of its messages, and of no plan's.
const delegatedPhase = math.MaxUint16

var delegatedKinds = map[kind]fabric.CollectiveKind{
	barrier: fabric.CollectiveBarrier, broadcast: fabric.CollectiveBroadcast, reduce: fabric.CollectiveReduce,
	allreduce: fabric.CollectiveAllreduce, allgather: fabric.CollectiveAllgather, gather: fabric.CollectiveGather,
	scatter: fabric.CollectiveScatter, alltoall: fabric.CollectiveAlltoall, scan: fabric.CollectiveScan, exscan: fabric.CollectiveExscan,
}

// Offloaded reports whether [Config.Offloader] runs the collectives that it accepts. The members
// settle that in the first of those, and until it ends the answer is false.
func (g *Group) Offloaded() bool {
	g.mu.lock()
	defer g.mu.unlock()
	return g.delegate.adopted
}

// planDelegation starts the plan of a call with blocks of n bytes, and returns the scratch that this takes.
func (g *Group) planDelegation(op *operation, c *call, n int) (scratch int) {
	p, d := &op.plan, &g.delegate
	if d.offloader == nil || p.size == 1 || !d.offloader.Accepts(delegatedKinds[c.kind], n, p.size) {
		return 0
	}
	if !d.planned {
		d.planned, op.shape.dst = true, -1 // no later call may use this plan
		p.voteOnDelegate()
	}
	choice := len(p.steps)
	p.add(step{action: doChoose})
	if c.kind != barrier { // the signatures of these messages show that all agree
		p.unanimous(span{}, span{})
	}
	p.wait()
	p.add(step{action: doDelegate, rank: c.root, count: c.width})
	p.wait()
	p.phase++
	p.steps[choice].count = len(p.steps)
	scratch, p.scratch = p.scratch, 0
	return scratch
}

// voteOnDelegate spreads an ID from rank 0. Then all say whether they have an offload, and whether it works.
func (p *plan) voteOnDelegate() {
	id, yes, theirs := p.temp(16), p.temp(1), p.temp(1)
	p.add(step{action: doDrawID, at: id})
	for d := 1; d < p.size; d *= 2 {
		if p.rank < d && p.rank+d < p.size {
			p.send(p.rank+d, id)
		} else if d <= p.rank && p.rank < 2*d {
			p.recv(p.rank-d, id)
		}
		p.wait()
	}
	p.add(step{action: doOpen, at: yes, a: id})
	p.unanimous(yes, theirs)
	p.add(step{action: doTry, at: yes})
	p.wait()
	p.add(step{action: doJudge, at: yes})
	p.unanimous(yes, theirs)
	p.add(step{action: doSettle, at: yes})
	p.wait()
}

// unanimous leaves yes true only if it was on all members. With no bytes it is a barrier.
func (p *plan) unanimous(yes, theirs span) {
	p.phase++
	for d := 1; d < p.size; d *= 2 {
		p.shift(d, yes, theirs)
		p.wait()
		if yes.len > 0 {
			p.add(step{action: doTally, at: yes, a: theirs})
		}
	}
}

func (g *Group) delegateStep(op *operation, s *step) error {
	d, at := &g.delegate, op.bytes(&s.at)
	switch s.action {
	case doDrawID:
		_, _ = rand.Read(at) // it cannot fail
	case doOpen:
		g.openDelegate([16]byte(op.bytes(&s.a)))
		fallthrough
	case doJudge:
		at[0] = 0
		if d.offload != nil {
			at[0] = 1
		}
	case doTally:
		at[0] &= op.bytes(&s.a)[0]
	case doTry, doSettle:
		if at[0] == 0 {
			d.drop()
		} else if s.action == doTry {
			return g.startDelegate(op, fabric.Collective{Kind: fabric.CollectiveTrial})
		}
		d.adopted = d.offload != nil
	case doChoose:
		if !d.adopted {
			op.pc = s.count
		}
	case doDelegate:
		op.pc = len(op.plan.steps)
		return g.startDelegate(op, fabric.Collective{
			Kind: delegatedKinds[op.shape.signature.kind()], Root: s.rank, Dst: op.buffers[dstBuffer], Src: op.buffers[srcBuffer],
			Combine: op.combine, ElementSize: s.count,
		})
	}
	return nil
}

func (g *Group) openDelegate(id [16]byte) {
	cfg := fabric.OffloadConfig{Members: g.peers(), Rank: g.rank, ID: id, Channel: g.data, Request: g.round, Context: delegateReady}
	if offload, err := g.delegate.offloader.Offload(cfg); err == nil { // whatever the trouble, messages will do
		g.delegate.offload = offload
	}
}

func (g *Group) startDelegate(op *operation, c fabric.Collective) error {
	d := &g.delegate
	c.Tag = g.tag(op.ticket, delegatedPhase)
	d.active, d.trial = true, c.Kind == fabric.CollectiveTrial
	return d.offload.Start(c)
}

// advanceDelegate follows the start of a collective, and each end of what the offload waited for.
func (g *Group) advanceDelegate(op *operation) {
	d := &g.delegate
	state, err := d.offload.Advance(d.ended)
	d.ended, d.active, d.waiting = nil, state != fabric.OffloadEnded, state == fabric.OffloadWaiting
	g.posted = state == fabric.OffloadPosted || err != nil // a failure may leave some behind
	if d.trial && errors.Is(err, fabric.ErrNotSupported) {
		d.drop()
		g.posted = false
	} else if err != nil {
		g.fail(op.ticket, err)
	}
}

// checkDelegated is checkResults for the offload's posts.
func (g *Group) checkDelegated(op *operation, results []fabric.Completion) {
	g.delegate.ended = results
	for i := range results {
		if c := &results[i]; c.Err != nil && !g.revoked(op.ticket) {
			g.fail(op.ticket, g.blame(g.ranks[c.Peer], c.Err))
		}
	}
}

// awaitedByDelegate returns the ranks that the offload's posts wait for, if the channel can tell.
func (g *Group) awaitedByDelegate() (ranks []int) {
	if channel, ok := g.data.(fabric.Inspector); ok {
		for _, post := range channel.Backlog(g.Size()).Posts {
			ranks = append(ranks, g.ranks[post.Peer])
		}
	}
	return ranks
}

func (d *delegate) drop() {
	if d.offload != nil {
		_ = d.offload.Close() // nothing of its work is left to lose
	}
	d.offload, d.active, d.waiting = nil, false, false
}
