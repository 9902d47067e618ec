//go:build verbs && cgo

package verbs

import (
	"fmt"
	"math/rand/v2"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A lane carries one side's reads, writes and atomics. A refused access breaks
// both of its queue pairs, and they are then replaced. Since nothing runs the
// other way, it is known what became of each request: those before the refused
// one ran, and those after it did not, so even atomics can be posted again.
type lane struct {
	link   *link
	qp     *ibv.QP // nil before admission, and between a break and its repair
	psn    uint32
	ready  bool // the peer has answered, and qp is connected
	beacon wire.Span
	board  bool // the beacon is the start of the peer's board

	ring    ring[slot]
	waiting moveList // the first may be partly posted, and so may one that a revocation has passed
	// landed holds the writes that the peer's device has acknowledged. Its CPU
	// sees them for certain only after a later read, called a fence here.
	landed    moveList
	wantFence bool
}

// A slot is a posted request: a part of a move or, with none, a fence.
type slot struct {
	move *move
	last bool
}

func (n *lane) open() (err error) {
	l, p := n.link, n.link.port
	cq := l.lease.CQ().cq
	if n.qp, err = p.memory.ctx.CreateQP(ibv.QPConfig{Sends: cq, Receives: cq, Depth: p.sizes.accesses, Inline: maxInline}); err != nil {
		return explainShortage(err)
	}
	p.byQP[n.qp.Number], n.psn = l, rand.Uint32()
	l.stream.question = &wire.Control{Reads: uint8(min(p.adapter.MaxReadsOut, maxReads)), QP: n.qp.Number, PSN: n.psn}
	l.sendControls()
	return nil
}

func (n *lane) answered(c wire.Control) error {
	l := n.link
	if n.qp == nil || n.ready {
		return fmt.Errorf("%w: an answer to no request for a lane", fabric.ErrProtocol)
	}
	err := l.pair(n.qp, ibv.Pairing{Remote: c.QP, SendPSN: n.psn, RecvPSN: c.PSN, ReadsOut: min(int(c.Reads), l.port.adapter.MaxReadsOut)})
	n.ready, n.beacon = err == nil, wire.Span{Addr: c.Beacon, RKey: c.BeaconKey}
	n.board = c.Board
	l.port.mark(l)
	return err
}

// Start implements [engine.Mover].
func (l *link) Start(t *engine.Transfer) {
	p, n := l.port, &l.lane
	m := p.newMove(t)
	if m == nil {
		p.counts.declined++
		t.Decline()
		return
	}
	if t.Kind == engine.Pull && !l.board.stands(&m.key) {
		p.decline(m)
		return
	}
	// A lone transfer leaves at once. Those behind it make a batch in the next poll.
	lone := !p.polling && n.ready && n.ring.len() == 0 && n.waiting.first == nil
	n.waiting.push(m)
	t.Own = m
	if lone {
		n.postBatch()
	} else {
		p.mark(l)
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
	if n.qp == nil && l.admitted {
		l.drain() // The old queue pair's completions take the room of the new one's.
		if err := n.open(); err != nil {
			l.fail(err)
		}
	}
	for n.postBatch() == ibv.Batch {
	}
}

func (n *lane) postBatch() int {
	l, p := n.link, n.link.port
	if !n.ready || l.err != nil {
		return 0
	}
	batch, room := p.accessBatch[:0], min(n.ring.room(), ibv.Batch)
	add := func(r ibv.Request, s slot) {
		r.ID = uint64(l.serial)<<serialShift | laneBit | uint64(n.ring.push(s))
		batch = append(batch, r)
	}
	fence := func() {
		if n.wantFence && len(batch) < room {
			n.wantFence = false
			add(ibv.Request{Op: ibv.Read, Flags: ibv.Signaled, Local: p.sink.addr, LKey: p.sink.lkey, Len: 1, Remote: n.beacon.Addr, RKey: n.beacon.RKey}, slot{})
		}
	}
	fence() // one that the last batch had no room for
	var unfit moveList
	for len(batch) < room && n.waiting.first != nil {
		m := n.waiting.first
		if !m.prepared() && p.prepare(m) != nil {
			if m.atomic() && n.ring.len() > 0 {
				break // A completion may free a bounce buffer.
			}
			m.t.Own = nil // It is past stopping.
			unfit.push(n.waiting.pop())
			continue
		}
		r := m.request(p.sizes.transfer)
		last := m.posted == m.size
		if m.op != ibv.Write || m.bounce == nil {
			r.Flags = ibv.Signaled
		} else if int(r.Len) <= n.qp.Inline {
			r.Flags = ibv.Inline
		}
		add(r, slot{m, last})
		if last {
			n.waiting.pop()
			n.wantFence = n.wantFence || m.op == ibv.Write
		}
	}
	fence()
	p.counts.requests += uint64(len(batch))
	l.post(n.qp, batch)
	unfit.each(func(m *move) {
		if m.atomic() {
			p.release(m).Fail(p.bounce.shortage) // Only the device may do it.
		} else {
			p.decline(m)
		}
	})
	return len(batch)
}

// probe makes sure that a request is waiting for the peer's device to answer.
func (n *lane) probe() {
	if n.ring.len() == 0 {
		n.wantFence = true
		n.link.port.mark(n.link)
	}
}

func (n *lane) completed(seq uint32, status ibv.Status) {
	l, p := n.link, n.link.port
	ahead, ok := n.ring.before(seq)
	if !ok || !n.ready {
		return
	}
	if status != ibv.Success && !status.Refused() {
		n.ready = false // What follows must not pass for having run.
		l.failWith("a remote access", status)
		return
	}
	if status == ibv.Success {
		ahead++
	}
	for range ahead {
		switch s := n.pop(); {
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
		n.refused(status)
	} else if n.waiting.first != nil || n.wantFence {
		p.mark(l)
	}
}

func (n *lane) pop() slot {
	n.link.lease.CQ().expected--
	return n.ring.pop()
}

// refused handles the refusal of the oldest request. The engine repeats its
// transfer in software, and so learns the exact reason from the target.
func (n *lane) refused(status ibv.Status) {
	l, p := n.link, n.link.port
	s := n.pop()
	n.dismantle(s)
	if s.move == nil {
		l.failWith("a read of the peer's beacon", status)
		return
	}
	if s.move.revokes() {
		l.failWith("an access to the peer's board", status)
		return
	}
	l.heard, n.wantFence = true, n.landed.first != nil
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
	p := n.link.port
	if n.qp != nil {
		delete(p.byQP, n.qp.Number)
		p.note(n.qp.Destroy())
	}
	n.qp, n.ready = nil, false
	unposted := n.waiting
	n.waiting = moveList{}
	again := func(m *move) {
		m.rewind()
		n.waiting.push(m)
	}
	for s := oldest; ; s = n.pop() {
		if s.last {
			again(s.move)
		}
		if n.ring.len() == 0 {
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
