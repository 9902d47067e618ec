package sockets

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/internal/sys"
)

// listen opens the port's listeners, and settles its addresses.
func (p *port) listen() error {
	d, at := p.device, p.host.Listen
	if p.host.Endpoint.DialOnly {
		return nil
	}
	if !at.IsValid() && d.forced {
		for _, a := range d.chosen {
			bound, err := p.listenAt(netip.AddrPortFrom(a.IP, 0))
			if err != nil {
				return err
			}
			p.advertise(bound)
		}
		return nil
	}

	addrs := d.chosen
	if at.IsValid() { // peers may know it by any address of the host
		addrs = append(slices.Clone(addrs), d.all...)
	} else {
		at = netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
	}
	bound, err := p.listenAt(at)
	if errors.Is(err, unix.EAFNOSUPPORT) && at.Addr().IsUnspecified() {
		bound, err = p.listenAt(netip.AddrPortFrom(netip.IPv4Unspecified(), at.Port()))
	}
	if err != nil {
		return err
	}
	if !at.Addr().IsUnspecified() {
		p.advertise(netip.AddrPortFrom(at.Addr(), bound.Port()))
		return nil
	}
	for _, a := range addrs {
		if a.IP.Is4() || bound.Addr().Is6() {
			p.advertise(netip.AddrPortFrom(a.IP, bound.Port()))
		}
	}
	return nil
}

func (p *port) advertise(a netip.AddrPort) {
	if address := (fabric.Address{Addr: a.String(), Local: a.Addr().IsLoopback()}); !slices.Contains(p.addresses, address) {
		p.addresses = append(p.addresses, address)
	}
}

func (p *port) listenAt(at netip.AddrPort) (netip.AddrPort, error) {
	fd, err := newSocket(at.Addr())
	if err != nil {
		return at, err
	}
	// A restart must not wait for old connections. With port 0 the option would
	// let two sockets be given one port.
	if at.Port() != 0 {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0) // it fails for IPv4, harmlessly
	if err = os.NewSyscallError("bind", unix.Bind(fd, sockaddr(at))); err == nil {
		// Accepted sockets inherit it, so that their remains do not block a restart.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		err = p.listeners.Listen(p.host, fd, p.host.NoDescriptors(), p.accepted)
	} else {
		sys.Close(fd)
	}
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		err = fmt.Errorf("%w; this host has: %s", err, netif.Describe(p.device.all))
	}
	if err != nil {
		return at, fmt.Errorf("listen on %v: %w", at, err)
	}
	return localAddr(fd), nil
}

func (p *port) accepted(fd int, from unix.Sockaddr) {
	l := p.newLink(fd, addrPort(from))
	l.local = localAddr(fd)
	l.conn = p.host.Accept(l)
	l.rewatch()
}

// StopListening implements [engine.Relistener].
func (p *port) StopListening() { p.listeners.Close() }

// ListenAgain implements [engine.Relistener].
func (p *port) ListenAgain() error {
	addresses := p.addresses
	defer func() { p.addresses = addresses }()
	p.addresses = nil
	return p.listen()
}

// Ends implements [engine.Locator].
func (l *link) Ends() (local, remote netip.AddrPort) { return l.local, l.remote }
