package sockets

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

// A datagram endpoint has one UDP socket, and one more to receive from each group. See also
// udppartner.go. This file opens them, and udpio.go uses them.

const (
	maxPacket    = 65507   // that UDP carries over IPv4
	udpHeaders   = 48      // with IPv6
	socketBuffer = 4 << 20 // asked for; net.core.rmem_max and wmem_max bound it
)

type udpPort struct {
	host      *engine.Host
	device    *device
	writable  func()
	main      *udpSocket
	bound     netip.AddrPort
	addresses []fabric.Address
	groups    map[netip.AddrPort]*udpSocket
	udpIO
}

// packetSize is the most that none of the interfaces would cut into fragments.
func (d *device) packetSize() int {
	size := maxPacket
	for _, a := range d.offered {
		if in, err := net.InterfaceByIndex(a.Index); err == nil { // or else it has just gone
			size = min(size, in.MTU-udpHeaders)
		}
	}
	return size
}

// OpenDatagrams implements [engine.DatagramDevice].
func (d *device) OpenDatagrams(h *engine.Host, receive engine.PacketReceiver, writable func()) (engine.DatagramPort, error) {
	p := &udpPort{host: h, device: d, writable: writable, groups: map[netip.AddrPort]*udpSocket{}}
	ip := netip.IPv6Unspecified()
	if h.Listen.IsValid() {
		ip = h.Listen.Addr()
	} else if d.Forced {
		ip = d.offered[0].IP
	}
	if ip.IsMulticast() {
		return nil, fmt.Errorf("%w: Listen is the group %v; leave it empty, and use Join", fabric.ErrInvalid, ip)
	}
	err := h.TryPorts(func(number uint16) (err error) {
		p.main, err = p.open(netip.AddrPortFrom(ip, number), receive, p.prepareMain)
		if errors.Is(err, unix.EAFNOSUPPORT) && ip.IsUnspecified() {
			p.main, err = p.open(netip.AddrPortFrom(netip.IPv4Unspecified(), number), receive, p.prepareMain)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	p.bound, p.main.tellsLocal = localAddr(p.main.fd), h.Listen.Addr().IsUnspecified()
	p.init()
	ips := []netif.Addr{{IP: ip}}
	if ip.IsUnspecified() {
		ips = d.offered
	}
	for _, a := range ips {
		if p.reaches(a.IP) {
			p.addresses = append(p.addresses, fabric.Address{Addr: netip.AddrPortFrom(a.IP, p.bound.Port()).String(), Local: a.IP.IsLoopback()})
		}
	}
	// Each fails if the socket lacks that family, harmlessly.
	index := p.groupInterface()
	_ = unix.SetsockoptIPMreqn(p.main.fd, unix.SOL_IP, unix.IP_MULTICAST_IF, &unix.IPMreqn{Ifindex: int32(index)})
	_ = unix.SetsockoptInt(p.main.fd, unix.SOL_IPV6, unix.IPV6_MULTICAST_IF, index)
	return p, nil
}

func (p *udpPort) prepareMain(fd int, at netip.AddrPort) error {
	_ = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 0) // it fails for IPv4, harmlessly
	if p.host.Listen.Addr().IsUnspecified() {
		// A client knows an answer by its source, so that must be the address that it asked.
		if at.Addr().Is4() {
			return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_PKTINFO, 1))
		}
		return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1))
	}
	for _, a := range p.device.Chosen {
		if a.IP == at.Addr() && p.device.Shadowed(a) {
			return bindToDevice(fd, a.Interface)
		}
	}
	return nil
}

