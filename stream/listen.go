package stream

import (
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// maxRefusals bounds the resets that wait for room, for a peer that dials and never reads.
const maxRefusals = 1 << 14

type listener struct {
	m       *Mux
	backlog fifo[*Conn]
	changed sync.Cond // Accept may wait for long, and so does not drive progress
	closed  bool

	deadline time.Time
	timer    *time.Timer
}

// Listen returns the mux's listener, whose connections are of type [*Conn]. A
// mux has one at a time, and refuses dials while it has none. If [Open] gave the mux a
// host:port, closing the listener frees that, and the next Listen takes it again.
//
// The listener has a SetDeadline method, as [net.TCPListener] does.
func (m *Mux) Listen() (net.Listener, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.closed || m.dead != nil:
		return nil, opError("listen", nil, m.addr, net.ErrClosed)
	case m.listener != nil:
		return nil, opError("listen", nil, m.addr, syscall.EADDRINUSE)
	case m.cfg.DialOnly:
		return nil, opError("listen", nil, m.addr, fmt.Errorf("%w: the mux is DialOnly", fabric.ErrInvalid))
	case m.givenUp:
		if err := m.ep.SetListening(true); err != nil {
			return nil, opError("listen", nil, m.addr, err)
		}
		m.givenUp = false
	}
	m.listener = &listener{m: m}
	m.listener.changed.L = &m.mu
	m.users++
	return m.listener, nil
}

func (l *listener) Addr() net.Addr { return l.m.addr }

func (l *listener) Accept() (net.Conn, error) {
	m := l.m
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.listener == l {
		if !l.deadline.IsZero() && !time.Now().Before(l.deadline) {
			return nil, opError("accept", nil, m.addr, os.ErrDeadlineExceeded)
		}
		if l.backlog.len() > 0 {
			c := l.backlog.pop()
			c.addr.Name, _ = m.av.Lookup(c.remote.peer) // it may have been inserted since
			m.users++
			return c, nil
		}
		l.changed.Wait()
	}
	return nil, opError("accept", nil, m.addr, net.ErrClosed)
}

// SetDeadline sets the time at which Accept fails with a timeout. Zero means never.
func (l *listener) SetDeadline(t time.Time) error {
	m := l.m
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.listener != l {
		return opError("set", nil, m.addr, net.ErrClosed)
	}
	l.setDeadline(t)
	return nil
}

func (l *listener) setDeadline(t time.Time) {
	if l.timer != nil {
		l.timer.Stop()
	}
	l.deadline = t
	if t.IsZero() {
		return
	}
	now := time.Now()
	left := max(t.Sub(now), 0)
	l.deadline = now.Add(left) // on the monotonic clock, as the timer is
	l.timer = time.AfterFunc(left, func() {
		l.m.mu.Lock()
		defer l.m.mu.Unlock()
		l.changed.Broadcast()
	})
}

func (l *listener) Close() error {
	m := l.m
	m.mu.Lock()
	if l.closed {
		m.mu.Unlock()
		return opError("close", nil, m.addr, net.ErrClosed)
	}
	l.closed = true
	if m.listener == l {
		m.stopListening()
		m.giveUpAddress()
	}
	m.unlockAndFlush()
	m.release()
	return nil
}

// giveUpAddress leaves the port open if the provider cannot close it. Dials are refused either way.
func (m *Mux) giveUpAddress() {
	if m.ownsPort {
		m.givenUp = m.ep.SetListening(false) == nil
	}
}

func (m *Mux) stopListening() {
	l := m.listener
	if l == nil {
		return
	}
	m.listener = nil
	l.setDeadline(time.Time{})
	for l.backlog.len() > 0 {
		c := l.backlog.pop()
		c.freePort()
		c.abort(net.ErrClosed)
	}
	l.changed.Broadcast()
}

// admit answers a dial.
func (m *Mux) admit(peer fabric.Peer, f frame) {
	l := m.listener
	if l == nil || l.backlog.len() >= m.cfg.Backlog {
		m.refuse(peer, f.id)
		return
	}
	c := m.newConn(m.remote(peer), f.id)
	c.accepted, c.window, c.credit = true, f.value, f.value
	name, _ := m.av.Lookup(peer) // zero if the peer is gone
	c.locate(name)
	c.owe(kindAccept)
	l.backlog.push(c)
	l.changed.Signal()
}

// refuse resets a connection that only the peer has.
func (m *Mux) refuse(peer fabric.Peer, id connID) {
	if r := m.remote(peer); r.resets < maxRefusals {
		c := m.newConn(r, id)
		c.turnedAway = m.givenUp
		c.abort(errRefused)
	}
}
