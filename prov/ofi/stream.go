//go:build ofi && cgo

package ofi

import (
	"slices"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/reorder"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
)

// A link's stream is cut into numbered packets, which the receiver puts in order. The sender keeps
// each until it is acknowledged. That bounds what libfabric has to store, and lets a packet be
// sent again, or over the lifeline.

const (
	// The most that is unacknowledged, but for one more packet's bytes.
	windowPackets = 128
	windowBytes   = 512 << 10
	// strangerPackets bounds the early ones of a link that is not admitted.
	strangerPackets = 2

	// A packet is acknowledged at once, so that its sender has no doubt if this process exits.
	// But after busyAfter messages, that waits for a send to ride on, or for the watch's next look.
	busyAfter = 16
)

type outbox struct {
	ring     card.Ring[*op] // the unacknowledged packets
	bytes    int            // of those
	queue    queue
	controls []wire.Control // that wait for the window, ahead of the engine's bytes
	blocked  bool           // the engine waits for Writable
	asks     bool           // for an acknowledgement, at the end of the poll

	// Counts of the engine's bytes.
	given, left, acked, carried uint64
	// Numbers of packets: the first that has not left, is not on the lifeline, and has not been asked about.
	leaving, carrying, asked uint32
}

type inbox struct {
	reorder.Buffer
	told   uint32 // Next, in the last header
	bytes  int    // since then
	wanted bool   // the peer has asked for an acknowledgement
	run    int    // see busyAfter
}

func (o *outbox) hasRoom() bool { return o.ring.Room() > 0 && o.bytes < windowBytes }

func (l *link) header(kind wire.Kind) wire.Header {
	return wire.Header{Token: l.theirs.Token, Seq: l.out.ring.Tail, Ack: l.in.Next, Kind: kind}
}

// newPacket queues a packet with room for up to n bytes, and returns that room. With no memory it returns nil.
func (l *link) newPacket(kind wire.Kind, n int) (*op, []byte) {
	p := l.port
	size := min(wire.HeaderSize+n, p.packet, l.theirs.Packet)
	c := p.chunkFor(size)
	if c == nil {
		if c = p.small.Get(); c == nil && l.out.ring.Len() == 0 { // or else an acknowledgement will free one
			l.fail(p.small.Shortage)
		}
	}
	if c == nil {
		return nil, nil
	}
	o := p.newOp(fi.Send, l, c, min(size, len(c.Buf)))
	l.header(kind).Put(c.Buf)
	l.in.told, l.in.bytes, l.in.wanted = l.in.Next, 0, false
	l.out.queue.push(o)
	p.counts.sends++
	return o, o.bytes()[wire.HeaderSize:]
}

func (l *link) keep(o *op) {
	o.kept, o.end = true, l.out.given
	l.out.ring.Push(o)
	l.out.bytes += len(o.bytes())
	l.watchSoon()
}

func (l *link) Send(pieces [][]byte) (sent int) {
	out, total := &l.out, card.Length(pieces)
	if l.port.window.news.Load() { // a peer must hear of a closed region before what follows its closing
		l.port.spreadNews()
	}
	if l.peer != nil && l.packControls() && l.mover.unsettled == 0 {
		for at := (card.Cursor{}); sent < total && out.hasRoom(); {
			o, room := l.newPacket(wire.Bytes, total-sent)
			if o == nil {
				break
			}
			at.Gather(room, pieces)
			sent, out.given = sent+len(room), out.given+uint64(len(room))
			l.keep(o)
		}
	}
	out.blocked = sent < total
	l.post(&out.queue, l.peer)
	return sent
}

// maxControls is twice what an honest peer can have this side queue.
const maxControls = 2 * (3*wire.Slots + maxLasting)

// control queues c, to be sent at the end of the poll or of the present call.
func (l *link) control(c wire.Control) {
	if len(l.out.controls) == maxControls {
		l.violate("it keeps asking, and acknowledges no answers")
		return
	}
	if l.out.controls = append(l.out.controls, c); l.port.polling {
		l.port.mark(l)
	}
}

// packControls reports whether none is left waiting.
func (l *link) packControls() bool {
	out := &l.out
	for len(out.controls) > 0 && out.hasRoom() {
		body, n := l.port.scratch[:0], 0
		for ; n < len(out.controls) && wire.HeaderSize+len(body)+out.controls[n].Size() <= wire.MinPacket; n++ {
			body = out.controls[n].Append(body)
		}
		o, room := l.newPacket(wire.Controls, len(body))
		if o == nil {
			break
		}
		copy(room, body)
		l.keep(o)
		out.controls = slices.Delete(out.controls, 0, n)
	}
	return len(out.controls) == 0
}

