package engine

import (
	"fmt"
	"io"
	"slices"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A simWire is one end of a connection. One with no port is driven by a test.
type simWire struct {
	net    *simNet
	port   *simPort
	conn   *Conn // nil until it is accepted
	peer   *simWire
	target string // until the dial has been answered

	flight, arrived []byte // toward this end
	ending, err     error  // what follows those bytes, and the same once it is here

	given, landed, read int // counts the bytes toward this end

	stalled time.Duration // until when nothing moves toward this end

	connected, down, blocked, shut, closed bool
	watched, watchedRoom, watchedMoves     bool

	offers map[uint64][][]byte
	pulled map[uint64]bool // among those
	moves  []*Transfer
	ripe   int // moves that the next poll ends
}

func (n *simNet) newWire(p *simPort) *simWire {
	w := &simWire{net: n, port: p}
	if n.events++; p != nil {
		p.wires = append(p.wires, w)
	}
	n.wires = append(n.wires, w)
	return w
}

func (w *simWire) link() Link {
	switch n := w.net; {
	case n.direct && n.framer:
		return directFramer{directWire{w}}
	case n.direct:
		return directWire{w}
	case n.framer:
		return framerWire{w}
	}
	return w
}

func (w *simWire) join(p *simPort) {
	w.peer = w.net.newWire(p)
	w.peer.peer, w.connected, w.target = w, true, ""
}

// step lets the medium do its next piece of work for this end.
func (w *simWire) step(hurry bool) {
	n := w.net
	switch {
	case w.closed || n.now < w.stalled:
		return
	case w.target != "" && n.ports[w.target] != nil:
		w.join(n.ports[w.target])
	case w.target != "":
		w.target, w.err = "", syscall.ECONNREFUSED
	case w.ripe < len(w.moves) && !n.halted && (len(w.flight) == 0 || n.oneIn(2)):
		w.ripe++
	case len(w.flight) > 0:
		k := len(w.flight)
		if !hurry {
			k = n.some(k)
		}
		w.arrived, w.flight = append(w.arrived, w.flight[:k]...), w.flight[k:]
		w.landed += k
	case w.ending != nil && w.err == nil:
		w.err = w.ending
	default:
		return
	}
	n.events++
}

// stall delays what comes to this end, for much less than any timeout.
func (w *simWire) stall() {
	w.stalled = w.net.now + time.Duration(w.net.rng.IntN(pick(w.net, 300, 3000)))*time.Microsecond
}

// cut loses what is in flight. Each end learns of it in its own time.
func (w *simWire) cut() {
	for _, end := range []*simWire{w, w.peer} {
		if end != nil {
			end.flight, end.ending, end.target = nil, syscall.ECONNRESET, ""
		}
	}
}

func (w *simWire) broken() bool { return w.ending == syscall.ECONNRESET || w.peer.closed } //nolint:errorlint // set above

func (w *simWire) room() int { return w.net.pipe - len(w.peer.flight) - len(w.peer.arrived) }

func (w *simWire) writable() bool { return w.blocked && !w.down && !w.broken() && w.room() > 0 }

func (w *simWire) hasInput() bool {
	return !w.down && (w.connected || len(w.arrived) > 0 || w.err != nil)
}

func (w *simWire) hasWork() bool { return w.conn == nil || w.hasInput() || w.writable() || w.ripe > 0 }

func (w *simWire) poll() {
	n := w.net
	if w.conn == nil {
		w.conn = w.port.host.Accept(w.link())
	}
	if w.connected {
		w.connected = false
		w.conn.Up()
	}
	for w.ripe > 0 {
		w.ripe--
		i := n.rng.IntN(len(w.moves))
		t := w.moves[i]
		w.moves = slices.Delete(w.moves, i, i+1)
		w.transfer(t)
	}
	for len(w.arrived) > 0 {
		k, heeded := n.some(len(w.arrived)), w.conn.state <= connAdmitted && (w.conn.link == nil || w.conn.link.err == nil)
		if size := w.wholeFrame(); size > 0 && n.oneIn(2) {
			k = size
			w.receiveFrame(w.arrived[:k:k])
			clear(w.arrived[:k])
		} else if place := w.conn.Place(); place != nil && n.oneIn(2) {
			k = copy(place, w.arrived[:k])
			w.conn.Placed(k)
		} else {
			w.conn.Receive(w.arrived[:k:k])
			clear(w.arrived[:k]) // in case the engine kept a reference
		}
		w.arrived = w.arrived[k:]
		if heeded {
			w.read += k
		}
	}
	if w.writable() {
		w.blocked = false
		w.conn.Writable()
	}
	if w.err != nil && !w.down {
		w.down = true
		w.conn.Down(w.err)
	}
}

// wholeFrame returns the size of what has arrived and looks like a frame, or 0. It may
// as well be the middle of one, which must make no difference.
func (w *simWire) wholeFrame() int {
	if !w.net.framer || len(w.arrived) < wire.HeaderSize {
		return 0
	}
	if size := wire.HeaderSize + uint64(le.Uint32(w.arrived[4:])); size <= uint64(len(w.arrived)) {
		return int(size)
	}
	return 0
}

func (w *simWire) receiveFrame(b []byte) {
	w.net.seen["received as a frame"]++
	first := le.Uint64(b) | 0xffffffff<<32 // in place of the length, which the engine is to supply
	w.conn.ReceiveFrame(first, le.Uint64(b[8:]), le.Uint64(b[16:]), le.Uint64(b[24:]), b[wire.HeaderSize:])
}

func (w *simWire) Send(pieces [][]byte) (taken int) {
	must(!w.closed && !w.shut, "Send after Shutdown or Close")
	must(!w.blocked, "Send after a short count, with no Writable")
	must(len(pieces) > 0 && w.peer != nil, "Send of nothing, or before Up")
	if w.net.events++; w.net.jitter && w.net.oneIn(4) {
		w.peer.stall()
	}
	for _, b := range pieces {
		must(len(b) > 0, "Send of an empty piece")
		k := min(len(b), w.room())
		if !w.broken() {
			w.peer.flight = append(w.peer.flight, b[:k]...)
		}
		w.peer.given += k
		if taken += k; k < len(b) {
			w.blocked = true
			break
		}
	}
	return taken
}

func (w *simWire) hangUp() {
	if w.peer != nil && w.peer.ending == nil {
		w.peer.ending = io.EOF
		w.net.events++
	}
}

func (w *simWire) Shutdown() bool {
	must(!w.closed && !w.port.inUpcall, "Shutdown after Close, or inside an upcall")
	w.shut = true
	w.hangUp()
	if w.Outstanding() > 0 {
		return false
	}
	w.net.drained = append(w.net.drained, w)
	return true
}

func (w *simWire) Outstanding() int {
	switch far := w.peer; {
	case far == nil:
		return 0
	case w.down:
		return far.given - far.read
	default:
		return far.given - far.landed
	}
}

// Close discards what is in flight, as TCP does when there is unread input.
func (w *simWire) Close() {
	must(!w.closed && !w.port.inUpcall, "a link closed twice, or inside an upcall")
	w.closed, w.offers, w.moves = true, nil, nil
	w.port.wires = without(w.port.wires, w)
	w.net.wires = without(w.net.wires, w)
	w.net.events++
	if w.hangUp(); w.peer != nil {
		w.peer.flight = nil
	}
}

func (w *simWire) String() string { return "simulated" }

// These add the optional interfaces.
type (
	framerWire   struct{ *simWire }
	directFramer struct{ directWire }
	directWire   struct{ *simWire }
	directPort   struct{ *simPort }
)

func (w framerWire) SendFrame(a, b, c, d uint64, payload []byte) bool {
	frame := append(words(a, b, c, d), payload...)
	if w.room() < len(frame) || w.net.oneIn(8) {
		return false
	}
	w.net.seen["framed"]++
	w.Send([][]byte{frame})
	return true
}

func (w directFramer) SendFrame(a, b, c, d uint64, payload []byte) bool {
	return framerWire{w.simWire}.SendFrame(a, b, c, d, payload)
}

func (w directWire) Offer(pieces [][]byte, key []byte) []byte {
	if w.net.oneIn(5) {
		return nil
	}
	if w.offers == nil {
		w.offers, w.pulled = map[uint64][][]byte{}, map[uint64]bool{}
	}
	w.net.serial++
	w.offers[w.net.serial] = slices.Clone(pieces)
	return le.AppendUint64(key, w.net.serial)
}

func (w directWire) Retract(key []byte) {
	must(w.offers[le.Uint64(key)] != nil, "Retract of an offer that does not stand")
	delete(w.offers, le.Uint64(key))
}

func (w directWire) TryRevoke(key []byte) Revocation {
	id := le.Uint64(key)
	// A pull may have ended on the peer's device, with its upcall still to come.
	for _, t := range w.peer.moves {
		if t.Kind == Pull && t.Wanted() && le.Uint64(t.Key) == id && len(w.offers[id]) > 0 && !w.broken() {
			data := slices.Concat(w.offers[id]...)
			for _, b := range t.Local {
				data = data[copy(b, data):]
			}
			w.pulled[id], t.Own = true, Pulled
		}
	}
	if w.net.oneIn(2) {
		must(w.offers[id] != nil, "Revoke of an offer that does not stand")
		w.net.seen["revocation undecided"]++
		if w.net.oneIn(2) { // the peer knows before this side does, and a pull is declined
			w.offers[id] = [][]byte{}
		}
		return Undecided
	}
	w.Retract(key)
	w.net.seen[fmt.Sprint("revoked an offer: ", !w.pulled[id])]++
	if w.pulled[id] {
		return Pulled
	}
	return Revoked
}

func (w directWire) Stop(t *Transfer) bool {
	i := slices.Index(w.moves, t)
	must(i >= 0, "Stop of a transfer that has ended")
	if t.Own == Pulled || w.net.oneIn(3) {
		return false
	}
	w.net.seen["stopped a transfer"]++
	w.moves = slices.Delete(w.moves, i, i+1)
	w.ripe = min(w.ripe, len(w.moves))
	return true
}

func (w directWire) Start(t *Transfer) {
	must(!w.closed, "Start after Close")
	if w.net.events++; w.net.oneIn(4) {
		w.transfer(t)
	} else {
		w.moves = append(w.moves, t)
	}
}

func (w *simWire) transfer(t *Transfer) {
	if t.Own == Pulled {
		t.Done()
		return
	}
	if len(t.Key) != 8 || w.broken() || w.peer.port == nil || t.Kind != FetchAdd && w.net.oneIn(8) {
		t.Decline()
		return
	}
	var remote []byte
	switch r := w.peer.port.regions[le.Uint64(t.Key)]; {
	case t.Kind == Pull:
		remote = slices.Concat(w.peer.offers[le.Uint64(t.Key)]...)
	case r.buf != nil && (t.Kind == Read || t.Kind == Write):
		remote = r.buf[t.Offset:]
	case r.buf != nil && t.Kind == FetchAdd:
		w.net.seen["device atomic"]++
		t.Old = le.Uint64(r.buf[t.Offset:])
		le.PutUint64(r.buf[t.Offset:], t.Old+t.Operand)
		t.Done()
		return
	}
	if len(remote) == 0 {
		t.Decline()
		return
	}
	left := t.Len
	for _, b := range t.Local {
		if t.Kind == Write {
			copy(remote, b)
		} else {
			copy(b, remote)
		}
		remote, left = remote[len(b):], left-len(b)
	}
	if t.Kind == Pull {
		w.peer.pulled[le.Uint64(t.Key)] = true
	}
	must(left == 0, "a transfer's Len is not that of its buffers")
	t.Done()
}

type simRegistration struct {
	port *simPort
	key  uint64
	buf  []byte
}

func (p directPort) Register(buf []byte, _ fabric.Access) (Registration, error) {
	p.net.serial++
	p.regions[p.net.serial] = simRegistration{p.simPort, p.net.serial, buf}
	return p.regions[p.net.serial], nil
}

func (r simRegistration) Key() []byte { return le.AppendUint64(nil, r.key) }

func (r simRegistration) Close() error {
	must(r.port.regions[r.key].buf != nil, "a registration closed twice")
	delete(r.port.regions, r.key)
	return nil
}
