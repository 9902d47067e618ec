//go:build verbs && cgo

package verbs

import (
	"math"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/mrcache"
)

// offers are a link's large messages that the peer may pull. If the peer has a board,
// each index stands for a place on it.
type offers struct {
	all  []offer
	free []uint32
}

type offer struct {
	held   []entry // none unless it stands
	id     uint32
	asking bool // a revocation is in the lane
	result engine.Revocation
}

// Offer implements [engine.Offerer].
func (l *link) Offer(pieces [][]byte, key []byte) []byte {
	t, m := &l.offers, l.port.memory
	// The peer's lane may be ready when this side's is not. It could then pull what
	// cannot be revoked.
	revocable := l.lane.ready && l.lane.board && (len(t.free) > 0 || len(t.all) < wire.Places)
	if len(pieces) > wire.MaxSpans || l.boards && !revocable {
		l.port.counts.declined++
		return nil
	}
	if len(t.free) == 0 {
		t.free = append(t.free, uint32(len(t.all)))
		t.all = append(t.all, offer{})
	}
	index := t.free[len(t.free)-1]
	k, o := wire.Key{ID: index, Count: len(pieces)}, &t.all[index]
	for i, piece := range pieces {
		e, err := m.search(piece, mrcache.RemoteRead)
		if err != nil {
			l.port.cannotRegister(err)
			l.port.counts.declined++
			o.held = m.drop(o.held)
			return nil
		}
		o.held, k.Spans[i] = append(o.held, e), spanOf(e, piece)
	}
	t.free = t.free[:len(t.free)-1]
	if l.boards {
		o.id++
		o.result, k.Place, k.ID = engine.Undecided, uint16(index+1), o.id
	}
	return k.Append(key)
}

// find returns the index of a standing offer.
func (t *offers) find(key []byte) (index uint32, ok bool) {
	var k wire.Key
	ok = k.Parse(key)
	if index = k.ID; k.Place > 0 {
		index = uint32(k.Place - 1)
	}
	return index, ok && int(index) < len(t.all) && len(t.all[index].held) > 0
}

// Retract implements [engine.Offerer].
func (l *link) Retract(key []byte) {
	t := &l.offers
	if index, ok := t.find(key); ok {
		t.all[index].held = l.port.memory.drop(t.all[index].held)
		t.freeIfIdle(index)
	}
}

// freeIfIdle keeps a place while its revocation is under way, or that could overwrite a
// later one. A place whose IDs are spent is never used again.
func (t *offers) freeIfIdle(index uint32) {
	if o := &t.all[index]; len(o.held) == 0 && !o.asking && o.id < math.MaxUint32 {
		t.free = append(t.free, index)
	}
}

// TryRevoke implements [engine.Revoker].
func (l *link) TryRevoke(key []byte) engine.Revocation {
	index, ok := l.offers.find(key)
	if !ok || !l.boards {
		return engine.Undecided
	}
	o := &l.offers.all[index]
	if o.result != engine.Undecided {
		l.Retract(key)
	} else if !o.asking {
		o.asking = l.startRevocation(index, o.id)
	}
	return o.result
}

// startRevocation puts one ahead of the transfers that wait. It needs a bounce buffer.
func (l *link) startRevocation(index, id uint32) bool {
	p, n := l.port, &l.lane
	bounce := p.bounce.get()
	if bounce == nil {
		return false
	}
	wire.PutRevocation(bounce.buf, id)
	m := p.spareMove()
	m.op, m.bounce, m.from, m.size = ibv.Read, bounce, uint64(index)*wire.PlaceSize, wire.PlaceSize
	m.key = wire.Key{Count: 1}
	m.key.Spans[0] = wire.Span{Addr: n.beacon.Addr, Len: wire.Places * wire.PlaceSize, RKey: n.beacon.RKey}
	n.waiting.pushFront(m)
	p.counts.revocations++
	p.alert(l)
	return true
}

func (l *link) revocationEnded(m *move) {
	index := uint32(m.from / wire.PlaceSize)
	o := &l.offers.all[index]
	if claimed, taken := wire.ParseClaim(m.bounce.buf, o.id); taken {
		o.result = engine.Pulled
	} else if !claimed {
		o.result = engine.Revoked
	}
	o.asking = false
	l.offers.freeIfIdle(index)
	l.port.release(m)
}

func (t *offers) close(m *memory) {
	for _, o := range t.all {
		m.drop(o.held)
	}
	*t = offers{}
}
