package engine

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/sendbuf"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A send succeeds when the medium has it, which is before the peer does. This file finds
// out what became of it, at no cost to a link that works: when the link ends, the peer's
// goodbye or else the transport says how far the stream had come.

// A medium raises no event when bytes reach the other host, so it is asked, ever more seldom.
const (
	firstLook = 200 * time.Microsecond
	lastLook  = 50 * time.Millisecond
)

func nextLook(last time.Duration) time.Duration { return min(max(2*last, firstLook), lastLook) }

// delivery is what a link knows of how far its sends have come. Positions count the bytes of frames.
type delivery struct {
	given      sendbuf.Position // to the transport, when the link ended
	arrived    sendbuf.Position // if told
	goodbyeEnd sendbuf.Position // of this side's
	told       bool             // the peer has said goodbye
	down       bool             // the transport has reported the link down
	takenIn    uint64           // of the peer's stream, when Close began
	short      int              // the Len of the OpPeerLost

	confirming container.List[operation] // Transmitted sends, by their ends
	timer      *progress.Timer
	pause      time.Duration
}

// promise notes that a message has succeeded, and reports whether its loss would matter.
func (out *output) promise(ch *channel, end sendbuf.Position) bool {
	if ch.expendable {
		out.expended = max(out.expended, end)
		return false
	}
	out.promised = max(out.promised, end)
	return true
}

func reached(t Tracker, given sendbuf.Position) sendbuf.Position {
	return given - min(given, sendbuf.Position(max(t.Outstanding(), 0)))
}

// awaitHost takes a Transmitted send that the transport has.
func (l *link) awaitHost(o *operation) {
	d := &l.delivery
	o.enter(&d.confirming, opConfirming)
	if d.timer == nil {
		d.timer = l.loop.NewTimer(l.confirm)
	}
	d.pause = 0
	l.loop.Later(l.confirm)
}

func (l *link) confirm() {
	d := &l.delivery
	if l.err != nil || d.confirming.Empty() {
		return
	}
	l.confirmUpTo(reached(l.via.tracker, l.out.Given()))
	if !d.confirming.Empty() {
		d.pause = nextLook(d.pause)
		d.timer.Reset(d.pause)
	}
}

func (l *link) confirmUpTo(arrived sendbuf.Position) {
	d := &l.delivery
	for o := d.confirming.First(); o != nil && o.end <= arrived; o = d.confirming.First() {
		l.out.promise(o.ch, o.end)
		o.complete(nil)
	}
	d.timer.Stop()
}

// takeIn lets in what has reached this host, for as long as received rises. A peer that
// keeps sending is not waited for.
func (ep *endpoint) takeIn(received func() uint64) {
	const rounds = 64
	for range rounds {
		before := received()
		if ep.loop.TakeIn(); received() == before {
			return
		}
	}
}

// sayGoodbye queues a link's last frame. In version 1 that can only mean a Close.
func (l *link) sayGoodbye() {
	l.Flush() // what can still leave goes ahead of it
	switch {
	case !l.up || l.err != nil || l.version == handshake.Version1 && !l.ep.closing:
		return
	case l.version == handshake.Version1:
		l.queueFrame(wire.Goodbye(0, 0))
	case l.ep.closing:
		l.queueFrame(wire.Goodbye(0, l.delivery.takenIn))
	default:
		l.queueFrame(wire.Goodbye(wire.Staying, l.in.received))
	}
	l.delivery.goodbyeEnd = l.out.End()
}

func (l *link) onGoodbye(h wire.Header) {
	l.noteGoodbye(h, l.via.tracker, l.out.Given())
	if h.Has(wire.Staying) {
		l.fail(lost(errors.New("it ended the link")))
	} else {
		l.fail(lost(fabric.ErrPeerClosed))
	}
}

// awaitGoodbye takes the bytes that come while an ended link drains.
func (l *link) awaitGoodbye(c *Conn, data []byte) {
	if h, found := l.in.Skip(data, wire.KindGoodbye); found {
		t, _ := c.wire.(Tracker)
		l.noteGoodbye(h, t, l.delivery.given)
		c.endDrain(lost(errors.New("it ended the link too")))
	}
}

func (l *link) noteGoodbye(h wire.Header, t Tracker, given sendbuf.Position) {
	d := &l.delivery
	d.told, d.arrived = true, given
	if l.version > handshake.Version1 {
		d.arrived = sendbuf.Position(h.Bytes())
	} else if t != nil {
		d.arrived = reached(t, given)
	}
}

// endDelivery is the first step of a link's teardown.
func (l *link) endDelivery() {
	d := &l.delivery
	d.given = l.out.Given()
	if !d.confirming.Empty() {
		l.confirmUpTo(l.arrivedOver(l.via.Link, l.err))
	}
	d.timer.Stop()
	if end := max(l.out.promised, l.out.expended); l.up && end > 0 {
		d.short = int(min(end-min(end, l.arrivedOver(l.via.Link, l.err)), math.MaxInt32))
	}
}

// arrivedOver returns how far the stream is known to have come, when its connection is
// about to be closed for that cause. The cause is nil if it has drained.
func (l *link) arrivedOver(c Link, cause error) sendbuf.Position {
	d := &l.delivery
	t, tracks := c.(Tracker)
	switch {
	case d.told:
		return d.arrived
	case cause == nil:
		return d.given
	case !l.via.graceful && (!d.down || !l.in.AtFrame()):
		return 0 // the peer may have stopped reading, and its goodbye not come
	case !tracks && (l.via.graceful || !errors.Is(cause, errHungUp)):
		return 0 // only an orderly end suggests that all was read
	case !tracks:
		return d.given
	}
	return reached(t, d.given)
}

// fellShort reports whether sends that have succeeded may not have arrived.
func (l *link) fellShort(c Link, cause error) bool {
	arrived := l.arrivedOver(c, cause)
	if end := l.delivery.goodbyeEnd; end > 0 { // the peer reads no further
		arrived = min(arrived, end)
	}
	return l.up && l.out.promised > arrived
}

// noteLost keeps the loss of sends for Flush and Close, unless the program reads it in q first.
func (l *link) noteLost(cause error, q *queue) {
	err := &fabric.OpError{Op: fabric.OpSend.String(), Peer: l.from, Addr: l.describe(), Err: fmt.Errorf("%w: %w", fabric.ErrUndelivered, cause)}
	l.ep.addReport(l.from, report{lost: l.ep.newsIn(q, err)})
}

// tellLoss runs end, which ends the operations of a broken link, so that their errors
// tell of its lost sends too.
func (l *link) tellLoss(ops []*operation, end func()) {
	ep, cause := l.ep, l.err
	l.err = fmt.Errorf("%w, and %w", cause, fabric.ErrUndelivered)
	awaited := slices.ContainsFunc(ops, func(o *operation) bool {
		return o.request != nil && o.flags&fabric.Detach == 0 && !o.ch.expendable
	})
	sendErrors, recvErrors := ep.sendCQ.errors, ep.recvCQ.errors
	end()
	switch {
	case ep.closing:
		l.noteLost(cause, nil)
	case awaited:
	case ep.sendCQ.errors > sendErrors:
		l.noteLost(cause, ep.sendCQ)
	case ep.recvCQ.errors > recvErrors:
		l.noteLost(cause, ep.recvCQ)
	default:
		l.noteLost(cause, nil)
	}
}
