package engine

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/match"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A message is one that came before its receive.
type message struct {
	envelope
	payload []byte // from the pool; the key of the offer, if it was announced
	sender  *peer  // of a datagram, whose flow is shared by all senders

	queue   *matchQueue // nil once it is claimed
	place   match.Place
	ticket  fabric.Ticket // of the claim
	indexed bool          // announcedAs has seen it

	// See putback.go.
	unpaid  bool // it has been put back, and its credit is the sender's again
	hidden  bool
	aborted bool // by its sender, after it was claimed
	standIn *operation

	inPeer, inAnnounced, inClaimed, inHidden container.Node[message]
}

// firstMessages is the number of records that an endpoint makes at once for its
// first message, so that the next bursts allocate nothing.
const firstMessages = 128

func (m *message) announced() bool { return m.header.Kind() == wire.KindAnnounce }

func (m *message) cost() (credit.Kind, int) {
	if m.announced() {
		return credit.Slots, 1
	}
	return credit.Bytes, credit.Cost(m.size)
}

// onUnexpected ends an eager frame that had no receive when it began.
func (f *flow) onUnexpected(h wire.Header, payload []byte) {
	o := f.takeReceive(h, len(payload))
	if o == nil {
		f.storeEager(h, payload)
		return
	}
	o.bind(f.envelope(h, len(payload)), false)
	o.fill(payload)
	o.complete(nil)
	f.eagerEnded(h, wire.OK)
	f.link.loop.Buffers.Put(payload)
}

// storeEager ends an eager frame that has no receive. It takes over the payload.
func (f *flow) storeEager(h wire.Header, payload []byte) {
	l := f.link
	if l.ep.closing {
		f.eagerEnded(h, wire.Dropped)
		l.loop.Buffers.Put(payload)
		return
	}
	f.store(h, len(payload), payload)
	f.tellIfUnawaited(len(payload))
	if h.Has(wire.Ack) {
		l.reply(wire.Done(h.ID(), wire.OK))
	}
}

// store keeps a message that no receive awaits. It takes over the payload.
func (f *flow) store(h wire.Header, size int, payload []byte) {
	m := f.link.ep.keep(f.envelope(h, size), payload)
	f.link.ep.stats.Unexpected++
	f.account.Keep(m.cost())
	if !f.returned.hidden.Empty() && f.mustHide(h) {
		m.hide()
	} else {
		m.offer()
	}
}

// keep makes the record of a message.
func (ep *endpoint) keep(e envelope, payload []byte) *message {
	m := ep.newMessage()
	m.envelope, m.payload, m.queue = e, payload, e.matchQueue()
	m.inPeer.Owner, m.inAnnounced.Owner = m, m
	e.flow.link.peer.messages.Push(&m.inPeer)
	return m
}

// offer lets later receives find a message.
func (m *message) offer() {
	q, from := m.queue, m.flow.link.from
	m.place = q.Messages.Store(m.header.Tag(), from, m)
	if ch := m.flow.space.owner; ch != nil && ch.arrivals != nil {
		ch.arrivals.count(nil)
	}
	if q.discards.Len() > 0 && q.discards.Find(m.header.Tag(), from) != nil {
		m.discardAsReceived()
	} else if !q.unfilled.Empty() {
		q.watchUnfilled()
	}
}

// find returns the oldest message that a receive can have now, or nil.
func (q *matchQueue) find(p match.Pattern) *message {
	for {
		m := q.Messages.Find(p)
		if m == nil || m.flow.returned.hidden.Empty() || !m.flow.hidesEarlier(q, p, m.number) {
			return m
		}
		q.Messages.Remove(m.place)
		m.hide()
	}
}

func (ep *endpoint) newMessage() *message {
	if !ep.madeMessages {
		ep.madeMessages = true
		first := make([]message, firstMessages)
		for i := range first {
			ep.spareMessages.Put(&first[i])
		}
	}
	if m := ep.spareMessages.Get(); m != nil {
		return m
	}
	return new(message)
}

// deliver gives a stored message to a receive.
func (ep *endpoint) deliver(m *message, o *operation) {
	l, h := m.flow.link, m.header
	if m.sender != nil {
		o.takeDatagram(h, m.sender, m.payload)
		ep.datagrams.discard(m)
		return
	}
	if !m.announced() && o.takesWhole(len(m.payload)) && !o.refuses(h) && m.queue != nil && m.queue.unfilled.Empty() {
		countRecvs(l.ep.trafficOf(l.from), 1, len(m.payload))
		o.completeWith(h, l.from, m.payload)
		ep.discard(m)
		return
	}
	o.bind(m.envelope, m.queue == nil)
	switch {
	case !m.announced():
		o.fill(m.payload)
		o.complete(nil)
	case m.aborted:
		o.complete(errAborted)
	case l.err != nil:
		o.complete(l.err)
	default:
		l.retrieve(o, h.ID(), m.payload)
	}
	ep.discard(m)
}

// discard frees a stored message.
func (ep *endpoint) discard(m *message) {
	if m.sender != nil {
		ep.datagrams.discard(m)
		return
	}
	f := m.flow
	p := f.link.peer
	m.unqueue()
	m.leavePeer()
	if !m.unpaid {
		f.account.Free(m.cost())
	} else if !m.announced() {
		ep.putBackBytes -= m.size
	}
	ep.freeMessage(m)
	if p.link == nil {
		ep.reclaim(p)
	}
}

// unqueue takes a message from where receives would find it.
func (m *message) unqueue() {
	switch {
	case m.hidden:
		m.unhide()
	case m.queue != nil:
		m.queue.Messages.Remove(m.place)
	default:
		delete(m.flow.link.ep.claimed, m.ticket)
		m.flow.space.claimed.Remove(&m.inClaimed)
	}
}

func (ep *endpoint) freeMessage(m *message) {
	ep.loop.Buffers.Put(m.payload)
	*m = message{}
	ep.spareMessages.Put(m)
}

func (m *message) leavePeer() {
	l := m.flow.link
	if m.indexed && m.announced() {
		l.in.announced.Remove(m.header.ID(), &m.inAnnounced)
	}
	m.indexed = false
	l.peer.messages.Remove(&m.inPeer)
}

// drop discards a message that will not be received, and tells a sender that waits.
func (ep *endpoint) drop(m *message) {
	if m.announced() && !m.aborted && !m.comingWhole() {
		m.flow.link.reply(wire.Done(m.header.ID(), wire.Dropped))
	}
	ep.discard(m)
}

// dropFrom drops all of a peer's messages.
func (ep *endpoint) dropFrom(p *peer) {
	for m := range p.messages.All() {
		ep.drop(m)
	}
}

// dropIn drops all the messages of a channel number.
func (ep *endpoint) dropIn(s *space) {
	doomed := slices.Collect(s.tagged.Messages.Backward())
	doomed = slices.AppendSeq(doomed, s.untagged.Messages.Backward())
	slices.Reverse(doomed)
	doomed = slices.AppendSeq(doomed, s.claimed.All())
	doomed = ep.appendHidden(doomed, s)
	for _, m := range doomed {
		ep.drop(m)
	}
}

// dropAnnouncements forgets what a dead link announced. An announcement with a
// whole message behind it stays, and fails the receive that it matches: or else
// the later message would pass for the earlier.
func (l *link) dropAnnouncements() {
	followed := map[*matchQueue]bool{}
	for m := range l.peer.messages.Backward() {
		switch {
		case m.flow.link != l:
			return
		case m.queue == nil || followed[m.queue]:
		case m.announced():
			l.ep.discard(m)
		default:
			followed[m.queue] = true
		}
	}
}
