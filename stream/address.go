package stream

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"

	"github.com/weft-fabric/weft/fabric"
)

// An Addr is one end of a connection, as a [net.Addr].
type Addr struct {
	// Name is the endpoint's name. It is zero for a dialer that this side has
	// not inserted.
	Name fabric.Name
	// Peer is the handle of a remote end.
	Peer fabric.Peer
	// AddrPort is set for the ends of a connection. Its IP is that of the link: loopback
	// over shared memory, and 0.0.0.0 if the provider does not tell. A well-known endpoint has its own
	// port. For a dialer the port tells connections apart, and with [Dial] it is that of the link.
	AddrPort netip.AddrPort
}

const network = "weft"

// Network returns "weft".
func (Addr) Network() string { return network }

// String returns ip:port for an end of a connection, host:port for a well-known address, and
// otherwise a description. It holds no secret: to dial an ephemeral name, use the text from
// [fabric.Name.MarshalText].
func (a Addr) String() string {
	switch {
	case a.AddrPort.IsValid():
		return a.AddrPort.String()
	case a.Name.IsZero():
		return a.Peer.String()
	}
	return a.Name.String()
}

// numericPort rewrites the ports that package net takes, and names do not: an empty one, and a service.
func numericPort(ctx context.Context, address string) (string, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil || port != "" && (port[0]|0x20 < 'a' || port[0]|0x20 > 'z') || len(port) > maxService {
		return address, nil // for package fabric to judge
	}
	number, err := net.DefaultResolver.LookupPort(ctx, "tcp", port)
	return net.JoinHostPort(host, strconv.Itoa(number)), err
}

// maxService is the longest name of a service (RFC 6335). The text of an endpoint's name is longer.
const maxService = 15

// Connections share a link, and programs tell them apart by their addresses. So both sides take
// a dialer's port from the low bits of the connection's number. Where those are 0, it is the
// link's own, and the next bits serve if the link has none.
const (
	portBits  = 16
	firstPort = 1024
)

func (m *Mux) nextID() connID {
	m.lastID++
	if m.single {
		m.lastID = m.lastID&^(1<<portBits-1) | firstPort<<portBits
	} else if uint16(m.lastID) < firstPort {
		m.lastID += firstPort
	}
	return m.lastID&(dialedBit-1) | dialedBit
}

func (id connID) port(link uint16) uint16 {
	switch {
	case uint16(id) != 0:
		return uint16(id)
	case link != 0:
		return link
	}
	return uint16(id >> portBits)
}

// locate gives the connection its addresses, once its link is up.
func (c *Conn) locate(name fabric.Name) {
	m, peer := c.m, c.remote.peer
	info, _ := m.ep.PeerInfo(peer) // zero if the peer is gone already
	c.tls = info.TLS
	ip := netip.IPv4Unspecified()
	if info.Path == "shm" || info.Path == "self" {
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	end := func(name fabric.Name, link netip.AddrPort, dialer bool) netip.AddrPort {
		if !link.IsValid() {
			link = netip.AddrPortFrom(ip, 0)
		}
		_, text, _ := net.SplitHostPort(name.Parts().WellKnown)
		if port, err := strconv.ParseUint(text, 10, 16); err == nil {
			return netip.AddrPortFrom(link.Addr(), uint16(port))
		}
		if dialer {
			return netip.AddrPortFrom(link.Addr(), c.id.port(link.Port()))
		}
		return link
	}
	c.local = Addr{Name: m.addr.Name, AddrPort: end(m.addr.Name, info.Local, c.id.dialed())}
	c.addr = Addr{Name: name, Peer: peer, AddrPort: end(name, info.Remote, !c.id.dialed())}

	// A name that is one IP address says it best, whichever way the link goes.
	if at, err := netip.ParseAddrPort(name.Parts().WellKnown); err == nil && !at.Addr().IsUnspecified() {
		c.addr.AddrPort = at
	}
	if m.bound.IsValid() {
		c.local.AddrPort = m.bound
	}
	if !c.id.dialed() && name.Parts().WellKnown == "" {
		c.claimPort()
	}
}

// claimPort moves an accepted connection off a port that another dialer of its host has picked too.
func (c *Conn) claimPort() {
	const tries = 64
	at, taken := &c.addr.AddrPort, c.m.dialers
	for i := 0; taken[*at] != nil && i < tries; i++ {
		*at = netip.AddrPortFrom(at.Addr(), firstPort+uint16(rand.N(1<<portBits-firstPort)))
	}
	taken[*at] = c
}

func (c *Conn) freePort() {
	if m := c.m; m.dialers[c.addr.AddrPort] == c {
		delete(m.dialers, c.addr.AddrPort)
		if len(m.dialers) == 0 {
			m.dialers = map[netip.AddrPort]*Conn{} // a map never gives back its memory
		}
	}
}
