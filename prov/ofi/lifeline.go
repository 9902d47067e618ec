//go:build ofi && cgo

package ofi

import (
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A lifeline is a link's TCP connection. libfabric cannot tell a dead peer from a stopped one,
// but a kernel closes the connections of the first, and answers for the second.
type lifeline struct {
	link    *link
	tcp     engine.Link
	notes   wire.Notes
	unsent  []byte
	spoke   bool // the peer has sent something
	foreign bool // and that was not a hello, but the refusal of an engine
	shut    bool
	cause   error // of its end
}

// maxUnsent is twice what an honest peer can leave unread.
const maxUnsent = 2 * (windowBytes + wire.MaxPacket)

// send goes on after the end of the input, since a peer that is leaving still waits for a last pong.
func (f *lifeline) send(kind wire.NoteKind, body []byte) {
	if f.shut {
		return
	}
	blocked := len(f.unsent) > 0
	if f.unsent = wire.AppendNote(f.unsent, kind, body); len(f.unsent) > maxUnsent {
		f.shut = true
		f.link.violate("it keeps asking, and reads no answers")
	} else if !blocked {
		f.Writable()
	}
}

func (f *lifeline) Writable() {
	if len(f.unsent) > 0 {
		pieces := append(f.link.port.pieces[:0], f.unsent)
		f.unsent = f.unsent[:copy(f.unsent, f.unsent[f.tcp.Send(pieces):])]
	}
}

// arrived reports whether the peer's kernel has all that was sent.
func (f *lifeline) arrived() bool {
	return len(f.unsent) == 0 && f.cause == nil && f.tcp.(engine.Tracker).Outstanding() == 0
}

// Up tells the engine at once: from now on, the peer is at worst slow.
func (f *lifeline) Up() {
	f.link.sayHello()
	f.link.conn.Up()
}

func (f *lifeline) Receive(data []byte) {
	l, p := f.link, f.link.port
	if !f.spoke {
		f.spoke, f.foreign = true, wire.NoteKind(data[0]) != wire.Greeting
	}
	if l.ended || l.err != nil {
		return
	}
	if f.foreign {
		l.conn.Receive(data)
		return
	}
	p.polling = true
	if err := f.notes.Read(data, l.heed); err != nil {
		l.fail(err)
	}
	p.expect()
	p.Poll(true)
}

func (l *link) heed(kind wire.NoteKind, body []byte) error {
	h, isPacket := wire.ParseHeader(body)
	switch {
	case (kind == wire.Greeting) != (l.peer == nil):
		return fmt.Errorf("%w: a hello out of turn", fabric.ErrProtocol)
	case kind == wire.Greeting:
		return l.greet(body)
	case kind == wire.Bell:
	case kind == wire.Ping:
		l.port.Poll(true)
		l.port.polling = true
		l.pong()
	case kind == wire.Pong && isPacket:
		l.acknowledged(h.Ack)
		l.ponged()
	case kind == wire.Packet && isPacket && len(body) <= l.port.packet:
		l.receive(h, body)
	default:
		return fmt.Errorf("%w: a note of the unknown kind %#x, or a malformed one", fabric.ErrProtocol, byte(kind))
	}
	return nil
}

func (l *link) pong() {
	if l.peer != nil {
		body := l.port.scratch[:wire.HeaderSize]
		l.header(wire.Ack).Put(body)
		l.lifeline.send(wire.Pong, body)
	}
}

// Down waits for the packets that the peer had sent, which the end of the lifeline may have passed.
func (f *lifeline) Down(cause error) {
	l := f.link
	if l.dialed && !f.spoke && errors.Is(cause, io.EOF) || f.foreign {
		cause = fmt.Errorf("%w: what listens there does not use the transport ofi", syscall.ECONNREFUSED)
	}
	if f.cause = cause; l.peer == nil {
		l.fail(cause)
	} else if !l.ended {
		l.awaitSilence()
	}
}
