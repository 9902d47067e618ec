//go:build verbs && cgo

package verbs

import (
	"math/rand/v2"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// A target is the far end of the peer's lane. It sends nothing of its own.
type target struct {
	qp       *ibv.QP
	question *wire.Control // waits for admission
}

// serve answers the peer's latest request for a lane, once the peer is admitted.
func (l *link) serve() (err error) {
	p, t := l.port, &l.target
	asked := t.question
	if asked == nil || !l.admitted {
		return nil
	}
	p.note(t.qp.Destroy())
	*t = target{}
	cq := l.lease.CQ().cq
	if t.qp, err = p.memory.ctx.CreateQP(ibv.QPConfig{Sends: cq, Receives: cq, Depth: 1}); err != nil {
		return explainShortage(err)
	}
	reads, psn := min(int(asked.Reads), p.adapter.MaxReadsIn, maxReads), rand.Uint32()
	err = l.pair(t.qp, ibv.Pairing{
		Remote: asked.QP, RecvPSN: asked.PSN, SendPSN: psn, ReadsIn: reads,
		Access: ibv.RemoteRead | ibv.RemoteWrite | when(p.adapter.Atomics, ibv.RemoteAtomic),
	})
	if err != nil {
		return err
	}
	beacon, hasBoard := p.beacon, l.board.memory != nil
	if hasBoard {
		beacon = spanOf(l.board.entry, l.board.memory)
	}
	l.stream.answer = &wire.Control{
		Answer: true, Board: hasBoard, Reads: uint8(reads), QP: t.qp.Number, PSN: psn, Beacon: beacon.Addr, BeaconKey: beacon.RKey,
	}
	l.sendControls()
	return nil
}

// cannotRegister logs the first buffer that has to be copied.
func (p *port) cannotRegister(err error) {
	if !p.copied {
		p.copied = true
		p.host.Log.Warn("a buffer cannot be registered, and is copied", "reason", err)
	}
}
