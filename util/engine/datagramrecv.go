package engine

import (
	"slices"

	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// receive takes a packet that came to the endpoint or, with that one's key, to one of its groups.
func (d *datagrams) receive(groupKey *uint64, packet []byte, from *Destination) {
	ep := d.ep
	ep.loop.AssertLocked()
	var dh wire.Datagram
	if !dh.Parse(packet) || groupKey != nil && dh.Key != *groupKey || groupKey == nil && !slices.Contains(d.keys, dh.Key) {
		ep.stats.Rejected++
		return
	}
	if ep.closing {
		return
	}
	p, payload := d.sender(&dh, from), packet[wire.DatagramHeaderSize:]
	if groupKey == nil {
		p.mailing.knownBy = dh.Key
	}
	h, f := wire.Eager(dh.Flags, dh.Channel, len(payload), dh.Tag, dh.Data, 0), d.standFor(p).flow(dh.Channel)
	if o := f.takeReceive(h, len(payload)); o != nil {
		o.takeDatagram(h, p, payload)
	} else if d.makeRoom(credit.Cost(len(payload))) {
		m := ep.keep(f.envelope(h, len(payload)), append(ep.loop.Buffers.Get(len(payload))[:0], payload...))
		m.sender = p
		d.stored.Push(&m.inAnnounced)
		d.storedBytes += credit.Cost(m.size)
		ep.stats.Unexpected++
		m.offer()
	}
}

// makeRoom drops the oldest datagrams, since those that nobody ever asks for would otherwise
// keep all later ones out. If claims hold all the room, it is the new one that is dropped.
func (d *datagrams) makeRoom(cost int) bool {
	limit := max(d.ep.dom.cfg.UnexpectedBytes, cost)
	for m := d.stored.First(); d.storedBytes+cost > limit; {
		if m == nil {
			d.ep.stats.Dropped++
			return false
		}
		next := m.inAnnounced.Next()
		if m.queue != nil {
			d.ep.stats.Dropped++
			d.discard(m)
		}
		m = next
	}
	return true
}

// takeDatagram ends a receive. A datagram is whole when it is matched, so that is never undone.
func (o *operation) takeDatagram(h wire.Header, from *peer, payload []byte) {
	if o.takesWhole(len(payload)) && !o.refuses(h) {
		countRecvs(&from.traffic, 1, len(payload))
		o.completeWith(h, from.handle, payload)
		return
	}
	o.unindex()
	o.state, o.plain, o.moved = opMatched, false, 0
	o.peer, o.tag, o.data, o.size, o.hasData = from.handle, h.Tag(), h.Data(), len(payload), h.Has(wire.WithData)
	if o.refuses(h) {
		o.room = 0
	}
	o.fill(payload)
	o.complete(nil)
}

// discard frees a stored datagram.
func (d *datagrams) discard(m *message) {
	m.unqueue()
	m.sender.messages.Remove(&m.inPeer)
	d.stored.Remove(&m.inAnnounced)
	d.storedBytes -= credit.Cost(m.size)
	d.ep.freeMessage(m)
}
