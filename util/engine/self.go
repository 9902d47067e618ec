package engine

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// An endpoint's link to itself is one connection whose output is its own input.
// It needs no handshake, and every protocol works on it unchanged.

const (
	selfPath   = "self"
	selfBuffer = 64 << 10
)

type selfPort struct {
	loop  *progress.Loop
	links []*selfLink
}

type selfLink struct {
	port       *selfPort
	conn       *Conn
	buf, spare []byte
}

func (l *link) loopBack() {
	ep := l.ep
	if l.err != nil || l.up {
		return
	}
	if ep.self == nil {
		ep.self = &Host{Log: ep.log, ep: ep, name: selfPath, traits: Traits{Batch: selfBuffer}, port: &selfPort{loop: l.loop}}
		l.loop.Add(ep.self.port)
	}
	c := ep.newConn(ep.self)
	wire, _ := ep.self.port.Dial(Target{}, c) // it cannot fail
	c.attach(wire)
	l.setup.reason = "the peer is this endpoint"
	l.establish(c, handshake.Newest, ep.nextTerms())
}

func (p *selfPort) Addresses() []fabric.Address { return nil }

func (p *selfPort) Dial(_ Target, c *Conn) (Link, error) {
	l := &selfLink{port: p, conn: c}
	p.links = append(p.links, l)
	return l, nil
}

func (p *selfPort) Poll(bool) (busy bool) {
	for _, l := range p.links {
		if data := l.buf; len(data) > 0 {
			l.buf, l.spare, busy = l.spare[:0], data, true
			l.conn.Receive(data)
			l.conn.Writable()
		}
	}
	return busy
}

func (p *selfPort) Arm() bool {
	for _, l := range p.links {
		if len(l.buf) > 0 {
			return false
		}
	}
	return true
}

func (p *selfPort) Close() error { return nil }

func (l *selfLink) Send(pieces [][]byte) int {
	before := len(l.buf)
	for _, b := range pieces {
		l.buf = append(l.buf, b[:min(len(b), selfBuffer-len(l.buf))]...)
	}
	l.port.loop.WakePoller()
	return len(l.buf) - before
}

func (l *selfLink) Outstanding() int { return len(l.buf) }
func (l *selfLink) Shutdown() bool   { return len(l.buf) == 0 }
func (l *selfLink) Close()           { l.port.links = without(l.port.links, l) }
func (l *selfLink) String() string   { return "in memory" }
