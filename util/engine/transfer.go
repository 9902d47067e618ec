package engine

import (
	"encoding/binary"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// deviceWord is the size of the one element that a device's atomic works on.
const deviceWord = 8

var le = binary.LittleEndian

// move hands an operation to the transport.
func (l *link) move(o *operation, t Transfer) {
	t.op = o
	o.more().transfer = t
	o.enter(&l.active, opMoving)
	l.loop.WakePoller() // a port that was armed has to be armed anew for it
	l.via.mover.Start(&o.extra.transfer)
}

// stop takes an operation back from the transport, if that can give it up.
func (l *link) stop(o *operation) bool {
	s, ok := l.via.Link.(Stopper)
	return ok && s.Stop(&o.extra.transfer)
}

// fetchInstead goes on in frames with a pull that needs its sender, if the transport can give it up.
func (l *link) fetchInstead(o *operation) {
	if o.state == opMoving && l.via.pullsNeedSender && !o.match.aborted && l.err == nil && l.stop(o) {
		o.extra.transfer.op = nil
		l.fetch(o)
	}
}

// Advanced says that a part of the transfer has been done, so that its peer does not pass for paused.
func (t *Transfer) Advanced() {
	if t.op != nil {
		t.op.link.activity++
	}
}

// take returns the transfer's operation, or nil if its link has failed and will end it.
func (t *Transfer) take() *operation {
	o := t.op
	t.op = nil
	if o == nil || o.link.err != nil {
		return nil
	}
	o.link.activity++
	return o
}

// Done says that the transfer has succeeded.
func (t *Transfer) Done() {
	o := t.take()
	if o == nil {
		return
	}
	l := o.link
	l.ep.stats.Direct++
	if t.Kind == Pull {
		l.retrieved(o)
		return
	}
	if o.kind == fabric.OpAtomic {
		var old [deviceWord]byte
		le.PutUint64(old[:], t.Old)
		o.fill(old[:])
	}
	if o.extra.handle.Counted || o.flags&fabric.WithData != 0 { // which no device tells the target's engine
		l.queueAccess(wire.KindTouch, o)
		o.enter(&l.active, opAwaiting)
	} else {
		o.complete(nil)
	}
}

// Decline says that the transfer has had no effect, or one that is safe to
// repeat. The engine then does it in frames, and the target's engine gives the
// exact error if there is one. It refuses an atomic that was meant for a device.
func (t *Transfer) Decline() {
	if o := t.take(); o != nil && t.Kind == Pull {
		o.link.fetch(o)
	} else if o != nil {
		o.link.askTarget(o)
	}
}

// Fail ends a remote access with an error, and harms no other. The sender of a
// failed pull is still waiting, so there it acts as Decline.
func (t *Transfer) Fail(err error) {
	if t.Kind == Pull {
		t.Decline()
	} else if o := t.take(); o != nil {
		o.complete(err)
	}
}
