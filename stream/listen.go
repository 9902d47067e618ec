package stream

import (
	"net"
	"sync"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
)

// maxRefusals bounds the resets that wait for room, for a peer that dials and never reads.
const maxRefusals = 1 << 14

type listener struct {
	m       *Mux
	backlog fifo[*Conn]
	changed sync.Cond // Accept may wait for long, and so does not drive progress
	closed  bool
}

// Listen returns the mux's listener, whose connections are of type [*Conn]. A
// mux has one at a time, and refuses dials while it has none.
func (m *Mux) Listen() (net.Listener, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.closed || m.dead != nil:
		return nil, opError("listen", nil, m.addr, net.ErrClosed)
	case m.listener != nil:
		return nil, opError("listen", nil, m.addr, syscall.EADDRINUSE)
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
		if l.backlog.len() > 0 {
			c := l.backlog.pop()
			name, _ := m.av.Lookup(c.remote.peer) // zero if the peer is gone
			c.addr = Addr{Name: name, Peer: c.remote.peer}
			m.users++
			return c, nil
		}
		l.changed.Wait()
	}
	return nil, opError("accept", nil, m.addr, net.ErrClosed)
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
	}
	m.mu.Unlock()
	m.release()
	return nil
}

func (m *Mux) stopListening() {
	l := m.listener
	if l == nil {
		return
	}
	m.listener = nil
	for l.backlog.len() > 0 {
		l.backlog.pop().abort(net.ErrClosed)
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
	c.owe(kindAccept)
	l.backlog.push(c)
	l.changed.Signal()
}

// refuse resets a connection that only the peer has.
func (m *Mux) refuse(peer fabric.Peer, id connID) {
	if r := m.remote(peer); r.resets < maxRefusals {
		m.newConn(r, id).abort(errRefused)
	}
}
