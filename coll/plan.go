package coll

import "math/bits"

// Sizes in bytes at which the algorithm changes. They are part of the protocol:
// all members must have the same.
const (
	// From here, reductions split the vector among the members.
	splitReductionSize = 32 << 10
	// From here, a broadcast is a scatter and a ring.
	splitBroadcastSize = 256 << 10
	// From this mean block, an allgather is a ring.
	ringAllgatherBlock = 32 << 10
	// From this block, gather and scatter skip the tree, and an allgather the hosts' leaders.
	directBlock = 8 << 10
	// Up to this block, and from this many members, alltoall forwards blocks.
	forwardedAlltoallBlock   = 256
	forwardedAlltoallMembers = 8
)

// alltoallPeers is how many members a direct alltoall talks to at once.
const alltoallPeers = 8

// A plan is one member's part in a collective: rounds of steps, each round
// starting when the posts of the one before have completed.
//
// Unless the group has a ledger, every plan starts by sending to the next rank and
// receiving from the previous one, in phase 0: see opening.go.
//
// After that, a round has its sends before its receives, and two members post the messages
// between them in one order. It then ends even if a provider's queues hold only one post each.
type plan struct {
	steps   []step
	scratch int // bytes

	// For making the plan.
	rank, size int
	team       int // see plan_team.go
	hosts      *hosts
	greets     bool
	phase      uint16 // goes in the tag
	newRound   bool
	bounds     []int // block i is the bytes from bounds[i] to bounds[i+1]
	order      []int
	in, out    []block // of dst and src, if they are uneven
	pieces     []piece // see plan_spread.go
}

type action uint8

const (
	doSend    action = iota // at goes to rank
	doRecv                  // at comes from rank
	doCombine               // at = a op b
	doCopy                  // at = a
	doGreet                 // an empty opening message goes to rank
	doExpect                // one is to come from the previous rank
	doOffer                 // see barrier.go
	doAdopt
	doOffload
	doDrawID // this and the rest: see delegate.go
	doOpen
	doTry
	doJudge
	doTally
	doSettle
	doChoose
	doDelegate
)

type step struct {
	action   action
	newRound bool
	phase    uint16
	rank     int
	count    int // for the signature of a pairwise message
	at, a, b span
}

const (
	dstBuffer = iota
	srcBuffer
	scratchBuffer
	bufferCount
)

// A span is a range of bytes in one of an operation's buffers. That of a message
// may go on for wrap more bytes at the buffer's start.
type span struct {
	buffer         uint8
	off, len, wrap int
}

func dstSpan(n int) span { return span{buffer: dstBuffer, len: n} }
func srcSpan(n int) span { return span{buffer: srcBuffer, len: n} }

func (s span) slice(lo, hi int) span { return span{buffer: s.buffer, off: s.off + lo, len: hi - lo} }

// block returns the i'th piece of n bytes.
func (s span) block(i, n int) span { return s.slice(i*n, (i+1)*n) }

// makePlan is for a call with blocks of n bytes.
func (g *Group) makePlan(op *operation, c *call, n int) {
	p := &op.plan
	p.reset(g)
	scratch := g.planDelegation(op, c, n)
	switch c.kind {
	case barrier:
		g.planBarrier(op)
	case broadcast:
		p.broadcast(n, c.width, c.root)
	case reduce, allreduce:
		p.reduce(c, dstSpan(n), op.shape.inPlace)
	case scan, exscan:
		p.scan(n, c.kind == exscan)
	case allgather:
		p.in = p.in[:0]
		for rank := range p.size {
			p.in = append(p.in, block{span: dstSpan(0).block(rank, n)})
		}
		p.allgather()
	case gather:
		p.gather(n, c.root)
	case scatter:
		p.scatter(n, c.root)
	case alltoall:
		p.alltoall(n, op.shape.inPlace)
	}
	p.scratch = max(p.scratch, scratch)
}

func (p *plan) reset(g *Group) {
	p.steps, p.bounds, p.scratch, p.phase, p.newRound = p.steps[:0], append(p.bounds[:0], 0), 0, 0, false
	p.rank, p.size, p.greets = g.rank, g.Size(), g.ledger == nil
	p.hosts, p.pieces = g.hosts, p.pieces[:0]
	p.team = 1 << log2(min(g.crowding, maxTeam, p.size))
}

func (p *plan) add(s step) {
	s.phase, s.newRound, p.newRound = p.phase, p.newRound, false
	last := len(p.steps) - 1
	if s.action == doSend && !s.newRound && last >= 0 && p.steps[last].action == doExpect {
		// Others wait for a send, and nobody for this receive.
		s, p.steps[last] = p.steps[last], s
	}
	p.steps = append(p.steps, s)
}

func (p *plan) send(to int, s span)   { p.add(step{action: doSend, rank: to, at: s}) }
func (p *plan) recv(from int, s span) { p.add(step{action: doRecv, rank: from, at: s}) }
func (p *plan) copy(to, from span)    { p.add(step{action: doCopy, at: to, a: from}) }
func (p *plan) combine(to, a, b span) { p.add(step{action: doCombine, at: to, a: a, b: b}) }

// wait ends the round.
func (p *plan) wait() { p.newRound = true }

// shift sends to the member d ranks ahead, and receives from the one d behind.
func (p *plan) shift(d int, out, in span) {
	p.send(p.ahead(d), out)
	p.recv(p.ahead(-d), in)
}

// greet starts a plan whose own first step is not a shift by one.
func (p *plan) greet() {
	if p.size > 1 && p.greets {
		p.add(step{action: doGreet, rank: p.ahead(1)})
		p.add(step{action: doExpect})
	}
	p.phase++
}

// ahead returns the rank d places further round the ring, for d from -size up.
func (p *plan) ahead(d int) int { return (p.rank + d + p.size) % p.size }

// temp sets aside n bytes of scratch, aligned for any element.
func (p *plan) temp(n int) span {
	const align = 64
	s := span{buffer: scratchBuffer, off: (p.scratch + align - 1) &^ (align - 1), len: n}
	p.scratch = s.off + n
	return s
}

func (p *plan) equalBlocks(n int) {
	for i := range p.size {
		p.bounds = append(p.bounds, (i+1)*n)
	}
}

// blocks returns n blocks from the first on, round the ring.
func (p *plan) blocks(buffer uint8, first, n int) span {
	end := min(first+n, p.size)
	return span{buffer: buffer, off: p.bounds[first], len: p.bounds[end] - p.bounds[first], wrap: p.bounds[first+n-end]}
}

func log2(n int) int { return bits.Len(uint(n)) - 1 }
