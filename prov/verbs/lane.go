//go:build verbs && cgo

package verbs

import (
	"errors"
	"time"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A lane carries one side's reads, writes and atomics. A refused access breaks
// both of its queue pairs, and they are then replaced. Since nothing runs the
// other way, it is known what became of each request: those before the refused
// one ran, and those after it did not, so even atomics can be posted again.
// For that, a write or an atomic must not pass a read that may yet be refused.
type lane struct {
	link   *link
	qp     *ibv.QP // nil before its first use, and between a break and its repair
	psn    uint32
	ready  bool      // the peer has answered, and qp is connected
	broken bool      // it is to be replaced
	board  wire.Span // the peer's

	trouble error // why it could not be made
	retryAt time.Duration

	ring    card.Ring[slot]
	waiting moveList // the first may be partly posted, and so may one that a revocation has passed
	// landed holds the writes that the peer's device has acknowledged. Its CPU
	// sees them for certain only after a later read, called a fence here.
	landed    moveList
	wantFence bool
	reads     int // of moves, in ring since the last request that waits for them
}

// A slot is a posted request: a part of a move or, with none, a fence.
type slot struct {
	move *move
	last bool
}

// Start implements [engine.Mover].
func (l *link) Start(t *engine.Transfer) {
	p, n := l.port, &l.lane
	m := l.newMove(t)
	if m == nil {
		p.counts.declined++
		t.Decline()
		return
	}
	if t.Kind == engine.Pull && !l.board.stands(&m.key) {
		p.decline(m)
		return
	}
	if n.want(); n.trouble != nil {
		l.handBack(m, n.trouble)
		return
	}
	// A lone transfer leaves at once. Those behind it make a batch in the next poll.
	lone := !p.polling && n.ready && n.ring.Len() == 0 && n.waiting.first == nil
	n.waiting.push(m)
	t.Own = m
	if lone {
		n.postBatch()
	} else {
		p.mark(l)
	}
}

// handBack ends a move that the lane cannot run.
func (l *link) handBack(m *move, why error) {
	switch {
	case m.revokes():
		l.revocationEnded(m, false)
	case m.atomic():
		l.port.release(m).Fail(why) // Only the device may do it.
	default:
		l.port.decline(m)
	}
}

// Stop implements [engine.Stopper]. What the device has been given runs to its end.
func (l *link) Stop(t *engine.Transfer) bool {
	switch m, _ := t.Own.(*move); {
	case m == nil || m.t != t || m.posted == m.size:
	case m.posted == 0:
		l.lane.waiting.remove(m)
		l.port.release(m)
		return true
	case m.op == ibv.Read:
		// One more byte makes a last request, whose end shows that the buffers are free.
		m.size = m.posted + 1
	}
	return false
}

// advance repairs the lane if it is broken, and posts what it has room for.
func (n *lane) advance() {
	l := n.link
	if n.broken {
		l.drain() // The old queue pair's completions take the room of the new one's.
		n.broken = false
		n.want()
	}
	if why := n.trouble; why != nil {
		var all moveList
		for _, list := range [...]*moveList{&n.landed, &n.waiting} {
			list.each(func(m *move) {
				if !m.revokes() {
					m.t.Own = nil // It is past stopping.
				}
				all.push(m)
			})
		}
		all.each(func(m *move) { l.handBack(m, why) })
	}
	for n.postBatch() == ibv.Batch {
	}
}

func (n *lane) postBatch() int {
	l, p := n.link, n.link.port
	if !n.ready || l.err != nil {
		return 0
	}
	batch, room, sink := p.accessBatch[:0], min(n.ring.Room(), ibv.Batch), &p.memory.sink
	add := func(r ibv.Request, s slot) {
		r.ID = l.requestID(ofLane, n.ring.Push(s))
		batch = append(batch, r)
	}
	fence := func() {
		if n.wantFence && len(batch) < room {
			n.wantFence = false
			add(ibv.Request{Op: ibv.Read, Flags: ibv.Signaled, Local: sink.Addr, LKey: uint32(sink.Key), Len: 1, Remote: n.board.Addr, RKey: n.board.RKey}, slot{})
		}
	}
	fence() // one that the last batch had no room for
	var unfit moveList
	for len(batch) < room && n.waiting.first != nil {
		m := n.waiting.first
		if err := p.prepare(m, n.ring.Len() > 0); errors.Is(err, errWait) {
			break
		} else if err != nil {
			m.t.Own = nil // It is past stopping.
			unfit.push(n.waiting.pop())
			continue
		}
		r := m.request(p.sizes.transfer)
		last := m.posted == m.size
		if m.op != ibv.Write || len(m.staged) == 0 {
			r.Flags = ibv.Signaled
		} else if int(r.Len) <= n.qp.Inline {
			r.Flags = ibv.Inline
		}
		if r.Op == ibv.Read {
			n.reads++
		} else if n.reads > 0 {
			r.Flags, n.reads = r.Flags|ibv.Fence, 0
			p.counts.fenced++
		}
		add(r, slot{m, last})
		if last {
			n.waiting.pop()
			n.wantFence = n.wantFence || m.op == ibv.Write
		}
	}
	fence()
	p.counts.requests += uint64(len(batch))
	if len(batch) > 0 {
		batch[len(batch)-1].Flags |= ibv.Signaled
		l.post(n.qp, batch)
	}
	unfit.each(func(m *move) { l.handBack(m, p.small.Shortage) })
	return len(batch)
}

func (n *lane) completed(seq uint32, c *ibv.Completion) {
	status := c.Status()
	l, p := n.link, n.link.port
	ahead, ok := n.ring.Before(seq)
	if !ok || !n.ready {
		return
	}
	if status != ibv.Success && !status.Refused() {
		n.ready = false // What follows must not pass for having run.
		l.failWith("a remote access", c)
		return
	}
	if status == ibv.Success {
		ahead++
		l.heard = true
	}
	for range ahead {
		switch s := n.ring.Pop(); {
		case s.move == nil:
			n.landed.each(l.finish)
		case !s.last:
		case s.move.op == ibv.Write:
			n.landed.push(s.move)
		default:
			l.finish(s.move)
		}
	}
	if status != ibv.Success {
		n.refused(c)
		return
	}
	if n.ring.Len() == 0 {
		n.reads = 0
	}
	if n.waiting.first != nil || n.wantFence {
		p.mark(l)
	}
}

// refused handles the refusal of the oldest request. The engine repeats its
// transfer in software, and so learns the exact reason from the target.
func (n *lane) refused(c *ibv.Completion) {
	l, p := n.link, n.link.port
	s := n.ring.Pop()
	n.dismantle(s)
	if s.move == nil || s.move.revokes() {
		l.failWith("an access to the peer's board", c)
		return
	}
	l.heard, n.broken, n.wantFence = true, true, n.landed.first != nil
	p.counts.repairs++
	p.mark(l)

	// Each read or write with the same key would break the lane again.
	var suspects moveList
	key := s.move.key
	n.waiting.each(func(m *move) {
		if m == s.move || m.key == key && !m.atomic() && !m.revokes() {
			m.t.Own = nil // It is past stopping.
			suspects.push(m)
		} else {
			n.waiting.push(m)
		}
	})
	suspects.each(p.decline)
}

// dismantle destroys the queue pair, and puts the unfinished moves back in
// line, in order. Oldest is a slot that has left the ring already, if any.
func (n *lane) dismantle(oldest slot) {
	n.link.destroyQP(&n.qp)
	n.ready, n.reads = false, 0
	unposted := n.waiting
	n.waiting = moveList{}
	again := func(m *move) {
		m.rewind()
		n.waiting.push(m)
	}
	for s := oldest; ; s = n.ring.Pop() {
		if s.last {
			again(s.move)
		}
		if n.ring.Len() == 0 {
			break
		}
	}
	unposted.each(again)
}

func (n *lane) close() {
	n.dismantle(slot{})
	release := func(m *move) { n.link.port.release(m) }
	n.waiting.each(release)
	n.landed.each(release)
}
