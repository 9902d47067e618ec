//go:build verbs && cgo

package verbs

import (
	"time"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// An iWARP device does not say what its peer has, so a sender learns that by a probe. One that
// comes after the link has closed would be too late, and the sender would report a loss.

// farewellLimit bounds the wait for the peer's device. Its process is not needed.
const farewellLimit = time.Second

// sayFarewell tells the peer how much has come, and reports whether the queue pair is to stay
// until that has arrived.
func (l *link) sayFarewell() bool {
	if l.inbox.bytes == 0 || l.err != nil {
		return false
	}
	stage := l.port.stage[0]
	wire.Header{Flags: wire.IsControl}.Put(stage.Buf)
	farewell := wire.Control{Step: wire.Farewell, Reads: 1, Board: l.inbox.bytes}.Append(stage.Buf[:wire.HeaderSize])
	send := ibv.Request{ID: l.requestID(ofFarewell, 0), Op: ibv.Send, Flags: ibv.Inline, Local: stage.Addr, Len: uint32(len(farewell)), LKey: uint32(stage.Key)}
	if l.qp.Post([]ibv.Request{send}) != nil || l.readBeacon(ofFarewell) != nil {
		return false
	}
	l.timer.Reset(farewellLimit)
	l.leaving = true
	l.port.leaving++
	return true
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
