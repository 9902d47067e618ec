//go:build verbs && cgo

package verbs

import (
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// A stream is the sending half of a link's bytes. It has no credits: a receiver
// frees its buffers in every poll, whatever else it waits for, and until then
// the devices repeat the send.
type stream struct {
	ring     ring[send]
	unacked  int  // the engine's bytes in ring
	chunk    int  // the most bytes in a send
	blocked  bool // the engine waits for Writable
	question *wire.Control
	answer   *wire.Control // like question, it waits for room
}

// A send is a posted request of the stream.
type send struct {
	owned *chunk // nil if it is inline
	bytes int    // of the engine's, so 0 for a control
}

func (l *link) Send(pieces [][]byte) int {
	total := 0
	for _, piece := range pieces {
		total += len(piece)
	}
	sent := l.transmit(ibv.Send, pieces, total)
	l.stream.blocked = sent < total
	return sent
}

// transmit posts the leading bytes in one batch, and signals only its last request.
func (l *link) transmit(op ibv.Opcode, pieces [][]byte, total int) (sent int) {
	if !l.established || l.err != nil {
		return 0
	}
	p, s := l.port, &l.stream
	batch := p.sendBatch[:0]
	var at cursor
	for sent < total && s.ring.room() > 0 {
		n := min(total-sent, s.chunk)
		var owned *chunk
		if n > l.qp.Inline {
			owned = p.bounce.get()
		}
		var flags uint32
		var into chunk
		if owned != nil {
			into = owned.part(0, n)
		} else if l.qp.Inline >= min(n, wire.ControlSize) {
			// Without bounce buffers the stream still moves, in small steps.
			into, flags = p.stage.part(len(batch)*maxInline, min(n, l.qp.Inline)), ibv.Inline
			p.counts.inline++
		} else {
			if s.ring.len() == 0 {
				l.fail(p.bounce.shortage)
			}
			break
		}
		at.gather(into.buf, pieces)
		sent += len(into.buf)
		posted := send{owned: owned}
		if op == ibv.Send {
			posted.bytes = len(into.buf)
		}
		s.unacked += posted.bytes
		batch = append(batch, ibv.Request{
			ID: uint64(l.serial)<<serialShift | uint64(s.ring.push(posted)),
			Op: op, Flags: flags, Local: into.addr, Len: uint32(len(into.buf)), LKey: into.lkey,
		})
	}
	p.counts.sends += uint64(len(batch))
	if !l.post(l.qp, batch) {
		return 0
	}
	return sent
}

func (l *link) post(qp *ibv.QP, batch []ibv.Request) bool {
	if len(batch) == 0 {
		return true
	}
	batch[len(batch)-1].Flags |= ibv.Signaled
	l.lease.CQ().expected += len(batch)
	l.port.idlePolls = 0
	err := qp.Post(batch)
	if err != nil {
		l.fail(err)
	}
	return err == nil
}

// sendControls runs whenever room appears, so the stream cannot starve them.
func (l *link) sendControls() {
	for _, waiting := range [...]**wire.Control{&l.stream.answer, &l.stream.question} {
		if c := *waiting; c != nil && l.transmit(ibv.SendMarked, [][]byte{c.Append(nil)}, wire.ControlSize) > 0 {
			*waiting = nil
		}
	}
}

func (l *link) sent(seq uint32, status ibv.Status) {
	if status != ibv.Success {
		l.failWith("a send", status)
		return
	}
	if n, ok := l.stream.ring.before(seq); ok {
		l.retire(n + 1)
		l.sendControls()
		if l.stream.blocked {
			l.port.mark(l)
		}
	}
}

func (l *link) retire(n int) {
	l.lease.CQ().expected -= n
	for range n {
		s := l.stream.ring.pop()
		l.stream.unacked -= s.bytes
		l.port.bounce.put(s.owned)
	}
}

// Shutdown waits for the acknowledgements. After one, the bytes are in the peer's memory.
func (l *link) Shutdown() bool { return l.stream.ring.len() == 0 }

// Outstanding implements [engine.Tracker]. It knows what the peer's device has
// acknowledged, and not whether the peer's process lived to read that.
func (l *link) Outstanding() int { return l.stream.unacked }

func (l *link) received(c *ibv.Completion, buf []byte) {
	if c.Status() != ibv.Success {
		l.failWith("a receive", c.Status())
		return
	}
	l.establish() // Data may overtake the connection manager's last message.
	data := buf[:c.Len()]
	if !c.Marked() {
		if len(data) > 0 {
			l.conn.Receive(data)
		}
		return
	}
	var err error
	switch control, ok := wire.ParseControl(data); {
	case l.err != nil:
	case !ok:
		err = fmt.Errorf("%w: a malformed control message of %d bytes", fabric.ErrProtocol, len(data))
	case control.Answer:
		err = l.lane.answered(control)
	default:
		l.target.question = new(control)
		err = l.serve()
	}
	if err != nil {
		l.fail(err)
	}
}
