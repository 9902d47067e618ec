package sockets

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

// Bytes that are read ahead of their header are copied a second time. So a link
// reads far ahead only while its frames are small.
const (
	firstRead   = 8 << 10
	largestRead = 64 << 10
	afterLarge  = 128     // enough for the next headers
	directRead  = 2 << 10 // a place this large is read into
	readRounds  = 16      // reads before other links get a turn
)

type link struct {
	port          *port
	conn          *engine.Conn
	fd            int
	local, remote netip.AddrPort
	onThisHost    bool

	connecting bool
	blocked    bool // Send fell short
	shut       bool
	dead       bool
	cause      error // a failure that was found outside a poll

	watcher engine.Watcher
	events  uint32 // that it is watched for
	hot     bool
	idle    int
	hits    int
	ahead   int // how far the next read goes beyond a place

	suspect bool // in silenceWatch.links
	silence silence
}

func (l *link) String() string {
	s := fmt.Sprintf("%v to %v", l.local, l.remote)
	if name := netif.Owner(l.port.device.All, l.local.Addr()); name != "" {
		s += " on " + name
	}
	return s
}

// rewatch brings the epoll set in line with the link's state.
func (l *link) rewatch() {
	var events uint32
	if !l.connecting && l.hits < leaveEpoll {
		events = unix.EPOLLIN
	}
	if l.connecting || l.blocked {
		events |= unix.EPOLLOUT
	}
	if l.dead {
		events = 0
	}
	if events == l.events {
		return
	}
	if l.events = events; events == 0 {
		l.port.host.Unwatch(l.fd)
	} else if err := l.port.host.Watch(l.fd, events, l.watcher); err != nil {
		l.cause, l.port.failed = err, append(l.port.failed, l)
		l.port.host.Wake()
	}
}

func (l *link) ready(events uint32) {
	if l.connecting {
		l.connected()
		return
	}
	if events&^unix.EPOLLOUT != 0 {
		l.read()
	}
	if events&unix.EPOLLOUT != 0 && l.blocked && !l.dead && l.cause == nil {
		l.blocked = false
		l.rewatch()
		l.conn.Writable()
	}
}

func (l *link) connected() {
	errno, err := unix.GetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if err == nil && errno != 0 {
		err = unix.Errno(errno)
	} else if l.local == l.remote { // TCP lets a socket connect to itself, where nobody listens
		err = unix.ECONNREFUSED
	}
	if err != nil {
		l.down(l.dialError(err))
	} else if _, err := unix.Getpeername(l.fd); err == nil { // or else the event was spurious
		l.connecting = false
		l.rewatch()
		l.conn.Up()
	}
}

// read takes what has come, and reports whether there was any.
func (l *link) read() (got bool) {
	p := l.port
	if p.staging == nil {
		p.staging = make([]byte, largestRead)
	}
	for round := 0; round < readRounds && !l.dead; round++ {
		var (
			n     int
			errno unix.Errno
		)
		place, staging := l.conn.Place(), p.staging[:l.ahead]
		if len(place) < directRead {
			place = nil
			n, errno = sys.Recv(l.fd, staging)
		} else {
			staging = staging[:afterLarge]
			p.vector.Add(place)
			p.vector.Add(staging)
			n, errno = p.vector.Recv(l.fd)
		}
		if errno == unix.EAGAIN {
			break
		}
		if n == 0 {
			l.ended(errno)
			return true
		}
		got = true
		p.reads++
		l.heat()
		placed := min(n, len(place))
		if placed > 0 {
			l.conn.Placed(placed)
		}
		if n > placed {
			l.conn.Receive(staging[:n-placed])
		}
		if n < len(place)+len(staging) {
			l.ahead = min(l.ahead, 4*firstRead)
			break
		}
		if len(place) >= firstRead*4 {
			l.ahead = firstRead
		} else {
			l.ahead = min(2*l.ahead, largestRead)
		}
	}
	return got
}

// ended reports the end of the input. A send that failed has taken the reason.
func (l *link) ended(errno unix.Errno) {
	if errno != 0 {
		l.cause = errno
	}
	switch {
	case errors.Is(l.cause, unix.ETIMEDOUT):
		l.cause = l.port.watch.silent()
	case errors.Is(l.cause, unix.EHOSTUNREACH), errors.Is(l.cause, unix.ENETUNREACH): // what the kernel last heard before it gave up
		l.cause = fmt.Errorf("%w (%w)", l.port.watch.silent(), l.cause)
	}
	l.down(cmp.Or(l.cause, io.EOF))
}

func (l *link) down(err error) {
	if !l.dead {
		l.stop()
		l.conn.Down(err)
	}
}

func (l *link) stop() {
	l.dead = true
	l.cool()
	l.rewatch()
}

func (l *link) Send(pieces [][]byte) (n int) {
	p := l.port
	var errno unix.Errno
	total := len(pieces[0])
	if len(pieces) == 1 {
		n, errno = sys.Send(l.fd, pieces[0])
	} else {
		total = 0
		for _, b := range pieces {
			p.vector.Add(b)
			total += len(b)
		}
		n, errno = p.vector.Send(l.fd)
	}
	p.sends++
	if !l.onThisHost && !l.suspect {
		p.watch.add(l)
	}
	if n < total {
		switch errno {
		case 0, unix.EAGAIN, unix.ENOBUFS, unix.ENOMEM:
		default:
			// What the peer sent before is still to be read, and then the input ends.
			l.cause = errno
			_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
		}
		l.blocked = true
		l.rewatch()
	}
	return n
}

func (l *link) Close() {
	l.stop()
	// A child between fork and exec shares the socket, and would keep it open.
	_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
	sys.Close(l.fd)
}
