//go:build verbs && cgo

package verbs

import (
	"math"
	"slices"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/mrcache"
)

// offers are a link's large messages that the peer may pull. Each index stands for a place
// on the peer's board.
type offers struct {
	all     []offer
	free    []uint32
	closed  []uint32 // those whose windows wait to be opened, in order
	invited bool
}

// An offer's key is that of windows on cached registrations or else, one for each piece,
// that of registrations of its own. Either way it ends with the offer.
type offer struct {
	stands bool
	held   []entry
	room   [wire.MaxSpans]entry // for held
	id     uint32
	asking bool // a revocation is in the lane
	result engine.Revocation

	windows [wire.MaxSpans]ibv.Window // kept for the next offer
	spans   [wire.MaxSpans]wire.Span
	opened  int  // windows, until they are closed again
	opening bool // the last of them is not known to be open yet
}

// Offer implements [engine.Offerer].
func (l *link) Offer(pieces [][]byte, key []byte) []byte {
	t := &l.offers
	if len(t.free) == 0 && len(t.all) < wire.Places {
		t.free = append(t.free, uint32(len(t.all)))
		t.all = append(t.all, offer{})
	}
	if len(pieces) > wire.MaxSpans || len(t.free) == 0 || !l.expose(t.free[len(t.free)-1], pieces) {
		l.port.counts.declined++
		return nil
	}
	index := t.free[len(t.free)-1]
	t.free = t.free[:len(t.free)-1]
	o := &t.all[index]
	o.id++
	o.stands, o.result = true, engine.Undecided
	k := wire.Key{Place: uint16(index + 1), ID: o.id, Count: len(pieces), Spans: o.spans}
	return k.Append(key)
}

// expose gives an offer its spans, or reports false if the message is to be copied.
func (l *link) expose(index uint32, pieces [][]byte) bool {
	p, o := l.port, &l.offers.all[index]
	size := card.Length(pieces)
	o.held = o.room[:0]
	if !l.mayHaveLanes() {
		return false
	}
	if !p.adapter.Windows || slices.ContainsFunc(pieces, func(b []byte) bool { return int64(len(b)) > ibv.MaxWindow }) {
		return size > p.memory.copyLimit() && !p.memory.inUse(pieces) && l.readyToOffer() && l.exposeExactly(o, pieces)
	}
	// A link that has no lanes gets them only for a message that is worth registering.
	if !l.offers.invited && size <= p.memory.copyLimit() && !p.memory.inUse(pieces) &&
		p.copied.again(card.AddressOf(pieces[0]), size, p.memory.copyLimit()) || !l.readyToOffer() {
		return false
	}
	var err error
	if o.held, err = p.acquire(o.held, pieces, size, false, true); err != nil {
		return false
	}
	if slices.ContainsFunc(o.held, func(e entry) bool { return !e.Handle().Bindable }) {
		o.held = p.memory.drop(o.held)
		return !p.memory.inUse(pieces) && l.exposeExactly(o, pieces)
	}
	return l.planWindows(index, pieces)
}

// readyToOffer reports whether the peer has a lane to pull with, and this side one to
// revoke with. If not, it sees to that for later messages.
func (l *link) readyToOffer() bool {
	if l.offers.invited = true; l.target.qp == nil {
		l.stream.flags |= wire.Invite
	}
	l.lane.want()
	return l.lane.ready && l.target.qp != nil
}

func (l *link) exposeExactly(o *offer, pieces [][]byte) bool {
	m := l.port.memory
	for i, piece := range pieces {
		e, err := m.exact(piece, mrcache.RemoteRead)
		if err != nil {
			l.port.cannotRegister(err)
			o.held = m.drop(o.held)
			return false
		}
		o.held, o.spans[i] = append(o.held, e), spanOf(e, piece)
	}
	return true
}

// find returns the index of a standing offer.
func (t *offers) find(key []byte) (index uint32, ok bool) {
	var k wire.Key
	ok = k.Parse(key)
	index = uint32(k.Place) - 1
	return index, ok && index < uint32(len(t.all)) && t.all[index].stands
}

// Retract implements [engine.Offerer].
func (l *link) Retract(key []byte) {
	index, ok := l.offers.find(key)
	if !ok {
		return
	}
	o := &l.offers.all[index]
	o.stands = false
	for _, e := range o.held {
		l.port.memory.cache.Disown(e)
	}
	if !o.opening {
		l.closeWindows(index)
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
	if !ok {
		return engine.Undecided
	}
	o := &l.offers.all[index]
	if o.result != engine.Undecided && !o.opening {
		l.Retract(key)
		return o.result
	}
	if o.result == engine.Undecided && !o.asking {
		o.asking = l.startRevocation(index, o.id)
	}
	return engine.Undecided
}

// startRevocation puts a revocation ahead of the transfers that wait. It needs a bounce buffer.
func (l *link) startRevocation(index, id uint32) bool {
	p, n := l.port, &l.lane
	if n.want(); n.trouble != nil {
		return false
	}
	bounce := p.small.Get()
	if bounce == nil {
		return false
	}
	wire.PutRevocation(bounce.Buf, id)
	m := p.spareMove()
	m.op, m.staged, m.from, m.size = ibv.Read, append(m.staged, bounce), uint64(index)*wire.PlaceSize, wire.PlaceSize
	m.key = wire.Key{Count: 1}
	m.key.Spans[0] = n.board
	n.waiting.pushFront(m)
	p.counts.revocations++
	p.alert(l)
	return true
}

// revocationEnded takes a revocation that has run or, if answered is false, was given up.
func (l *link) revocationEnded(m *move, answered bool) {
	index := uint32(m.from / wire.PlaceSize)
	o := &l.offers.all[index]
	switch claimed, taken := wire.ParseClaim(m.staged[0].Buf, o.id); {
	case !answered:
	case taken:
		o.result = engine.Pulled
	case !claimed:
		o.result = engine.Revoked
	}
	o.asking = false
	l.offers.freeIfIdle(index)
	l.port.release(m)
}

// closeOffers comes after the link's queue pairs are destroyed.
func (l *link) closeOffers() {
	for i := range l.offers.all {
		l.destroyWindows(&l.offers.all[i])
		l.port.memory.drop(l.offers.all[i].held)
	}
	l.offers = offers{}
}
