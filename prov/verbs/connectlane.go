//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// A lane is made at its first use. If either side has no room for it, the link goes on
// without, and the engine does in frames what the lane would have done.

const lanePause = time.Second // before another try

var (
	errNoLanes     = errors.New("an iWARP device has one queue pair for each connection")
	errLaneRefused = errors.New("the peer has no room for another queue pair; its log says why")
)

// mayHaveLanes reports whether large messages are reason enough to give the link lanes.
func (l *link) mayHaveLanes() bool {
	return !l.port.adapter.IWARP && (l.laneLease != nil || l.port.lanes < l.port.sizes.lanes)
}

// laneQP makes the queue pair of a lane or a target.
func (l *link) laneQP(inline int) (qp *ibv.QP, err error) {
	p := l.port
	if p.adapter.IWARP {
		return nil, errNoLanes
	}
	if l.laneLease == nil {
		lease := l.lease // With OwnCQ it has the room.
		if !p.cfg.OwnCQ {
			if lease, err = p.pool.Get(p.request(p.sizes.laneEntries())); err != nil {
				return nil, err
			}
		}
		l.laneLease, l.lane.ring, l.target.ring = lease, card.NewRing[slot](p.sizes.accesses), card.NewRing[uint32](p.sizes.accesses)
		p.lanes++
	}
	return l.createQP(l.laneLease, ibv.QPConfig{Sends: p.sizes.accesses, Inline: inline})
}

// noLane logs the first lane that cannot be made.
func (p *port) noLane(err error) {
	if !p.toldOfLane {
		p.toldOfLane = true
		p.host.Log.Warn("a link has no queue pair for remote access, and copies", "reason", err)
	}
}

// want asks the peer for a target, unless that is done or has failed just now.
func (n *lane) want() {
	l, p := n.link, n.link.port
	if n.qp != nil || n.broken || n.trouble != nil && p.host.Now() < n.retryAt {
		return
	}
	if n.qp, n.trouble = l.laneQP(maxInline); n.trouble != nil {
		n.giveUp(n.trouble)
		return
	}
	n.psn = rand.Uint32()
	l.stream.question = &wire.Control{Step: wire.Ask, Reads: uint8(min(p.adapter.MaxReadsOut, maxReads)), QP: n.qp.Number, PSN: n.psn}
	l.sendControls()
}

// giveUp has the moves that wait handed back at the end of a poll.
func (n *lane) giveUp(why error) {
	l, p := n.link, n.link.port
	l.destroyQP(&n.qp)
	n.trouble, n.retryAt = why, p.host.Now()+lanePause
	p.noLane(why)
	p.alert(l)
}

func (l *link) onControl(data []byte) error {
	n := &l.lane
	switch c, ok := wire.ParseControl(data); {
	case ok && c.Step == wire.Farewell:
		l.stream.acked = max(l.stream.acked, min(c.Board, l.stream.given))
		return errHungUp
	case l.err != nil:
	case !ok:
		return fmt.Errorf("%w: a malformed control message of %d bytes", fabric.ErrProtocol, len(data))
	case c.Step == wire.Ask:
		// The old target's completions would take the room of the new one's.
		l.target.question = new(c)
		if l.target.qp == nil {
			l.serve()
		} else {
			l.closeTarget()
			l.port.mark(l)
		}
	case n.qp == nil || n.ready:
		return fmt.Errorf("%w: an answer to no request for a lane", fabric.ErrProtocol)
	case c.Step == wire.Refuse:
		n.giveUp(errLaneRefused)
	default:
		err := l.pair(n.qp, ibv.Pairing{Remote: c.QP, SendPSN: n.psn, RecvPSN: c.PSN, ReadsOut: min(int(c.Reads), l.port.adapter.MaxReadsOut)})
		n.ready, n.board = err == nil, wire.Span{Addr: c.Board, Len: wire.Places * wire.PlaceSize, RKey: c.BoardKey}
		l.port.mark(l)
		return err
	}
	return nil
}
