//go:build verbs && cgo

package verbs

import (
	"encoding/binary"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/mrcache"
)

// A move is a transfer or a revocation on its way through a lane.
type move struct {
	t    *engine.Transfer // nil for a revocation
	op   ibv.Opcode
	key  wire.Key
	from uint64 // the offset in key
	size int    // below the transfer's length if Stop has cut it short

	prev, next *move

	// Once prepared, a move has one of these.
	bounce  *chunk
	entries []entry // one for each local piece

	posted int // bytes
	at     cursor
}

func (p *port) spareMove() *move {
	if p.spareMoves == nil {
		// A lane's worth at once, so that a deeper burst later allocates nothing.
		moves, entries := make([]move, p.sizes.accesses), make([]entry, p.sizes.accesses)
		for i := range moves {
			moves[i].entries = entries[i : i : i+1]
			moves[i].next, p.spareMoves = p.spareMoves, &moves[i]
		}
	}
	m := p.spareMoves
	p.spareMoves = m.next
	return m
}

// newMove returns nil for a transfer that the device would refuse.
func (p *port) newMove(t *engine.Transfer) *move {
	m := p.spareMove()
	m.t, m.from, m.size = t, t.Offset, t.Len
	ok := m.key.Parse(t.Key)
	switch t.Kind {
	case engine.Pull:
		m.op, m.from = ibv.Read, 0
	case engine.Read:
		m.op = ibv.Read
	case engine.Write:
		m.op = ibv.Write
	case engine.FetchAdd:
		m.op, m.size = ibv.FetchAdd, wordSize
	case engine.CompareSwap:
		m.op, m.size = ibv.CompareSwap, wordSize
	default:
		ok = false
	}
	if ok && m.atomic() {
		word := m.key.At(m.from)
		ok = p.adapter.Atomics && word.Len >= wordSize && word.Addr%wordSize == 0
	}
	if !ok || !m.key.Holds(m.from, uint64(m.size)) {
		p.release(m)
		return nil
	}
	return m
}

const wordSize = 8

func (m *move) atomic() bool   { return m.op == ibv.FetchAdd || m.op == ibv.CompareSwap }
func (m *move) revokes() bool  { return m.t == nil }
func (m *move) prepared() bool { return m.bounce != nil || len(m.entries) > 0 }
func (m *move) rewind()        { m.posted, m.at = 0, cursor{} }

// prepare gives m local memory that the device knows. Copying a small transfer
// is quicker than finding its registration.
func (p *port) prepare(m *move) error {
	if m.size <= p.sizes.chunk {
		if m.bounce = p.bounce.get(); m.bounce != nil {
			if m.op == ibv.Write {
				new(cursor).gather(m.bounce.buf[:m.size], m.t.Local)
			}
			return nil
		}
		if m.atomic() {
			return p.bounce.shortage
		}
	}
	for _, piece := range m.t.Local {
		var e entry
		var err error
		if m.op == ibv.Write {
			e, err = p.memory.source(piece)
		} else {
			e, err = p.memory.search(piece, mrcache.LocalWrite)
		}
		if err != nil {
			m.entries = p.memory.drop(m.entries)
			p.cannotRegister(err)
			return err
		}
		m.entries = append(m.entries, e)
	}
	return nil
}

// request returns the next request of m, for at most limit bytes.
func (m *move) request(limit int) ibv.Request {
	remote := m.key.At(m.from + uint64(m.posted))
	r := ibv.Request{Op: m.op, Remote: remote.Addr, RKey: remote.RKey}
	n := int(min(uint64(min(m.size-m.posted, limit)), remote.Len))
	switch m.op {
	case ibv.FetchAdd:
		n, r.CompareAdd = wordSize, m.t.Operand
	case ibv.CompareSwap:
		n, r.CompareAdd, r.Swap = wordSize, m.t.Compare, m.t.Operand
	}
	if m.revokes() { // It writes the first word of a place, and then reads the second.
		if n = wordSize; m.posted == 0 {
			r.Op = ibv.Write
		}
	}
	if m.bounce != nil {
		r.Local, r.LKey = m.bounce.addr+uint64(m.posted), m.bounce.lkey
	} else {
		mr := m.entries[m.at.piece].Handle()
		local := m.at.next(m.t.Local, n)
		n, r.Local, r.LKey = len(local), mr.Addr(local), mr.LKey
	}
	r.Len = uint32(n)
	m.posted += n
	return r
}

// release frees m, which the device is done with, and returns its transfer.
func (p *port) release(m *move) *engine.Transfer {
	t := m.t
	p.bounce.put(m.bounce)
	m.t, m.bounce, m.entries = nil, nil, p.memory.drop(m.entries)
	m.rewind()
	m.next, p.spareMoves = p.spareMoves, m
	return t
}

// finish ends a move whose requests have all succeeded.
func (l *link) finish(m *move) {
	p := l.port
	switch {
	case m.revokes():
		l.revocationEnded(m)
		return
	case m.op == ibv.Read && m.size < m.t.Len, m.t.Kind == engine.Pull && (!m.t.Wanted() || !l.board.take(&m.key)):
		p.decline(m)
		return
	case m.atomic():
		p.counts.atomics++
		m.t.Old = binary.NativeEndian.Uint64(m.bounce.buf)
	case m.op == ibv.Write:
		p.counts.writes++
	case m.t.Kind == engine.Pull:
		p.counts.pulls++
	default:
		p.counts.reads++
	}
	if m.op == ibv.Read && m.bounce != nil {
		data := m.bounce.buf[:m.size]
		for _, piece := range m.t.Local {
			data = data[copy(piece, data):]
		}
	}
	p.release(m).Done()
}

func (p *port) decline(m *move) {
	p.counts.declined++
	p.release(m).Decline()
}

// A moveList is a queue of moves.
type moveList struct{ first, last *move }

func (q *moveList) push(m *move)      { q.insert(m, q.last, nil) }
func (q *moveList) pushFront(m *move) { q.insert(m, nil, q.first) }

func (q *moveList) insert(m, prev, next *move) {
	q.join(prev, m)
	q.join(m, next)
}

func (q *moveList) remove(m *move) { q.join(m.prev, m.next) }

// join makes two moves neighbours. Nil stands for an end of q.
func (q *moveList) join(prev, next *move) {
	if prev == nil {
		q.first = next
	} else {
		prev.next = next
	}
	if next == nil {
		q.last = prev
	} else {
		next.prev = prev
	}
}

// pop returns nil if q is empty.
func (q *moveList) pop() *move {
	m := q.first
	if m != nil {
		q.remove(m)
	}
	return m
}

// each empties q into visit, which may push to q.
func (q *moveList) each(visit func(*move)) {
	all := *q
	*q = moveList{}
	for m := all.pop(); m != nil; m = all.pop() {
		visit(m)
	}
}
