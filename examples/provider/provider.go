// Package unixprov is a whole weft provider over Unix stream sockets, written on
// weft's public packages alone. It only moves bytes: the engine does the rest.
package unixprov

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/listener"
)

func init() { fabric.Register(Provider()) }

// Provider returns the provider.
func Provider() fabric.Provider { return engine.NewProvider("unix", 1, transport{}) }

// transport is its own device, since domains have nothing to share.
type transport struct{}

func (transport) Name() string { return "unix" }

func (transport) Probe(fabric.DomainConfig) (engine.Traits, error) {
	return engine.Traits{Devices: []fabric.Device{{Name: "unix"}}, Coalesce: true}, nil
}

func (t transport) Open(fabric.DomainConfig) (engine.Device, error) { return t, nil }

func (transport) Close() error { return nil }

const socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

// A port needs no lock: the engine never overlaps its calls.
type port struct {
	host      *engine.Host
	listeners listener.Set
	addr      string
	buf       [16 << 10]byte
}

func (transport) OpenPort(h *engine.Host) (engine.Port, error) {
	if h.Listen.IsValid() {
		return nil, fmt.Errorf("%w: well-known addresses", fabric.ErrNotSupported)
	}
	p := &port{host: h}
	if h.Endpoint.DialOnly {
		return p, nil
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|socketFlags, 0)
	if err != nil {
		return nil, err
	}
	p.addr = "@unixprov/" + rand.Text()
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: p.addr}); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	if err := p.listeners.Listen(h, fd, h.NoDescriptors(), p.accept); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *port) accept(fd int, _ unix.Sockaddr) {
	l := &link{port: p, fd: fd, up: true}
	l.conn = p.host.Accept(l)
	if err := l.watch(unix.EPOLLIN); err != nil {
		l.conn.Down(err)
	}
}

func transient(err error) bool { return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) }

func (p *port) Addresses() []fabric.Address { return []fabric.Address{{Addr: p.addr, Local: true}} }

func (p *port) Dial(t engine.Target, c *engine.Conn) (engine.Link, error) {
	if t.WellKnown {
		return nil, engine.ErrOutOfReach
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|socketFlags, 0)
	if err != nil {
		return nil, err
	}
	l := &link{port: p, fd: fd, conn: c}
	if err = unix.Connect(fd, &unix.SockaddrUnix{Name: t.Addr}); err == nil {
		err = l.watch(unix.EPOLLIN | unix.EPOLLOUT) // Up is an upcall, so it waits for the first event
	} else if errors.Is(err, unix.EAGAIN) {
		err = engine.ErrBacklog // the peer is only slow, so the engine dials again
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// All work comes through watched descriptors, so there is nothing to poll or arm.
func (*port) Poll(bool) bool { return false }
func (*port) Arm() bool      { return true }

func (p *port) Close() error {
	p.listeners.Close()
	return nil
}

// closeSocket shuts it down first, since a child that is being started shares it.
func (p *port) closeSocket(fd int) error {
	p.host.Unwatch(fd)
	_ = unix.Shutdown(fd, unix.SHUT_RDWR) // it fails if it was never connected
	return unix.Close(fd)
}

type link struct {
	port *port
	conn *engine.Conn
	fd   int
	up   bool
}

func (l *link) watch(events uint32) error { return l.port.host.Watch(l.fd, events, l.ready) }

func (l *link) ready(events uint32) {
	if events&unix.EPOLLOUT != 0 {
		if err := l.watch(unix.EPOLLIN); err != nil {
			l.conn.Down(err)
			return
		}
		if !l.up {
			l.up = true
			l.conn.Up()
		}
		l.conn.Writable()
	}
	// Once the engine has seen a header, it knows where the payload belongs.
	place := l.conn.Place()
	direct := len(place) > len(l.port.buf)
	if !direct {
		place = l.port.buf[:]
	}
	switch n, err := unix.Read(l.fd, place); {
	case transient(err):
	case err != nil:
		l.conn.Down(err)
	case n == 0:
		l.conn.Down(io.EOF)
	case direct:
		l.conn.Placed(n)
	default:
		l.conn.Receive(place[:n])
	}
}

func (l *link) Send(pieces [][]byte) int {
	n, err := unix.SendmsgBuffers(l.fd, pieces, nil, nil, unix.MSG_NOSIGNAL)
	left := -n
	for _, b := range pieces {
		left += len(b)
	}
	// Send makes no upcall. Ending the input has the watcher report the failure,
	// after all that the peer sent.
	if err != nil && !transient(err) || left > 0 && l.watch(unix.EPOLLIN|unix.EPOLLOUT) != nil {
		_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
	}
	return n
}

// Shutdown has nothing to wait for: what was sent is in the peer's socket.
func (*link) Shutdown() bool { return true }

func (l *link) Close() { _ = l.port.closeSocket(l.fd) }

func (l *link) String() string { return fmt.Sprintf("socket %d", l.fd) }
