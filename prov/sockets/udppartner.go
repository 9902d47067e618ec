package sockets

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

// A socket that is connected spares each packet the search for its route. So an endpoint that
// keeps sending to one peer opens a second socket on its port, and connects that. The kernel
// then gives it that peer's packets, and all others to the first.

// partnerAfter is the number of lone packets in a row that make their destination the partner.
const partnerAfter = 256

type partner struct {
	socket *udpSocket     // or nil
	at     netip.AddrPort // what it is connected to
	last   netip.AddrPort // where the latest lone packets went
	run    int            // their number
}

// sendToPartner reports whether it has sent a lone packet. After any trouble, the first socket tries.
func (p *udpPort) sendToPartner(packet []byte, to *engine.Destination) bool {
	b := &p.partner
	switch {
	case to.Remote == b.at:
		b.run = 0
		_, errno := sys.Send(b.socket.fd, packet)
		return errno == 0
	case to.Remote != b.last || to.Local.IsValid() || to.Queue != 0:
		b.last, b.run = to.Remote, 0
	default:
		b.run++
	}
	return false
}

// choosePartner runs in a poll, since it reads what the sockets hold, so that no later packet passes that.
func (p *udpPort) choosePartner() {
	b := &p.partner
	if b.run = 0; b.last.Addr().IsMulticast() || p.main.tellsLocal {
		return
	}
	if b.socket == nil && !p.openPartner() {
		return
	}
	b.socket.ready(0)
	sys.Disconnect(b.socket.fd)
	if b.at = b.last; unix.Connect(b.socket.fd, sockaddr(b.at)) != nil {
		b.at = netip.AddrPort{}
	}
	p.main.ready(0)
}

// openPartner shares the port only for that moment.
func (p *udpPort) openPartner() bool {
	share := func(fd, on int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, on) }
	_ = share(p.main.fd, 1) // or else the bind fails
	s, err := p.open(p.bound, p.main.receive, func(fd int, at netip.AddrPort) error { return errors.Join(p.prepareMain(fd, at), share(fd, 1)) })
	if _ = share(p.main.fd, 0); err == nil {
		_ = share(s.fd, 0)
		p.partner.socket = s
	}
	return err == nil
}
