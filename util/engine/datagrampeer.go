package engine

import (
	"fmt"
	"net/netip"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/address"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// maxStrangers is how many of the latest senders are sure to keep their handles without an insert.
const maxStrangers = 16384

// A mailing is how datagrams reach a peer. It is only an address: nothing is agreed with the peer.
type mailing struct {
	to      Destination
	key     uint64
	knownBy uint64 // which of the endpoint's keys it has, or 0 if it has not sent
	id      senderID
	fixed   bool // its name is well-known, and says where it is now
	heard   bool // it is in that list
	inHeard container.Node[peer]
}

// A senderID tells senders apart: by their claims, or else by where they are.
type senderID struct {
	key    uint64
	claim  [16]byte
	source netip.AddrPort // only if the name is well-known
	queue  uint32         // likewise
}

// findWay gives an inserted peer its mailing.
func (d *datagrams) findWay(p *peer) error {
	table := &d.ep.av.table
	e, err := table.Lookup(p.handle)
	if err != nil {
		return err
	}
	parts := e.Name.Parts()
	var targets, others []Target
	for _, a := range e.Resolved() {
		targets = append(targets, Target{Addr: a.String(), WellKnown: true})
	}
	for _, a := range parts.Addresses {
		switch {
		case a.Transport != d.ep.media[0].name:
		case !a.Local:
			others = append(others, Target{Addr: a.Addr})
		case parts.Host == table.Host:
			targets = append(targets, Target{Addr: a.Addr})
		}
	}
	if targets = append(targets, others...); len(targets) == 0 {
		return invalid("its name (%v) has no %s address for this host; open both endpoints with Datagram, on one provider", e.Name, d.ep.media[0].name)
	}
	to, err := d.port.Choose(targets)
	if err != nil {
		return err
	}
	p.mailing = &mailing{to: to, key: address.DatagramKey(parts.Secret)}
	if parts.WellKnown != "" { // its answers are this handle's, even if it has had another as a stranger
		p.mailing.fixed = true
		d.index(p, senderID{key: p.mailing.key, source: to.Remote, queue: to.Queue})
	}
	return nil
}

func (d *datagrams) index(p *peer, id senderID) {
	d.unindex(p)
	if old := d.senders[id]; old != nil {
		old.mailing.id = senderID{}
	}
	p.mailing.id, d.senders[id] = id, p
}

func (d *datagrams) unindex(p *peer) {
	if d.senders[p.mailing.id] == p {
		delete(d.senders, p.mailing.id)
	}
}

// sender returns the peer that an admitted datagram is from, and has answers go where it came from.
func (d *datagrams) sender(h *wire.Datagram, from *Destination) *peer {
	id := senderID{key: h.ReplyKey}
	if h.WellKnown {
		id.source, id.queue = from.Remote, from.Queue
	} else {
		id.claim = h.Sender
	}
	p := d.heard.Last()
	if p == nil || p.mailing.id != id {
		if p = d.senders[id]; p == nil {
			p = d.ep.addPeer(d.ep.av.table.IdentifySender(h.Sender, id.key, id.source))
			if p.mailing == nil && (!h.WellKnown || d.findWay(p) != nil) {
				p.mailing = &mailing{key: id.key}
			}
			d.index(p, id)
		}
		d.hear(p)
	}
	if m := p.mailing; !m.fixed || m.to.Remote == from.Remote {
		m.to = *from
	}
	return p
}

// hear makes a peer the latest sender, and forgets the stranger that this pushes out.
func (d *datagrams) hear(p *peer) {
	d.unhear(p)
	p.mailing.heard, p.mailing.inHeard.Owner = true, p
	d.heard.Push(&p.mailing.inHeard)
	if d.heardCount++; d.heardCount <= maxStrangers {
		return
	}
	oldest := d.heard.First()
	d.unhear(oldest)
	if d.ep.av.table.ReleaseStranger(oldest.handle) {
		d.drop(oldest, fmt.Errorf("%w: it was not inserted, and %d others have sent since", fabric.ErrBadPeer, maxStrangers))
		for m := range oldest.messages.All() {
			d.ep.stats.Dropped++
			d.discard(m)
		}
		d.ep.forget(oldest)
	}
}

func (d *datagrams) unhear(p *peer) {
	if p.mailing.heard {
		p.mailing.heard = false
		d.heard.Remove(&p.mailing.inHeard)
		d.heardCount--
	}
}

// drop ends all that names a peer whose handle has gone stale.
func (d *datagrams) drop(p *peer, why error) {
	for _, o := range d.ep.receivesFrom(p.handle) {
		o.withdraw(why)
	}
	if p.orphans > 0 {
		for o := range d.queue.All() {
			if o.peer == p.handle {
				d.endSend(o, why)
			}
		}
	}
	d.leave(p.handle)
	if p.mailing != nil {
		d.unhear(p)
		d.unindex(p)
	}
}
