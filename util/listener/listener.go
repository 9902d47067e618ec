// Package listener accepts connections on stream sockets, for the transports
// that have them.
package listener

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

const (
	backlog = 1 << 16 // the kernel lowers it to net.core.somaxconn
	batch   = 64      // connections in one turn
	respite = 100 * time.Millisecond
)

// A Set is the listening sockets of one port.
type Set struct {
	all []*listener
}

type listener struct {
	host     *engine.Host
	fd       int
	accepted func(fd int, from unix.Sockaddr)
	refusal  []byte
	resume   *engine.Timer

	short            bool          // the last accept failed
	waiting          bool          // and left dialers waiting
	shortSince, last time.Duration // the first and the last failure of that shortage
}

// Listen takes over a bound socket, also if it fails. It gives accepted each
// new socket, non-blocking, from a watcher. While the process is out of descriptors,
// dialers wait for half the connect timeout, and from then on are sent refusal.
func (s *Set) Listen(h *engine.Host, fd int, refusal []byte, accepted func(fd int, from unix.Sockaddr)) error {
	l := &listener{host: h, fd: fd, accepted: accepted, refusal: refusal}
	l.resume = h.NewTimer(func() {
		if err := l.watch(); err != nil {
			l.pause(err)
		}
	})
	err := os.NewSyscallError("listen", unix.Listen(fd, backlog))
	if err == nil {
		err = l.watch()
	}
	if err != nil {
		sys.Close(fd)
		return err
	}
	s.all = append(s.all, l)
	return nil
}

func (l *listener) watch() error { return l.host.Watch(l.fd, unix.EPOLLIN, l.accept) }

func (l *listener) accept(uint32) {
	for i := range batch {
		fd, from, err := unix.Accept4(l.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		switch err {
		case nil:
			l.short = false
			l.accepted(fd, from)
		case unix.EINTR, unix.ECONNABORTED:
		case unix.EAGAIN:
			return
		default:
			if i == 0 { // later, nobody may be waiting: accept looks for a descriptor first
				l.pause(err)
			}
			return
		}
	}
}

// pause is for a process that is out of descriptors or memory. The socket stays
// ready, and would keep a sleeper spinning.
func (l *listener) pause(err error) {
	now, patience := l.host.Now(), l.host.Domain.ConnectTimeout
	if !l.short || now-l.last > max(patience, 10*respite) && !l.waiting {
		l.short, l.shortSince = true, now
		l.host.Log.Warn("cannot accept a connection; see ulimit -n", "error", err)
	}
	l.last, l.waiting = now, true
	if errors.Is(err, unix.EMFILE) && now-l.shortSince >= patience/2 {
		l.waiting = false
		if err := refuseAll(l.fd, l.refusal); err != nil {
			l.host.Log.Warn("cannot refuse the connections that wait", "error", err)
		}
	}
	l.host.Unwatch(l.fd)
	l.resume.Reset(respite)
}

// Close closes all the sockets.
func (s *Set) Close() {
	for _, l := range s.all {
		l.resume.Stop()
		l.host.Unwatch(l.fd)
		// A child between fork and exec shares the socket, and would keep it listening.
		_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
		sys.Close(l.fd)
	}
	s.all = nil
}
