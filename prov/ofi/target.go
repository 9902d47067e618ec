//go:build ofi && cgo

package ofi

import (
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A target is a link's side of the peer's transfers. The peer asks for an offer or a region, and
// is granted a lease until it says that it has finished. Where a device serves regions, the grant
// lasts, and later accesses need no process here.
type target struct {
	view    view
	offers  map[uint64]offer
	leases  *[wire.Slots]lease  // nil until the first
	lasting map[uint64]struct{} // by ID
}

// maxLasting bounds the lasting grants of a link. Further regions get leases.
const maxLasting = 1024

type offer struct {
	buf    []byte
	pulled bool // the peer has been told that its pull is done
}

type lease struct {
	id, cuts uint64
	open     bool
}

// transfers reports whether the two sides can read and write each other.
func (l *link) transfers() bool { return l.admitted && l.theirs.OnDevice == l.port.onDevice }

// Offer implements [engine.Offerer].
func (l *link) Offer(pieces [][]byte, key []byte) []byte {
	p, t := l.port, &l.target
	if len(pieces) > 1 || len(pieces[0]) <= p.device.CopyLimit || !l.transfers() {
		return nil
	}
	if t.offers == nil {
		t.offers = map[uint64]offer{}
	}
	p.lastOffer++
	t.offers[p.lastOffer] = offer{buf: pieces[0]}
	return wire.AppendKey(key, p.lastOffer)
}

// Retract implements [engine.Offerer].
func (l *link) Retract(key []byte) { l.TryRevoke(key) }

// TryRevoke implements [engine.Revoker].
func (l *link) TryRevoke(key []byte) engine.Revocation {
	id, _ := wire.ParseKey(key) // Offer has made it
	o := l.target.offers[id]
	delete(l.target.offers, id)
	if l.port.note(l.port.window.withdraw(id)); o.pulled {
		return engine.Pulled
	}
	return engine.Revoked
}

func (l *link) onAsk(c *wire.Control) {
	p, t := l.port, &l.target
	if t.leases == nil {
		t.leases, t.lasting = new([wire.Slots]lease), map[uint64]struct{}{}
	}
	if t.leases[c.Slot].open {
		l.violate("a request for a transfer that is under way")
		return
	}
	l.tellOfCut()
	buf, rights := t.offers[c.ID].buf, wire.Read
	if buf != nil { // an earlier pull has been given up
		t.offers[c.ID] = offer{buf: buf}
	}
	if c.ID&regionBit != 0 {
		p.device.mu.Lock() // so that the region does not close before it is exposed
		defer p.device.mu.Unlock()
		if r := p.device.regions[c.ID]; r != nil && (r.port == nil || r.port == p) {
			buf, rights = r.buf, r.rights
		}
	}
	answer := wire.Control{Step: wire.Refuse, Slot: c.Slot}
	if buf != nil && c.Flags&rights != 0 {
		answer = l.grant(c, buf, rights)
	}
	l.control(answer)
}

func (l *link) grant(c *wire.Control, buf []byte, rights wire.Flags) wire.Control {
	p, t, before := l.port, &l.target, l.target.view
	lasting := p.onDevice && c.ID&regionBit != 0 && len(t.lasting) < maxLasting
	r, err := p.window.expose(&t.view, l.theirs.Name, c.ID, buf, rights, lasting)
	if t.view.open && (t.view != before || c.Flags&wire.NeedsWindow != 0) {
		l.control(wire.Control{Step: wire.Window, Name: t.view.name})
	}
	switch {
	case err != nil:
		p.cannotRegister(err)
		return wire.Control{Step: wire.Refuse, Slot: c.Slot}
	case lasting:
		t.lasting[c.ID], rights = struct{}{}, rights|wire.Lasting
	default:
		t.leases[c.Slot] = lease{c.ID, t.view.cuts, true}
	}
	return wire.Control{Step: wire.Grant, Flags: rights, Slot: c.Slot, ID: c.ID, Start: r.Start, Key: r.Key, Length: uint64(len(buf))}
}

func (l *link) onFinish(c *wire.Control) {
	t := &l.target
	if t.leases == nil || !t.leases[c.Slot].open {
		l.violate("the end of a transfer that was not granted")
		return
	}
	done := t.leases[c.Slot]
	t.leases[c.Slot] = lease{}
	stood, err := l.port.window.release(done.id, done.cuts, c.Flags&wire.Unsettled != 0)
	l.port.note(err)
	verdict := wire.Control{Step: wire.Verdict, Slot: c.Slot}
	if stood && c.Flags&wire.OK != 0 {
		verdict.Flags = wire.OK
		if o, isOffer := t.offers[done.id]; isOffer {
			t.offers[done.id] = offer{o.buf, true}
		}
	}
	l.control(verdict)
}

// spreadNews tells the links' peers what has become of the window.
func (p *port) spreadNews() {
	withdrawn := p.window.takeNews()
	for _, l := range p.links {
		waiting := len(l.out.controls)
		l.tellOfCut()
		for _, id := range withdrawn {
			if _, granted := l.target.lasting[id]; granted {
				delete(l.target.lasting, id)
				l.control(wire.Control{Step: wire.Forget, ID: id})
			}
		}
		if len(l.out.controls) > waiting {
			p.mark(l)
		}
	}
}

func (l *link) tellOfCut() {
	if v := &l.target.view; v.open && !l.port.window.shows(v) {
		v.open = false
		l.control(wire.Control{Step: wire.Window})
	}
}

func (l *link) closeTarget() {
	p, t := l.port, &l.target
	if t.leases != nil {
		for _, open := range t.leases {
			if open.open {
				_, err := p.window.release(open.id, open.cuts, true)
				p.note(err)
			}
		}
	}
	p.note(p.window.leave(&t.view))
	*t = target{}
}
