package shm

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

// Ports listen in the abstract namespace of Unix sockets, which leaves no file
// behind and, like "this host", ends at the network namespace. See folder.go for the way past that.

const (
	idLength  = 13 // characters of 5 random bits
	freePorts = 32768
	portTries = 64
)

func socketName(id string) *unix.SockaddrUnix { return &unix.SockaddrUnix{Name: "@weft/" + id} }

func wellKnownID(at netip.AddrPort) string {
	if at.Addr().IsUnspecified() {
		return "*:" + strconv.Itoa(int(at.Port()))
	}
	return at.String()
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func checkLocal(ip netip.Addr) error {
	if ip.IsLoopback() || ip.IsUnspecified() {
		return nil
	}
	all, err := netif.All()
	if err == nil && netif.Owner(all, ip) == "" {
		err = fmt.Errorf("%w: %v is not this host, and shared memory reaches no other", engine.ErrOutOfReach, ip)
	}
	return err
}

func (p *port) listen() error {
	at := p.host.Listen
	if p.host.Endpoint.DialOnly {
		return nil
	}
	if !at.IsValid() {
		id := rand.Text()[:idLength]
		p.addresses = []fabric.Address{{Addr: id, Local: true}}
		err := p.listenAt(socketName(id))
		if err == nil && p.listenInFolder(id) {
			p.addresses = append(p.addresses, fabric.Address{Addr: inFolder + id})
		}
		return err
	}
	listen := func(number uint16) error {
		at = netip.AddrPortFrom(at.Addr(), number)
		return p.listenAt(socketName(wellKnownID(at)))
	}
	err := checkLocal(at.Addr())
	if err == nil {
		err = p.host.TryPorts(func(number uint16) (err error) {
			for range portTries {
				err = listen(cmp.Or(number, uint16(freePorts+mathrand.N(freePorts))))
				if number != 0 || !errors.Is(err, unix.EADDRINUSE) {
					break
				}
			}
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("listen on %v: %w", at, err)
	}
	ips := []netip.Addr{at.Addr()}
	if at.Addr().IsUnspecified() {
		ips = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
		all, _ := netif.All() // without the list, it answers to loopback alone
		for _, a := range all {
			ips = append(ips, a.IP)
		}
	}
	for _, ip := range ips {
		addr := netip.AddrPortFrom(ip, at.Port()).String()
		p.addresses = append(p.addresses, fabric.Address{Addr: addr, Local: true})
		if !ip.IsLoopback() {
			p.listenInFolder(addr)
		}
	}
	return nil
}

func (p *port) listenAt(at *unix.SockaddrUnix) error {
	fd, err := newSocket()
	if err != nil {
		return err
	}
	if err := unix.Bind(fd, at); err != nil {
		sys.Close(fd)
		return os.NewSyscallError("bind", err)
	}
	refusal := append([]byte{packetBytes}, p.host.NoDescriptors()...)
	return p.listeners.Listen(p.host, fd, refusal, func(fd int, _ unix.Sockaddr) {
		if l, err := p.newLink(fd, unix.EPOLLIN); err != nil {
			p.host.Log.Warn("cannot accept a connection", "error", err)
		} else {
			l.conn = p.host.Accept(l)
		}
	})
}

// socketsFor lists where a target may listen.
func (p *port) socketsFor(t engine.Target) ([]*unix.SockaddrUnix, error) {
	id, viaFolder := strings.CutPrefix(t.Addr, inFolder)
	sockets := []*unix.SockaddrUnix{socketName(id)}
	if t.WellKnown {
		at, err := netip.ParseAddrPort(t.Addr)
		if err == nil {
			err = checkLocal(at.Addr())
		}
		if viaFolder = errors.Is(err, engine.ErrOutOfReach) && p.folder != nil; !viaFolder {
			return append(sockets, socketName(wellKnownID(netip.AddrPortFrom(netip.IPv4Unspecified(), at.Port())))), err
		}
	}
	switch {
	case !viaFolder:
		return sockets, nil
	case p.folder == nil:
		return nil, fmt.Errorf("%w: it listens in a shared folder, and this side has none (WEFT_SHARED_DIR)", engine.ErrOutOfReach)
	}
	return []*unix.SockaddrUnix{p.folder.socket(id)}, nil
}

func (p *port) Dial(t engine.Target, c *engine.Conn) (engine.Link, error) {
	sockets, err := p.socketsFor(t)
	if err != nil {
		return nil, err
	}
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	for _, at := range sockets {
		if err = unix.Connect(fd, at); !errors.Is(err, unix.ECONNREFUSED) {
			break
		}
	}
	if err != nil {
		sys.Close(fd)
		if errors.Is(err, unix.EAGAIN) {
			return nil, engine.ErrBacklog
		}
		if errors.Is(err, unix.ENOENT) {
			return nil, fmt.Errorf("%w: it is not in the shared folder %s, or is on another host", engine.ErrOutOfReach, p.host.Domain.SharedDir)
		}
		return nil, os.NewSyscallError("connect", err)
	}
	// It is connected, and so writable: the first event tells the engine.
	l, err := p.newLink(fd, unix.EPOLLIN|unix.EPOLLOUT)
	if err != nil {
		return nil, err
	}
	l.conn, l.dialed = c, true
	return l, nil
}

// newLink takes over a connected socket, also if it fails.
func (p *port) newLink(fd int, events uint32) (*link, error) {
	l := &link{port: p, fd: fd, offered: -1}
	if cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
		l.pid = int(cred.Pid)
	}
	if err := p.host.Watch(fd, events, l.socketReady); err != nil {
		sys.Close(fd)
		return nil, err
	}
	return l, nil
}

// Admit shares the segment. The dialer makes it, and the acceptor maps it before
// it says welcome, so that any failure leaves the dialer free to try another path.
func (l *link) Admit() (err error) {
	if l.dialed {
		l.geometry = geometryFor(l.port.host.Endpoint).shared(max(l.port.host.Neighbours()-1, len(l.port.links)+1))
		var fd int
		if l.mem, fd, err = createSegment(l.geometry.size()); err != nil {
			return fmt.Errorf("a segment of %d bytes: %w", l.geometry.size(), err)
		}
		defer sys.Close(fd)
		l.port.mapped += len(l.mem)
		return l.sendPacket(packet{kind: packetSegment, a: uint64(l.geometry.slots), b: uint64(l.geometry.data)}, fd)
	}
	if l.geometry == (geometry{}) {
		return errors.New("no segment came from the peer")
	}
	if l.offered < 0 { // the kernel drops a descriptor for which there is no room
		l.sendBytes([][]byte{l.port.host.NoDescriptors()})
		return fmt.Errorf("the peer's segment: %w; raise ulimit -n", unix.EMFILE)
	}
	l.mem, err = mapSegment(l.offered, l.geometry.size())
	sys.Close(l.offered)
	if l.offered = -1; err != nil {
		return err
	}
	l.port.mapped += len(l.mem)
	l.useRings()
	l.port.host.Wake() // a sleeper has not armed this link
	return l.sendPacket(packet{kind: packetMapped}, -1)
}
