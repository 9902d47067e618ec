package engine

import (
	"fmt"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// An operation that is cancelled when its peer knows of it gets a moment to end in the
// ordinary way, which leaves no doubt about its effect. Then it is abandoned: it ends, and
// a stand-in takes whatever the peer still sends for it. Where the medium or the peer's
// version rules that out, it waits, and breaks the link if it stalls for the peer timeout.

const grace = 15 * time.Millisecond

// cancels are the cancelled operations of one link.
type cancels struct {
	ops     container.List[operation]
	timer   *progress.Timer
	looked  time.Duration // when it last fired, or was started
	silent  bool          // an operation has been abandoned, and nothing has come since
	silence uint64        // the bytes that the link had received then
}

// cancellation is what a cancelled operation has, and no other.
type cancellation struct {
	due       time.Duration
	pause     time.Duration // between two tries of a revocation that is undecided
	stalled   time.Duration // the time for which it has made no headway
	activity  uint64        // the link's, at the last look
	inCancels container.Node[operation]
}

// cancel starts the clock. Only the receiver can take an announced message out of its
// order, so that is a request.
func (l *link) cancel(o *operation) {
	if l.err != nil {
		return // it ends as soon as the link has closed
	}
	if o.state == opAnnounced {
		l.queueFrame(wire.Withdraw(messageFlags(o.flags&fabric.Untagged), o.flow.number, o.tag, o.id))
	}
	c, x, now, wait := &l.cancels, o.more(), l.loop.Now(), grace
	if c.silent && c.silence == l.in.received {
		wait = 0 // or a caller that cancels one after another would wait for each
	}
	if c.timer == nil {
		c.timer = l.loop.NewTimer(l.abandonOverdue)
	}
	if c.ops.Empty() {
		c.looked = now
	}
	if !c.timer.Running() || now+wait < c.timer.When() {
		c.timer.Reset(wait)
	}
	o.canceled, x.cancellation = true, cancellation{due: now + wait, activity: l.activity}
	x.inCancels.Owner = o
	c.ops.Push(&x.inCancels)
}

func (l *link) cancelEnded(o *operation) {
	c := &l.cancels
	o.canceled = false
	c.ops.Remove(&o.extra.inCancels)
	if c.ops.Empty() {
		c.timer.Stop()
	}
}

func (l *link) abandonOverdue() {
	c, now, timeout := &l.cancels, l.loop.Now(), l.ep.dom.cfg.PeerTimeout
	passed := min(now-c.looked, timeout/4) // this process may be the one that was stopped
	c.looked = now
	next, copied := now+grace, false
	for _, o := range slices.Collect(c.ops.All()) {
		if l.err != nil {
			return
		}
		if !o.canceled { // it has ended with another
			continue
		}
		x := o.extra
		if now < x.due {
			if x.pause > 0 {
				x.stalled += passed
			}
			next = min(next, x.due)
			continue
		}
		// Other transfers on the link do nothing for an operation that waits for an answer.
		moves := x.activity != l.activity && o.state != opAnnounced
		x.activity = l.activity
		if o.lendsBytes() && !copied && (o.state == opLeaving || l.version > handshake.Version1) {
			l.out.CopyLent()
			copied = true
		}
		if o.flow == nil && !moves {
			l.fetchInstead(o)
		}
		switch {
		case !o.deservesToFinish(moves) && l.abandon(o):
			c.silent, c.silence = true, l.in.received
		case moves:
			x.stalled = 0
		case x.stalled >= timeout:
			l.fail(lost(fmt.Errorf("a cancelled operation stalled for the peer timeout of %v, so the link was broken", timeout)))
		default:
			x.stalled += passed
		}
		if o.canceled && l.canRevoke(o) { // the transport is finding out, and raises no event
			x.pause = min(nextLook(x.pause), grace)
			x.due = now + x.pause
			next = min(next, x.due)
		}
	}
	if !c.ops.Empty() {
		c.timer.Reset(next - now)
	}
}

// lendsBytes reports whether the link's output may refer to the operation's buffers.
func (o *operation) lendsBytes() bool {
	return o.state == opLeaving || o.state == opStreaming && o.moved > 0
}

// deservesToFinish keeps a program that tries again and again, each time more briefly than
// the message takes, from starting it over for ever.
func (o *operation) deservesToFinish(moves bool) bool {
	return o.flow == nil && o.match.putBacks > 0 && (o.state == opMoving || o.kept && moves)
}

// abandon ends a cancelled operation without the peer, and reports whether it could.
func (l *link) abandon(o *operation) bool {
	switch {
	case l.standIns >= maxStandIns:
		return false
	case o.flow == nil:
		return l.abandonRecv(o)
	case o.kind == fabric.OpSend:
		return l.abandonSend(o)
	}
	return l.abandonAccess(o)
}

func (l *link) abandonRecv(o *operation) bool {
	switch {
	case l.finishTruncated(o):
	case l.putBack(o):
		o.postAgain()
	default:
		return false
	}
	return true
}

// abandonSend decides by the message's last byte. While this side has it, the message can
// be aborted. After that it is as good as sent.
func (l *link) abandonSend(o *operation) bool {
	if o.state != opAnnounced && o.state != opStreaming {
		asked := o.flags&(fabric.Delivered|fabric.Transmitted) != 0
		if o.awaitsDone() {
			l.standInFor(o).extra.promised = !asked && !o.ch.expendable
		}
		if asked {
			o.complete(fabric.ErrUnconfirmed)
		} else {
			l.out.promise(o.ch, o.end)
			o.complete(nil)
		}
		return true
	}
	if l.version == handshake.Version1 {
		return false
	}
	result := l.revoke(o)
	if result == Undecided {
		return false
	}
	if g := l.standInFor(o); result == Pulled {
		g.extra.promised = l.via.pullsNeedSender && !o.ch.expendable // the receiver may have given up meanwhile
		o.complete(nil)
	} else {
		g.sendAbort()
		o.complete(fabric.ErrCanceled)
	}
	return true
}

func (l *link) canRevoke(o *operation) bool {
	_, revokes := l.via.Link.(Revoker)
	return revokes && o.offered() && l.version > handshake.Version1
}

// revoke takes back a send's offer, if it has one.
func (l *link) revoke(o *operation) Revocation {
	if !o.offered() {
		return Revoked
	}
	if !l.canRevoke(o) {
		return Undecided
	}
	result := l.via.Link.(Revoker).TryRevoke(o.extra.offer)
	if result != Undecided {
		o.extra.offer = nil
	}
	return result
}

func (l *link) abandonAccess(o *operation) bool {
	canAbort, err := l.version > handshake.Version1, fabric.ErrUnconfirmed
	switch {
	case o.state == opMoving && !l.stop(o):
		return false
	case o.state == opMoving, o.state == opStreaming && !o.extra.opened:
		o.complete(fabric.ErrCanceled)
		return true
	case o.state == opStreaming && !canAbort:
		return false
	case o.kind == fabric.OpRead:
		err = fabric.ErrCanceled
	}
	g := l.standInFor(o)
	g.extra.access = true
	l.accesses.started++
	if canAbort && (o.state == opStreaming || o.kind == fabric.OpRead) {
		g.sendAbort()
	}
	o.complete(err)
	return true
}
