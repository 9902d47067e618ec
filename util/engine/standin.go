package engine

import (
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A stand-in takes over the id of an operation that has ended, or has been posted again,
// while its peer still has something to say to it. It ends with the frame that would have
// ended that operation, and has no completion.

// maxStandIns is for a peer that keeps the link going and answers none of them. With so
// many on a link, a cancelled operation waits for the peer.
const maxStandIns = 1 << 16

// standIn is what a stand-in has, and no other operation.
type standIn struct {
	message  *message // that was put back, and is hidden until this ends
	access   bool     // it counts among the link's accesses
	promised bool     // its send has succeeded
	aborted  bool
}

var (
	errAborted      = fmt.Errorf("%w: the sender cancelled the message after it was claimed", fabric.ErrCanceled)
	errBothCanceled = fmt.Errorf("%w on both sides, when it had left and not yet arrived", fabric.ErrCanceled)
)

// standInFor makes a stand-in for o, which drops all the data that is still to come.
func (l *link) standInFor(o *operation) *operation {
	g := l.ep.newOperation(o.kind, l.from, 0, 0)
	g.useLink(l)
	g.more()
	l.standIns++
	g.ch, g.state, g.remote = nil, opStandIn, o.remote
	g.enter(&l.active, opStandIn)
	if o.state == opFetching {
		g.want, g.moved, g.kept = o.want, o.moved, o.kept
	}
	g.id, o.id = o.id, 0
	if g.id != 0 {
		l.ep.ids.Replace(g.id, g)
	}
	if l.in.op == o {
		l.in.op = g
		g.dropData()
	}
	return g
}

// dropData has a stand-in count what comes, and keep none of it.
func (g *operation) dropData() {
	if in := &g.link.in; in.op == g && in.keep > 0 {
		g.moved += in.keep
		in.keep = 0
	}
	g.dropBuffers()
}

func (g *operation) sendAbort() {
	g.extra.aborted = true
	g.link.queueFrame(wire.Abort(g.id))
}

// mayBePutBack reports whether a stand-in's send has succeeded, though the receiver can
// still drop what it has of the message.
func (g *operation) mayBePutBack() bool { return g.extra.promised && !g.extra.aborted }

// endStandIn is complete for a stand-in. The error is nil if all its data has come.
func (g *operation) endStandIn(err error) {
	l, x := g.link, g.extra
	l.ep.putBackBytes -= len(x.owned)
	if m := x.message; m != nil {
		if err == nil {
			m.becomeWhole(x.owned)
			x.owned = nil
		}
		m.dismissStandIn()
	}
	if g.mayBePutBack() && l.err != nil {
		l.noteLost(l.err, nil)
	}
	access := x.access
	l.standIns--
	l.ep.recycle(g)
	if access {
		l.accesses.started--
		l.recent.pump()
	}
}

func (l *link) needsVersion2() bool {
	if l.version == handshake.Version1 {
		l.violate("a frame of a later version")
	}
	return l.err == nil
}

// onAbort ends this side's part in a message or a remote access. Unless that had ended
// already, and so had been answered, the answer is done.
func (l *link) onAbort(h wire.Header) {
	if !l.needsVersion2() {
		return
	}
	if m := l.announcedAs(h.ID()); m != nil && !m.comingWhole() {
		l.abortStored(m)
		return
	}
	switch o := l.workingOn(h.ID()); {
	case o == nil:
	case o.state == opStandIn:
		l.reply(wire.Done(o.remote, wire.Canceled))
		if m := o.extra.message; m != nil {
			l.ep.discard(m)
		}
		o.endStandIn(fabric.ErrCanceled)
	case o.ch == nil:
		l.abortServed(o)
	case o.state == opMoving && !l.stop(o):
		o.match.aborted = true // the transport will decline it
	default:
		l.undoAborted(o)
	}
}

func (l *link) abortStored(m *message) {
	if !m.aborted {
		l.reply(wire.Done(m.header.ID(), wire.Canceled))
	}
	m.aborted = true
	if m.queue != nil {
		l.ep.discard(m)
	}
}

// workingOn returns the operation that is taking a peer's message or write, or answering
// its read. It returns nil if there is none. Only now are the link's operations put under
// the peer's ids, from where the last search left off.
func (l *link) workingOn(remote uint64) *operation {
	if o := l.in.write; o != nil && o.remote == remote {
		return o
	}
	for _, list := range [...]*container.List[operation]{&l.active, &l.out.bulk} {
		for o := range list.Backward() {
			if o.sought {
				break
			}
			l.ep.searchSteps++
			if o.sought = true; o.worksForPeer() {
				o.inWorking = &container.Node[operation]{Owner: o}
				l.working.Add(o.remote, o.inWorking)
			}
		}
	}
	return l.working.First(remote)
}

func (o *operation) worksForPeer() bool {
	if o.state == opStandIn {
		return o.kind == fabric.OpRecv && !o.kept
	}
	return o.flow == nil && (o.state == opFetching || o.state == opMoving || o.state == opStreaming)
}

// forgetSearch follows any change of state of an operation that workingOn has seen.
func (o *operation) forgetSearch() {
	if o.inWorking != nil {
		o.link.working.Remove(o.remote, o.inWorking)
	}
	o.sought, o.inWorking = false, nil
}

// undoAborted frees a receive whose message will not come.
func (l *link) undoAborted(o *operation) {
	l.reply(wire.Done(o.remote, wire.Canceled))
	if o.match.claimed && !o.canceled {
		o.complete(errAborted)
	} else {
		o.postAgain()
	}
}

// onPutBack takes a message back from its receive. The answer tells the receiver that no
// more data follows.
func (l *link) onPutBack(h wire.Header) {
	o := l.named(h)
	switch {
	case !l.needsVersion2():
		return
	case o == nil || o.kind != fabric.OpSend || o.state != opStandIn && !o.kept:
		l.violate("a message put back that was not kept")
		return
	}
	l.reply(wire.Done(h.ReplyID(), wire.Canceled))
	switch {
	case o.state != opStandIn:
		if o.lendsBytes() {
			l.out.CopyLent()
		}
		o.kept = false
		o.rewind()
		o.enter(&l.active, opAnnounced)
	default:
		o.cannotRepeat()
	}
}

// cannotRepeat answers a receiver that wants the message of a stand-in's send once more.
func (g *operation) cannotRepeat() {
	if g.extra.aborted {
		return // the abort is on its way
	}
	if g.sendAbort(); g.extra.promised {
		g.link.noteLost(errBothCanceled, nil)
	}
}