// open returns a socket that is bound and watched.
func (p *udpPort) open(at netip.AddrPort, receive engine.PacketReceiver, prepare func(int, netip.AddrPort) error) (*udpSocket, error) {
	fd, err := socketFor(at.Addr(), unix.SOCK_DGRAM)
	if err != nil {
		return nil, err
	}
	// One that the kernel lacks costs speed, or a count.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RXQ_OVFL, 1)
	// Or else it would hear the groups that any socket of the host has joined.
	_ = unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_MULTICAST_ALL, 0)
	_ = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_MULTICAST_ALL, 0)
	s := &udpSocket{port: p, fd: fd, receive: receive}
	s.watcher = s.ready
	if err = prepare(fd, at); err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, sockaddr(at)))
	}
	if err == nil {
		err = s.rewatch()
	}
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		err = fmt.Errorf("%w; this host has: %s", err, netif.Describe(p.device.All))
	}
	if err != nil {
		sys.Close(fd)
		return nil, fmt.Errorf("listen on %v: %w", at, err)
	}
	return s, nil
}

func (p *udpPort) Addresses() []fabric.Address { return p.addresses }

// reaches reports whether the socket has an address's family.
func (p *udpPort) reaches(ip netip.Addr) bool {
	return ip.Is4() == p.bound.Addr().Is4() || p.bound.Addr() == netip.IPv6Unspecified()
}

// Choose cannot try the addresses, so it takes the likeliest: one of this host if the
// peer is here, or else one on a subnet of ours. Another host's copy of our own is the last.
func (p *udpPort) Choose(targets []engine.Target) (to engine.Destination, err error) {
	const near, far, ours, otherFamily = 0, 1, 2, 3
	best := otherFamily + 1
	for _, t := range targets {
		at, err := netip.ParseAddrPort(t.Addr)
		if err != nil {
			return to, fmt.Errorf("%w: its name has a bad address: %w", fabric.ErrInvalid, err)
		}
		ip, rank := at.Addr(), far
		switch {
		case !p.reaches(ip):
			rank = otherFamily
		case ip.IsLoopback() || t.WellKnown:
			rank = near
		case netif.Owner(p.device.All, ip) != "":
			rank = ours
		case slices.ContainsFunc(p.device.Chosen, func(a netif.Addr) bool { return a.Subnet.Contains(ip) }):
			rank = near
		}
		if rank < best {
			best, to = rank, engine.Destination{Remote: netip.AddrPortFrom(ip.WithZone(""), at.Port())}
			if sa, ok := sockaddr(at).(*unix.SockaddrInet6); ok {
				to.Queue = sa.ZoneId // UDP has no queues, so that field holds the scope
			}
		}
	}
	return to, nil
}

// groupInterface is the one that groups are joined and reached on: that of the socket's address, or the best.
func (p *udpPort) groupInterface() int {
	owner := netif.Owner(p.device.All, p.bound.Addr())
	if i := slices.IndexFunc(p.device.All, func(a netif.Addr) bool { return a.Interface == owner }); i >= 0 {
		return p.device.All[i].Index
	}
	return p.device.offered[0].Index
}

// Join implements [engine.MulticastPort].
func (p *udpPort) Join(group netip.AddrPort, receive engine.PacketReceiver) error {
	if !p.reaches(group.Addr()) {
		return fmt.Errorf("%w: the endpoint is at %v, and the group is of the other IP version", fabric.ErrInvalid, p.bound)
	}
	s, err := p.open(group, receive, func(fd int, _ netip.AddrPort) error {
		ip, index := group.Addr(), p.groupInterface()
		err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) // for the host's other members
		if err == nil && ip.Is4() {
			err = unix.SetsockoptIPMreqn(fd, unix.SOL_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: ip.As4(), Ifindex: int32(index)})
		} else if err == nil {
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index) // or else bind refuses a link's own groups
			err = unix.SetsockoptIPv6Mreq(fd, unix.SOL_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: ip.As16(), Interface: uint32(index)})
		}
		return os.NewSyscallError("setsockopt", err)
	})
	if err == nil {
		p.groups[group] = s
	}
	return err
}

// Leave implements [engine.MulticastPort].
func (p *udpPort) Leave(group netip.AddrPort) {
	p.groups[group].close()
	delete(p.groups, group)
}

func (p *udpPort) Close() error {
	for group := range p.groups {
		p.Leave(group)
	}
	if p.partner.socket != nil {
		p.partner.socket.close()
	}
	p.main.close()
	return nil
}
