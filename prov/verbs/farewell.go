//go:build verbs && cgo

package verbs

import (
	"slices"
	"time"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// A sender learns what has arrived from acknowledgements or, on iWARP, by a probe. A queue pair that
// is destroyed at once may give neither for its last messages, and the sender would report a loss.

// farewellLimit bounds the wait for the peer's device. Its process is not needed.
const farewellLimit = time.Second

// sayFarewell tells the peer how much has come, and reports whether the queue pair is to stay
// until that has arrived.
func (l *link) sayFarewell() bool {
	if l.inbox.bytes == 0 || l.err != nil || !l.hasRoomForFarewell() {
		return false
	}
	stage := l.port.stage[0]
	wire.Header{Flags: wire.IsControl}.Put(stage.Buf)
	farewell := wire.Control{Step: wire.Farewell, Reads: 1, Board: l.inbox.bytes}.Append(stage.Buf[:wire.HeaderSize])
	send := ibv.Request{ID: l.requestID(ofFarewell, 0), Op: ibv.Send, Flags: ibv.Inline, Local: stage.Addr, Len: uint32(len(farewell)), LKey: uint32(stage.Key)}
	iWARP := l.port.adapter.IWARP // whose sends end when TCP has them
	if !iWARP {
		send.Flags |= ibv.Signaled
	}
	if len(farewell) > l.qp.Inline || l.qp.Post([]ibv.Request{send}) != nil || iWARP && l.readBeacon(ofFarewell) != nil {
		return false
	}
	l.timer.Reset(farewellLimit)
	l.leaving = true
	l.port.leaving++
	return true
}

// hasRoomForFarewell is always true on iWARP, which keeps some. The queue pair must be opening no window.
func (l *link) hasRoomForFarewell() bool {
	s := &l.stream
	return l.port.adapter.IWARP || l.admitted && s.credits.count > 0 && (s.ring.Room() > 0 || !s.probe.flying) &&
		!slices.ContainsFunc(l.offers.all, func(o offer) bool { return o.opening })
}

// awaitFarewells is for a port that is closing, and so gets no more polls.
func (p *port) awaitFarewells() {
	for end := time.Now().Add(farewellLimit); p.leaving > 0 && time.Now().Before(end); sys.Yield() {
		p.polling = true
		p.readManager()
		for _, q := range p.queues {
			p.reap(q, true)
		}
	}
}
