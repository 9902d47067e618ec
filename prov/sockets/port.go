package sockets

import (
	"errors"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/listener"
)

// Reading a busy link directly saves asking epoll first, and taking it out of
// the epoll set saves its sender the wake-up. But on a crowded host most polls
// are empty, and one call of epoll is cheaper than a read of each link.
const (
	maxHot      = 4    // links that each poll reads
	coolAfter   = 2048 // empty reads
	replaceIdle = 32   // empty reads after which a link gives its place to another
	leaveEpoll  = 8    // full reads with no sleep between them
)

type port struct {
	host      *engine.Host
	device    *device
	listeners listener.Set
	addresses []fabric.Address

	hot       []*link
	expecting int     // polls for which more input is likely
	failed    []*link // that have yet to be reported
	watch     silenceWatch

	vector  sys.Vector
	staging []byte // for headers and small payloads

	sends, reads uint64
}

func (d *device) OpenPort(h *engine.Host) (engine.Port, error) {
	p := &port{host: h, device: d}
	p.watch.init(h)
	if err := p.listen(); err != nil {
		p.listeners.Close()
		return nil, err
	}
	return p, nil
}

func (p *port) Addresses() []fabric.Address { return p.addresses }

func (p *port) Dial(t engine.Target, c *engine.Conn) (engine.Link, error) {
	to, err := netip.ParseAddrPort(t.Addr)
	if err != nil {
		return nil, err
	}
	way, err := p.device.WayTo(to.Addr())
	if err != nil {
		return nil, err
	}
	fd, err := newSocket(to.Addr())
	if err != nil {
		return nil, err
	}
	if err := p.leaveBy(fd, way); err != nil {
		sys.Close(fd)
		return nil, err
	}
	l := p.newLink(fd, to)
	err = unix.Connect(fd, sockaddr(to))
	if l.local = localAddr(fd); err != nil && !errors.Is(err, unix.EINPROGRESS) && !errors.Is(err, unix.EINTR) {
		sys.Close(fd)
		return nil, l.dialError(err)
	}
	l.conn, l.connecting = c, true
	l.rewatch()
	return l, nil
}

func (p *port) leaveBy(fd int, way netif.Way) error {
	if !way.From.IsValid() {
		return nil
	}
	if way.Device != "" {
		if err := bindToDevice(fd, way.Device); err != nil {
			return err
		}
	}
	// The port is then chosen with the destination in mind, so that it can serve many.
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
	return os.NewSyscallError("bind", unix.Bind(fd, sockaddr(netip.AddrPortFrom(way.From, 0))))
}

func (p *port) newLink(fd int, remote netip.AddrPort) *link {
	l := &link{port: p, fd: fd, remote: remote, ahead: firstRead}
	l.onThisHost = netif.Owner(p.device.All, remote.Addr()) != ""
	l.watcher = l.ready
	tune(fd, l.onThisHost, p.host.Domain.PeerTimeout)
	return l
}

func (l *link) dialError(err error) error {
	err = os.NewSyscallError("connect", err)
	if from := netif.Owner(l.port.device.All, l.local.Addr()); from != "" {
		return &viaError{from, err}
	}
	return err
}

type viaError struct {
	from string
	err  error
}

func (e *viaError) Error() string { return "from interface " + e.from + ": " + e.err.Error() }
func (e *viaError) Unwrap() error { return e.err }

func (p *port) Poll(bool) (busy bool) {
	for len(p.failed) > 0 {
		l := p.failed[0]
		p.failed, busy = p.failed[1:], true
		l.down(l.cause)
	}
	if p.expecting > 0 && p.host.Crowded() {
		p.expecting--
		p.host.Expect()
		for len(p.hot) > 0 {
			p.hot[0].cool()
		}
	}
	for i := len(p.hot) - 1; i >= 0; i-- {
		if l := p.hot[i]; l.read() {
			busy = true
		} else if l.idle++; l.idle > coolAfter {
			l.cool()
		}
	}
	return busy
}

// heat notes that a link had input.
func (l *link) heat() {
	p := l.port
	l.idle, p.expecting = 0, coolAfter
	if !l.hot {
		if p.host.Crowded() {
			return
		}
		if len(p.hot) == maxHot {
			idlest := slices.MaxFunc(p.hot, func(a, b *link) int { return a.idle - b.idle })
			if idlest.idle < replaceIdle {
				return
			}
			idlest.cool()
		}
		l.hot, l.hits, p.hot = true, 0, append(p.hot, l)
	}
	if l.hits++; l.hits == leaveEpoll {
		l.rewatch()
	}
}

func (l *link) cool() {
	if l.hot {
		l.hot, l.hits = false, 0
		l.port.hot = slices.DeleteFunc(l.port.hot, func(other *link) bool { return other == l })
		l.rewatch()
	}
}

// Arm leaves the last look to the engine's, at the epoll set.
func (p *port) Arm() bool {
	for _, l := range p.hot {
		l.hits = 0
		l.rewatch()
	}
	return len(p.failed) == 0
}

func (p *port) Report(add func(string, uint64)) {
	add("sends", p.sends)
	add("reads", p.reads)
}

func (p *port) Close() error {
	p.listeners.Close()
	p.watch.timer.Stop()
	return nil
}
