//go:build verbs && cgo

package verbs

import (
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
)

// This file tells a silent peer from a slow one. Only its device or its kernel
// is asked, so a process that is stopped still counts as alive.

// ticks is the number of checks in one peer timeout. Silence is counted in them
// and not in time, because this process may be the one that was stopped.
const ticks = 8

// lostAfter is the number of silent ticks that lose a peer. An outage may have begun as
// late as the probe of the first, and the device repeats a probe only every few ticks.
const lostAfter = 1 + ticks + 3

func (p *port) tickPeriod() time.Duration {
	return max(p.host.Domain.PeerTimeout/ticks, time.Millisecond)
}

func (p *port) tick() {
	p.polling = true
	p.readManager()
	p.Poll(true)
	for l := range p.links {
		// The engine bounds the wait for a dial's first answer, and for a caller's handshake.
		if l.err == nil && !l.ended && l.announced && (l.dialed || l.admitted) {
			l.checkPulse()
		}
	}
	p.Poll(true)
	p.polling = false
	if len(p.links) > 0 {
		p.ticker.Reset(p.tickPeriod())
	}
}

func (l *link) checkPulse() {
	if l.heard {
		l.heard, l.silence = false, 0
		return
	}
	if l.silence++; l.silence >= lostAfter {
		l.fail(l.silenceError())
		return
	}
	l.port.counts.probes++
	if !l.established || !l.stream.mayProbe {
		l.knock()
	} else if err := l.postProbe(); err != nil {
		l.fail(err)
	}
}

func (l *link) silenceError() error {
	return fmt.Errorf("%w: its device stopped answering (the peer timeout is %v)%s",
		syscall.ETIMEDOUT, l.port.host.Domain.PeerTimeout, l.port.portTrouble())
}

// knock asks the peer's kernel for the datagram service on port 0. There can be
// none, so the kernel says no by itself, and that shows that it is there.
func (l *link) knock() {
	if l.port.adapter.IWARP {
		// It has no datagrams. But siw makes its TCP connection within the request.
		if l.requested && l.port.pace.Software {
			l.heard = true
			l.announce()
		}
	} else if l.knocker == (ibv.ID{}) {
		// A knock that cannot be made is one that gets no answer.
		l.knocker, _ = l.startID(true, netip.AddrPortFrom(l.remote.Addr(), 0), l.onKnockEvent)
	}
}

func (l *link) onKnockEvent(e ibv.CMEvent) {
	switch {
	case e.Step == ibv.AddrResolved && l.knocker.ResolveRoute(l.port.host.Domain.ConnectTimeout) == nil:
		return
	case e.Step == ibv.RouteResolved && l.knocker.Connect(0, nil) == nil:
		return
	case e.Step == ibv.Unreachable && e.Status > 0 && l.err == nil:
		// A kernel accepts TCP connections for a process that is not running.
		// The same goes here: the link is up, and takes no bytes yet.
		l.heard = true
		l.announce()
	}
	l.port.dropID(&l.knocker)
}
