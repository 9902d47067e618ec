//go:build ofi && cgo

package ofi

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"net/netip"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A link is a conversation with one peer. Its stream travels in packets over libfabric, and
// its lifeline says whether the peer is there.
type link struct {
	port     *port
	conn     *engine.Conn
	lifeline lifeline
	token    uint64
	theirs   wire.Hello
	peer     *peer         // nil until its hello
	seen     time.Duration // when the peer last had cause to wake

	dialed, admitted bool
	heard            bool  // a packet has come over libfabric
	err              error // why it must go down
	leaving          bool  // it has been shut down, and uses only its lifeline
	ended            bool  // it is down or closed: no upcall follows
	marked, refused  bool  // it is in those lists of the port

	out    outbox
	in     inbox
	watch  watch
	mover  mover
	target target
}

func (p *port) newLink() *link {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it cannot fail
	l := &link{port: p, token: binary.LittleEndian.Uint64(random[:])}
	l.lifeline.link = l
	l.out.ring = card.NewRing[*op](windowPackets)
	l.in.Room, l.in.Deliver = p.chunkFor, l.deliver
	l.watch.timer = p.host.NewTimer(l.look)
	p.links[l.token] = l
	p.unheard, p.used = p.unheard+1, true
	p.addReceives()
	return l
}

func (p *port) Dial(target engine.Target, conn *engine.Conn) (engine.Link, error) {
	if p.broken != nil {
		return nil, p.broken
	}
	l := p.newLink()
	l.conn, l.dialed = conn, true
	tcp, err := p.Loan.Dial(target, &l.lifeline)
	if err != nil {
		l.Close()
		return nil, err
	}
	l.lifeline.tcp = tcp
	return l, nil
}

// accept leaves it to the engine to bound the number of links that are not admitted, and their time.
func (p *port) accept(tcp engine.Link) engine.Upcalls {
	l := p.newLink()
	l.lifeline.tcp = tcp
	l.conn = p.host.Accept(l)
	l.sayHello()
	return &l.lifeline
}

func (l *link) sayHello() {
	p := l.port
	l.lifeline.send(wire.Greeting, wire.Hello{
		Token: l.token, Packet: p.packet, NeedsBell: p.ep.Descriptor < 0, OnDevice: p.onDevice,
		Provider: p.device.offer.Provider, Name: p.ep.Name,
	}.Append(nil))
}

func (l *link) greet(body []byte) (err error) {
	p := l.port
	if l.theirs, err = wire.ParseHello(body); err != nil {
		return fmt.Errorf("%w: %w", fabric.ErrProtocol, err)
	}
	if own := p.device.offer.Provider; l.theirs.Provider != own {
		return fmt.Errorf("it uses libfabric's provider %q, and this side %q: set WEFT_OFI_PROVIDER alike, with one version of libfabric", l.theirs.Provider, own)
	}
	if l.peer, err = p.insert(l.theirs.Name); err != nil {
		return err
	}
	if l.postAll(); l.out.blocked {
		p.mark(l)
	}
	return p.broken
}

func (l *link) hear() {
	if !l.heard {
		l.heard = true
		l.port.unheard--
	}
}

// Admit implements [engine.Admitter].
func (l *link) Admit() error {
	if l.admitted = l.peer != nil; !l.admitted {
		return fmt.Errorf("%w: it has sent no hello", fabric.ErrProtocol)
	}
	return nil
}

// fail has the link go down at the end of a poll.
func (l *link) fail(err error) {
	if l.err == nil && !l.ended {
		l.err = err
		l.port.mark(l)
	}
}

func (l *link) violate(what string) { l.fail(fmt.Errorf("%w: %s", fabric.ErrProtocol, what)) }

// settle does what had to wait for the end of a poll.
func (l *link) settle() {
	switch {
	case l.ended:
	case l.err != nil:
		l.ended = true
		l.conn.Down(l.err)
	case l.leaving:
		l.pong()
	default:
		l.advanceMoves()
		l.advanceStream()
	}
}

func (l *link) postAll() {
	l.post(&l.out.queue, l.peer)
	l.post(&l.mover.queue, l.mover.window)
}

func (l *link) Close() {
	p := l.port
	l.ended = true
	l.watch.timer.Stop()
	l.hear()
	delete(p.links, l.token)
	p.recent = nil
	if tcp := l.lifeline.tcp; tcp != nil {
		l.pong() // so that the peer knows what has come
		tcp.Close()
	}
	l.closeOutbox()
	l.in.Close()
	l.closeMover()
	l.closeTarget()
	p.forget(l.peer)
	l.peer = nil
}

func (l *link) String() string {
	return fmt.Sprintf("%v, beside TCP from %v", l.port.device.offer, l.lifeline.tcp)
}

// Ends implements [engine.Locator].
func (l *link) Ends() (local, remote netip.AddrPort) { return l.lifeline.tcp.(engine.Locator).Ends() }

// Backlogged implements [engine.Backlogger].
func (l *link) Backlogged() bool { return l.lifeline.tcp.(engine.Backlogger).Backlogged() }
