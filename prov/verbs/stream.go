//go:build verbs && cgo

package verbs

import (
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// A stream is the sending half of a link's bytes.
type stream struct {
	ring     card.Ring[send]
	credits  credits
	large    int  // the most bytes in a send to a large buffer
	quiet    int  // the last requests in ring, which are not signalled
	buffered int  // those that have a chunk
	blocked  bool // the engine waits for Writable

	given, acked uint64 // counts of the engine's bytes
	probe        probeState
	mayProbe     bool

	// These wait for room and credit.
	flags            wire.Flags
	question, answer *wire.Control
	recalled         bool
}

// A send is a posted request of the stream.
type send struct {
	owned *card.Chunk // nil if it is inline
	end   uint64      // given, after it
	place uint16      // of the offer whose last window it opens, from 1
}

// smallSends is the most small chunks that sends take, beyond one for each link.
const smallSends = 256

// waits reports whether the stream has a use for room or credit.
func (s *stream) waits() bool {
	return s.blocked || s.flags != 0 || s.question != nil || s.answer != nil || s.recalled
}

func (l *link) Send(pieces [][]byte) int {
	total, sent := card.Length(pieces), 0
	if l.sendControls() && l.openWindows() {
		sent = l.transmit(0, pieces, total)
	}
	l.stream.blocked = sent < total
	return sent
}

// canSend reports whether there is room and credit for one more send.
func (l *link) canSend() bool {
	s := &l.stream
	usable := s.credits.count - l.port.sizes.farewells
	return l.established && l.err == nil && s.ring.Room() > 0 && usable+min(l.inbox.owed.count, 1) > 1 && usable > 0
}

// transmit posts the leading bytes in one batch. With none it posts one empty send.
func (l *link) transmit(kind wire.Flags, pieces [][]byte, total int) (sent int) {
	p, s := l.port, &l.stream
	batch, owns := p.sendBatch[:0], false
	var at card.Cursor
	for (sent < total || len(batch) == 0) && l.canSend() {
		fits := smallChunk
		if s.credits.large&1 != 0 {
			fits = s.large
		}
		left := wire.HeaderSize + total - sent
		into, owned := l.sendBuffer(min(left, fits), len(batch))
		if len(into.Buf) == 0 {
			break
		}
		s.credits.pop(1)
		grant := min(l.inbox.owed.count, wire.MaxCredits)
		hungry := total > 0 && (s.credits.count <= 1+p.sizes.farewells || fits < min(left, s.large))
		wire.Header{Flags: kind | s.flags | when(hungry, wire.Hungry), Credits: uint8(grant), Large: uint16(l.inbox.owed.pop(grant))}.Put(into.Buf)
		s.flags = 0
		payload := into.Buf[wire.HeaderSize:]
		at.Gather(payload, pieces)
		if sent += len(payload); kind == 0 {
			s.given += uint64(len(payload))
		}
		r := ibv.Request{ID: l.requestID(ofStream, s.ring.Push(send{owned: owned, end: s.given})), Op: ibv.Send, Local: into.Addr, Len: uint32(len(into.Buf)), LKey: uint32(into.Key)}
		if owns = owns || owned != nil; owned == nil {
			r.Flags = ibv.Inline
			p.counts.inline++
		} else if p.adapter.IWARP {
			r.Flags = ibv.Signaled // Otherwise siw lends the pages to TCP, for longer than any completion tells.
		}
		batch = append(batch, r)
	}
	if sent < total && s.credits.count <= 1+p.sizes.farewells {
		p.counts.stalls++
	}
	if len(batch) == 0 {
		return 0
	}
	// A completion is needed to free chunks and room. To learn the rest, there is the probe.
	if s.quiet += len(batch); owns || 2*s.quiet >= s.ring.Depth || s.ring.Room() == 0 || !s.mayProbe {
		batch[len(batch)-1].Flags |= ibv.Signaled
		s.quiet = 0
		p.counts.signals++
	}
	p.counts.sends += uint64(len(batch))
	if l.post(l.qp, batch); p.adapter.IWARP {
		l.confirm() // It cannot wait until somebody asks: a broken connection tells nothing.
	}
	return sent
}

// sendBuffer returns memory for a send of up to n bytes, or none if it is better to wait.
func (l *link) sendBuffer(n, inBatch int) (into card.Chunk, owned *card.Chunk) {
	p, s := l.port, &l.stream
	if n > l.qp.Inline {
		if n > smallChunk {
			owned = p.outgoing.Get()
		}
		// A link that has no chunk in flight gets one, so that silent peers hold up no other.
		if owned == nil && (s.buffered == 0 || p.smallOut < smallSends && (n <= smallChunk || p.outgoing.Total == 0)) {
			if owned = p.small.Get(); owned != nil {
				p.smallOut++
			}
		}
		if owned != nil {
			s.buffered++
			return owned.Part(0, min(n, len(owned.Buf))), owned
		}
		if s.buffered > 0 {
			return card.Chunk{}, nil
		}
		// Without bounce buffers the stream still moves, in small steps.
		if n = l.qp.Inline; n < wire.HeaderSize+wire.ControlSize {
			l.fail(p.small.Shortage)
			return card.Chunk{}, nil
		}
	}
	const each = smallChunk / maxInline
	return p.stage[inBatch/each].Part(inBatch%each*maxInline, n), nil
}

func (l *link) post(qp *ibv.QP, batch []ibv.Request) {
	l.port.pace.Expect()
	if err := qp.Post(batch); err != nil {
		l.fail(err)
	}
}

// sendControls reports whether none is left waiting. They go ahead of the engine's bytes.
func (l *link) sendControls() bool {
	for _, waiting := range [...]**wire.Control{&l.stream.question, &l.stream.answer} {
		if c := *waiting; c != nil {
			if l.transmit(wire.IsControl, [][]byte{c.Append(nil)}, wire.ControlSize) == 0 {
				return false
			}
			*waiting = nil
		}
	}
	return true
}

// advanceStream sends what has waited for room or credit. Flags and credits ride on that
// if they can.
func (l *link) advanceStream() {
	s := &l.stream
	if l.sendControls() && l.openWindows() && s.blocked && l.canSend() {
		s.blocked = false
		l.conn.Writable()
	}
	for l.canSend() {
		if s.recalled = s.recalled && s.credits.large != 0; s.flags == 0 && !s.recalled && !l.inbox.grantDue() {
			break
		}
		before := s.ring.Tail
		if l.transmit(0, nil, 0); s.ring.Tail == before {
			break
		}
	}
}

func (l *link) sent(seq uint32, c *ibv.Completion) {
	s := &l.stream
	ahead, ok := s.ring.Before(seq)
	switch {
	case !ok || s.probe.flushed:
	case c.Status() != ibv.Success:
		l.flushed(ahead, "a send", c)
	default:
		l.retire(ahead+1, !l.port.adapter.IWARP) // whose sends end when TCP has them
		if s.waits() || l.inbox.grantDue() || len(l.offers.closed) > 0 {
			l.port.mark(l)
		}
	}
}

// retire frees the oldest n requests, which have succeeded.
func (l *link) retire(n int, acked bool) {
	s := &l.stream
	for range n {
		done := l.popSend()
		if acked && done.end > s.acked {
			s.acked, l.heard = done.end, true
		}
		if done.place > 0 {
			l.windowsOpened(uint32(done.place - 1))
		}
	}
	s.quiet = min(s.quiet, s.ring.Len())
}

func (l *link) popSend() send {
	done := l.stream.ring.Pop()
	if c := done.owned; c != nil {
		l.stream.buffered--
		if c.Release(); c.Home == &l.port.small {
			l.port.smallOut--
		}
	}
	return done
}

// Shutdown waits for the acknowledgements. After one, the bytes are in the peer's memory.
func (l *link) Shutdown() bool { return l.Outstanding() == 0 }

// Outstanding implements [engine.Tracker]. It knows what the peer's device has
// acknowledged, and not whether the peer's process lived to read that.
func (l *link) Outstanding() int {
	l.confirm()
	return int(l.stream.given - l.stream.acked)
}
