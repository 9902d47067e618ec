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
	if p.host.Endpoint.DialOnly {
		return nil
	}
	open := p.listenOnOne
	if !p.host.Listen.IsValid() && p.device.Forced {
		open = p.listenOnChosen
	}
	return p.host.TryPorts(func(number uint16) error {
		p.listeners.Close()
		p.addresses = nil
		return open(number)
	})
}

// listenOnChosen leaves out an address that cannot be bound, as long as another can.
func (p *port) listenOnChosen(number uint16) error {
	var failure error
	works := false
	for _, a := range p.device.offered {
		bound, err := p.listenAt(netip.AddrPortFrom(a.IP, number))
		if errors.Is(err, unix.EADDRNOTAVAIL) {
			p.host.Log.Warn("left an address out", "error", err)
			failure = err
			continue
		} else if err != nil {
			return err
		}
		p.advertise(bound)
		works = works || slices.Contains(p.device.Chosen, a)
	}
	if !works {
		return fmt.Errorf("%w: no address of the chosen interfaces (Interface, or WEFT_INTERFACE) can be used: %w", fabric.ErrInvalid, failure)
	}
	return nil
}

// listenOnOne uses one socket, for the well-known address or for all.
func (p *port) listenOnOne(number uint16) error {
	ip, addrs := netip.IPv6Unspecified(), p.device.offered
	if at := p.host.Listen; at.IsValid() { // peers may know it by any address of the host
		ip, addrs = at.Addr(), slices.Concat(addrs, p.device.All)
	}
	bound, err := p.listenAt(netip.AddrPortFrom(ip, number))
	if errors.Is(err, unix.EAFNOSUPPORT) && ip.IsUnspecified() {
		bound, err = p.listenAt(netip.AddrPortFrom(netip.IPv4Unspecified(), number))
	}
	if err != nil {
		return err
	}
	if !ip.IsUnspecified() {
		p.advertise(netip.AddrPortFrom(ip, bound.Port()))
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
	fd, err := p.openListener(at, "")
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		err = fmt.Errorf("%w; this host has: %s", err, netif.Describe(p.device.All))
	}
	if err != nil {
		return at, fmt.Errorf("listen on %v: %w", at, err)
	}
	bound := localAddr(fd)
	for _, a := range p.device.Chosen {
		if (at.Addr().IsUnspecified() || at.Addr() == a.IP) && p.device.Shadowed(a) {
			p.listenOnDevice(fd, netip.AddrPortFrom(a.IP, bound.Port()), a.Interface)
		}
	}
	return bound, nil
}

// listenOnDevice adds a listener beside fd, for the connections that arrive by a device. Their answers
// then leave by it, whatever the routing tables say. The port is shared only for that moment.
func (p *port) listenOnDevice(fd int, at netip.AddrPort, device string) {
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
	if beside, err := p.openListener(at, device); err != nil {
		p.host.Log.Warn("answers may leave by another interface", "interface", device, "error", err)
	} else {
		_ = unix.SetsockoptInt(beside, unix.SOL_SOCKET, unix.SO_REUSEPORT, 0)
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 0)
}

func (p *port) openListener(at netip.AddrPort, device string) (int, error) {
	fd, err := newSocket(at.Addr())
	if err != nil {
		return 0, err
	}
	// A restart must not wait for old connections. With port 0 the option would
	// let two sockets be given one port.
	if at.Port() != 0 {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0) // it fails for IPv4, harmlessly
	if device != "" {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
		err = bindToDevice(fd, device)
	}
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, sockaddr(at)))
	}
	if err != nil {
		sys.Close(fd)
		return 0, err
	}
	// Accepted sockets inherit it, so that their remains do not block a restart.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	return fd, p.listeners.Listen(p.host, fd, p.host.NoDescriptors(), p.accepted)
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
