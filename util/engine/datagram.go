package engine

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/address"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/sendbuf"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A datagram endpoint is an endpoint that has no links. Its receives, peeks, cancels and
// completions are those of any other. datagramsend.go and datagramrecv.go move its messages,
// datagrampeer.go says whose they are, and multicast.go has its groups.

// A DatagramDevice is a [Device] that carries datagrams. Its Traits have a PacketSize.
type DatagramDevice interface {
	// OpenDatagrams opens the port of a datagram endpoint. The port calls writable once it
	// has room again after a short Send. Both functions are upcalls.
	OpenDatagrams(h *Host, receive PacketReceiver, writable func()) (DatagramPort, error)
}

// A PacketReceiver takes one whole packet, and keeps no reference to it.
type PacketReceiver func(packet []byte, from *Destination)

// A DatagramPort sends packets, which may be lost, duplicated or reordered. The methods
// that [Port] has too mean the same. It may be a [Reporter] and a [MulticastPort].
type DatagramPort interface {
	Addresses() []fabric.Address
	// Choose picks the way to a peer or a group. The targets, best first, are not empty.
	Choose(targets []Target) (Destination, error)
	// Send hands leading packets to the medium, and returns their number. They lie end to end
	// in data, to which it keeps no reference. An error is that of the next packet.
	// Without one, a short count means that the medium is full.
	Send(data []byte, packets []Packet) (int, error)
	Poll(thorough bool) bool
	Arm() bool
	Close() error
}

// A Destination is where a packet goes or, if it has arrived, where its answer would.
// The engine reads only Remote.
type Destination struct {
	Remote netip.AddrPort
	Local  netip.Addr // to send from, if that matters
	Queue  uint32     // on a medium that has those in place of ports
}

// A Packet is one of the packets of a Send.
type Packet struct {
	To   *Destination
	Size int
}

// datagrams is what only a datagram endpoint has.
type datagrams struct {
	ep      *endpoint
	device  DatagramDevice
	port    DatagramPort
	path    string // the transport's name
	largest int
	own     wire.Datagram // the part of a header that says who sends
	keys    []uint64      // that admit to the endpoint

	// link is never up. It has the flows that matching works on, and stands for
	// one peer at a time: see standFor.
	link *link

	// Sending.
	progress.Output
	burst    sendbuf.Burst
	queue    container.List[operation]
	used     int // places in the send queue
	blocked  bool
	wantRoom []waiter
	staging  []byte
	packets  []Packet

	// Receiving.
	stored      container.List[message] // oldest first, by their inAnnounced
	storedBytes int
	senders     map[senderID]*peer
	heard       container.List[peer] // least recently first
	heardCount  int
	groups      map[fabric.Peer]netip.AddrPort
}

// datagramMedium returns the last medium that has datagrams, or nil. That is the most
// general, which matters since no handshake could find out what a peer has.
func datagramMedium(media []medium) *medium {
	for i, m := range slices.Backward(media) {
		if m.err == nil && m.traits.PacketSize > wire.DatagramHeaderSize {
			return &media[i]
		}
	}
	return nil
}

func (m *medium) largestDatagram() int {
	return min(m.traits.PacketSize-wire.DatagramHeaderSize, wire.MaxDatagram)
}

func offerDatagrams(info *fabric.Info, media []medium, cfg fabric.DomainConfig) {
	if m := datagramMedium(media); m != nil && !demandsEncryption(cfg, Traits{}) {
		info.Caps, info.Limits.DatagramSize = info.Caps|fabric.Datagram, m.largestDatagram()
		if m.traits.Multicast {
			info.Caps |= fabric.Multicast
		}
	}
}

// useDatagrams makes an endpoint that has not started a datagram endpoint.
func (ep *endpoint) useDatagrams() error {
	m := datagramMedium(ep.media)
	switch {
	case demandsEncryption(ep.dom.cfg, Traits{}):
		return fmt.Errorf("%w: datagrams are not encrypted, and the domain demands that (Encrypt, TLS or WEFT_ENCRYPT); use a reliable endpoint", fabric.ErrNotSupported)
	case m == nil:
		return fmt.Errorf("%w: the provider lacks the capability %v; use sockets or auto", fabric.ErrNotSupported, fabric.Datagram)
	case ep.cfg.Connected:
		return invalid("Datagram and Connected exclude each other")
	case ep.cfg.DialOnly:
		return invalid("Datagram and DialOnly exclude each other")
	}
	device, ok := m.device.(DatagramDevice)
	if !ok {
		return fmt.Errorf("%w: the transport %s has a PacketSize, and is no DatagramDevice", fabric.ErrNotSupported, m.name)
	}
	d := &datagrams{ep: ep, device: device, path: m.name, largest: m.largestDatagram(), senders: map[senderID]*peer{}}
	d.Owner = d
	// Under a name of its own, no reliable endpoint takes its addresses for something to dial.
	ep.datagrams, ep.media = d, []medium{{name: m.name + "-datagram", traits: m.traits, device: d}}
	return nil
}

// OpenPort and Close make it the one [Device] of its endpoint.
func (d *datagrams) OpenPort(h *Host) (_ Port, err error) {
	d.burst = sendbuf.NewBurst(true, d.ep.loop.Now)
	d.link = d.ep.newLink(new(peer))
	d.port, err = d.device.OpenDatagrams(h, func(packet []byte, from *Destination) { d.receive(nil, packet, from) }, d.writable)
	return &datagramPort{d.port}, err
}

func (*datagrams) Close() error { return nil }

// named follows the naming of the endpoint, and each change of its keys.
func (d *datagrams) named() {
	id := &d.ep.identity
	d.own = wire.Datagram{WellKnown: d.ep.cfg.Listen != "", ReplyKey: address.DatagramKey(id.Secret)}
	d.keys = nil
	for _, secret := range id.Secrets() {
		d.keys = append(d.keys, address.DatagramKey(secret))
	}
	if len(id.Claims) > 0 {
		d.own.Sender = id.Claims[0]
	}
}

// A datagramPort is a DatagramPort as a [Port].
type datagramPort struct{ DatagramPort }

var errNoLinks = fmt.Errorf("%w by a datagram endpoint, which has only messages; use a reliable one", errors.ErrUnsupported)

func (*datagramPort) Dial(Target, *Conn) (Link, error) { return nil, errNoLinks }

func (p *datagramPort) Report(add func(string, uint64)) {
	if r, ok := p.DatagramPort.(Reporter); ok {
		r.Report(add)
	}
}

func (d *datagrams) standFor(p *peer) *link {
	d.link.peer, d.link.from = p, p.handle
	return d.link
}