func (l *link) advanceStream() {
	out := &l.out
	if l.peer == nil {
		return
	}
	if l.packControls() && out.blocked && out.hasRoom() && l.mover.unsettled == 0 {
		out.blocked = false
		l.conn.Writable()
	}
	if out.asks {
		out.asks = false
		l.sendBare(wire.WantAck)
	} else if l.in.ackDue() {
		l.sendBare(wire.Ack)
	}
	l.post(&out.queue, l.peer)
}

func (in *inbox) ackDue() bool {
	owed := in.Next - in.told
	return in.wanted || owed > 0 && (in.run < busyAfter || owed >= windowPackets/4 || in.bytes >= windowBytes/4)
}

// sendBare sends a header alone, but not to a stranger, nor if libfabric is refusing so many. The peer's watch then asks.
func (l *link) sendBare(kind wire.Kind) {
	if l.admitted && len(l.out.queue) < 2*windowPackets {
		l.port.counts.acks++
		l.newPacket(kind, 0)
		l.post(&l.out.queue, l.peer)
	}
}

// sent takes a send's completion. One that has failed is left to the watch.
func (l *link) sent(o *op, ok bool) {
	kept := o.kept
	o.left = o.left || ok
	if l.port.freeIfIdle(o); kept {
		l.release()
	}
}

// release tells the engine of the bytes that have left.
func (l *link) release() {
	out, before := &l.out, l.out.left
	if _, unacknowledged := out.ring.Before(out.leaving); !unacknowledged && out.leaving != out.ring.Tail {
		out.leaving, out.left = out.ring.Head, out.acked
	}
	for ; out.leaving != out.ring.Tail && out.ring.At(out.leaving).left; out.leaving++ {
		out.left = out.ring.At(out.leaving).end
	}
	if out.left > before && !l.ended {
		l.conn.Released()
	}
}

// Held implements [engine.Holder].
func (l *link) Held() int { return int(l.out.given - l.out.left) }

// acknowledged ignores a count that is out of date, or too high.
func (l *link) acknowledged(count uint32) {
	out := &l.out
	if _, ok := out.ring.Before(count - 1); !ok {
		return
	}
	for out.ring.Head != count {
		out.acked = out.ring.At(out.ring.Head).end
		l.dropOldest()
	}
	if l.release(); out.blocked || len(out.controls) > 0 {
		l.port.mark(l)
	}
}

func (l *link) dropOldest() {
	o := l.out.ring.Pop()
	o.kept = false
	l.out.bytes -= len(o.bytes())
	l.port.freeIfIdle(o)
}

func (l *link) receive(h wire.Header, packet []byte) {
	in, p := &l.in, l.port
	if l.ended || l.err != nil {
		return
	}
	l.acknowledged(h.Ack)
	switch h.Kind {
	case wire.Ack:
		return
	case wire.WantAck:
		in.wanted = true
	default:
		window, limit := uint32(windowPackets), windowBytes+p.packet
		if len(packet) < min(p.packet, l.theirs.Packet) { // a full one is a part of something longer
			in.run++
		}
		if !l.admitted {
			window, limit = strangerPackets, strangerPackets*wire.MinPacket
		}
		if h.Seq != in.Next {
			p.counts.early++
		}
		in.Add(h.Seq, packet, window, limit)
		l.watchSoon()
	}
	if in.ackDue() {
		p.mark(l)
	}
}

func (l *link) deliver(packet []byte) {
	h, _ := wire.ParseHeader(packet) // its header was checked on arrival
	body := packet[wire.HeaderSize:]
	l.in.bytes += len(packet)
	if h.Kind == wire.Bytes && len(body) > 0 && l.err == nil {
		l.conn.Receive(body)
	}
	for h.Kind == wire.Controls && len(body) > 0 && l.err == nil {
		c, ok := wire.ParseControl(body)
		if !ok || !l.admitted {
			l.violate("a malformed control, or one before admission")
			return
		}
		body = body[c.Size():]
		l.obey(&c)
	}
}

func (l *link) obey(c *wire.Control) {
	switch c.Step {
	case wire.Ask:
		l.onAsk(c)
	case wire.Finish:
		l.onFinish(c)
	case wire.Forget:
		delete(l.mover.lasting, c.ID)
	case wire.Window:
		l.onWindow(c.Name)
	default:
		l.onAnswer(c)
	}
}

func (l *link) closeOutbox() {
	for l.out.ring.Len() > 0 {
		l.dropOldest()
	}
	for _, o := range l.out.queue {
		o.queued = false
		l.port.freeIfIdle(o)
	}
	l.out.queue = nil
}
