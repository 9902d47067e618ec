package engine

import (
	"github.com/weft-fabric/weft/fabric"
)

// An endpoint's link to itself is one connection whose output is its own input.
// It needs no handshake, and every protocol works on it unchanged.

const (
	selfPath   = "self"
	loopBuffer = 64 << 10
)

type loopPort struct {
	w     *worker
	links []*loopLink
}

type loopLink struct {
	port       *loopPort
	conn       *Conn
	buf, spare []byte
}

func (l *link) loopBack() {
	ep := l.ep
	if l.err != nil || l.up {
		return
	}
	if ep.self == nil {
		ep.self = &Host{Log: ep.log, ep: ep, name: selfPath, traits: Traits{Batch: loopBuffer}, port: &loopPort{w: l.w}}
		l.w.ports = append(l.w.ports, ep.self.port)
	}
	c := ep.newConn(ep.self)
	wire, _ := ep.self.port.Dial(Target{}, c) // it cannot fail
	c.attach(wire)
	l.setup.reason = "the peer is this endpoint"
	l.establish(c, ep.nextTerms())
}

func (p *loopPort) Addresses() []fabric.Address { return nil }

func (p *loopPort) Dial(_ Target, c *Conn) (Link, error) {
	l := &loopLink{port: p, conn: c}
	p.links = append(p.links, l)
	return l, nil
}

func (p *loopPort) Poll(bool) (busy bool) {
	for _, l := range p.links {
		if data := l.buf; len(data) > 0 {
			l.buf, l.spare, busy = l.spare[:0], data, true
			l.conn.Receive(data)
			l.conn.Writable()
		}
	}
	return busy
}

func (p *loopPort) Arm() bool {
	for _, l := range p.links {
		if len(l.buf) > 0 {
			return false
		}
	}
	return true
}

func (p *loopPort) Close() error { return nil }

func (l *loopLink) Send(pieces [][]byte) int {
	before := len(l.buf)
	for _, b := range pieces {
		l.buf = append(l.buf, b[:min(len(b), loopBuffer-len(l.buf))]...)
	}
	l.port.w.poke()
	return len(l.buf) - before
}

func (l *loopLink) Shutdown() bool { return true }
func (l *loopLink) Close()         { l.port.links = without(l.port.links, l) }
func (l *loopLink) String() string { return "in memory" }
