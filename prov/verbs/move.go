//go:build verbs && cgo

package verbs

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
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
	staged  []*card.Chunk // of one size, end to end
	entries []entry       // one for each local piece

	copying bool // it has been found cheaper than registering
	posted  int  // bytes
	at      card.Cursor
}

func (p *port) spareMove() *move {
	if p.spareMoves == nil {
		// A lane's worth at once, so that a deeper burst later allocates nothing.
		moves, entries, chunks := make([]move, p.sizes.accesses), make([]entry, p.sizes.accesses), make([]*card.Chunk, p.sizes.accesses)
		for i := range moves {
			moves[i].entries, moves[i].staged = entries[i:i:i+1], chunks[i:i:i+1]
			moves[i].next, p.spareMoves = p.spareMoves, &moves[i]
		}
	}
	m := p.spareMoves
	p.spareMoves = m.next
	return m
}

// newMove returns nil for a transfer that the device would refuse, or for a region of
// another endpoint, which the target is to refuse.
func (l *link) newMove(t *engine.Transfer) *move {
	p := l.port
	m := p.spareMove()
	m.t, m.from, m.size = t, t.Offset, t.Len
	ok := m.key.Parse(t.Key) && (t.Kind == engine.Pull || slices.Contains(l.peer.Scopes[:], m.key.ID))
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
func (m *move) prepared() bool { return len(m.staged) > 0 || len(m.entries) > 0 }
func (m *move) rewind()        { m.posted, m.at = 0, card.Cursor{} }

var errWait = errors.New("the bounce buffers are in use")

// prepare gives m local memory that the device knows, if it has none yet. With mayWait,
// a completion is coming that may free bounce buffers.
func (p *port) prepare(m *move, mayWait bool) (err error) {
	if m.prepared() {
		return nil
	}
	write := m.op != ibv.Write
	if m.size > alwaysCopied && !m.copying {
		if m.entries, err = p.acquire(m.entries, m.t.Local, m.size, write, true); !errors.Is(err, errCopy) {
			return err
		}
	}
	switch m.copying = true; {
	case p.stageMove(m):
		return nil
	case mayWait:
		return errWait
	case m.atomic():
		return p.small.Shortage
	}
	m.entries, err = p.acquire(m.entries, m.t.Local, m.size, write, false)
	return err
}

// stageMove gives m bounce buffers, with a write's bytes in them.
func (p *port) stageMove(m *move) bool {
	from := &p.outgoing
	if m.size <= smallChunk {
		from = &p.small
	}
	for len(m.staged)*from.Size < m.size {
		c := from.Get()
		if c == nil {
			m.unstage()
			return false
		}
		m.staged = append(m.staged, c)
	}
	if m.op == ibv.Write {
		m.eachStaged((*card.Cursor).Gather)
	}
	return true
}

// eachStaged copies between the bounce buffers and the caller's.
func (m *move) eachStaged(carry func(*card.Cursor, []byte, [][]byte)) {
	m.at = card.Cursor{}
	for i, c := range m.staged {
		carry(&m.at, c.Buf[:min(len(c.Buf), m.size-i*len(c.Buf))], m.t.Local)
	}
}

func (m *move) unstage() {
	for _, c := range m.staged {
		c.Release()
	}
	m.staged = m.staged[:0]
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
	if len(m.staged) > 0 {
		each := len(m.staged[0].Buf)
		c, offset := m.staged[m.posted/each], m.posted%each
		n, r.Local, r.LKey = min(n, each-offset), c.Addr+uint64(offset), uint32(c.Key)
	} else {
		mr := m.entries[m.at.Piece].Handle()
		local := m.at.Next(m.t.Local, n)
		n, r.Local, r.LKey = len(local), mr.Addr(local), mr.LKey
	}
	r.Len = uint32(n)
	m.posted += n
	return r
}

// release frees m, which the device is done with, and returns its transfer.
func (p *port) release(m *move) *engine.Transfer {
	t := m.t
	m.unstage()
	m.t, m.copying, m.entries = nil, false, p.memory.drop(m.entries)
	m.rewind()
	m.next, p.spareMoves = p.spareMoves, m
	return t
}

// finish ends a move whose requests have all succeeded.
func (l *link) finish(m *move) {
	p := l.port
	switch {
	case m.revokes():
		l.revocationEnded(m, true)
		return
	case m.op == ibv.Read && m.size < m.t.Len, m.t.Kind == engine.Pull && (!m.t.Wanted() || !l.board.take(&m.key)):
		p.decline(m)
		return
	case m.atomic():
		p.counts.atomics++
		m.t.Old = binary.NativeEndian.Uint64(m.staged[0].Buf)
	case m.op == ibv.Write:
		p.counts.writes++
	case m.t.Kind == engine.Pull:
		p.counts.pulls++
	default:
		p.counts.reads++
	}
	if m.op == ibv.Read {
		m.eachStaged((*card.Cursor).Scatter)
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
