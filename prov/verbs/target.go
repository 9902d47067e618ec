//go:build verbs && cgo

package verbs

import (
	"math/rand/v2"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// A target is the far end of the peer's lane. It sends nothing of its own.
type target struct {
	qp       *ibv.QP
	ring     card.Ring[uint32] // the offers whose windows it is closing
	question *wire.Control     // waits for admission
}

// serve answers the peer's latest request for a lane, once the peer is admitted.
func (l *link) serve() {
	asked := l.target.question
	if asked == nil || !l.admitted {
		return
	}
	l.target.question = nil
	l.closeTarget()
	answer, err := l.openTarget(asked)
	if err != nil {
		l.closeTarget()
		l.port.noLane(err)
		answer = &wire.Control{Step: wire.Refuse, Reads: 1}
	}
	l.stream.answer = answer
	l.sendControls()
}

func (l *link) openTarget(asked *wire.Control) (_ *wire.Control, err error) {
	p, t := l.port, &l.target
	if t.qp, err = l.laneQP(0); err != nil {
		return nil, err
	}
	if err := l.board.open(p.memory); err != nil {
		return nil, err
	}
	reads, psn := min(int(asked.Reads), p.adapter.MaxReadsIn, maxReads), rand.Uint32()
	board := l.board.span
	return &wire.Control{Step: wire.Answer, Reads: uint8(reads), QP: t.qp.Number, PSN: psn, Board: board.Addr, BoardKey: board.RKey},
		l.pair(t.qp, ibv.Pairing{
			Remote: asked.QP, RecvPSN: asked.PSN, SendPSN: psn, ReadsIn: reads,
			Access: ibv.RemoteRead | ibv.RemoteWrite | when(p.adapter.Atomics, ibv.RemoteAtomic),
		})
}

func (l *link) closeTarget() {
	l.destroyQP(&l.target.qp)
	for l.target.ring.Len() > 0 {
		l.windowClosed(false)
	}
}
