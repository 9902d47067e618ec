package engine

import (
	"errors"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A flow is one channel on one link: its credit in both directions, and the sends
// and remote accesses that have not started. Those pass its lists in this order,
// and skip any that need not hold them.
type flow struct {
	link    *link
	to      fabric.Peer // the peer's handle; AnyPeer once the link is gone
	space   *space
	number  uint16
	pending int // operations that have not ended
	credit  credit.Sender
	account credit.Receiver

	parked container.List[operation] // one that waits for room, and all that came after it
	fenced container.List[operation] // a fence that has to wait, and all that came after it
	queue  container.List[operation] // sends that wait for credit

	awaited     int  // see awaitedRun
	toldAwaited bool // the peer may be counting on posted receives
	deferred    *deferredCredit

	returned returned                  // see putback.go
	parts    container.List[operation] // see unfilled.go

	used          int // places in the send queue
	accesses      int // remote accesses that are past the fences
	deviceAtomics int // among those
	injects       int // that were announced, and have not ended
	wantRoom      []*channel
	unparkJob     func()
}

// newOutbound makes the operation of a send or a remote access that has been
// checked, if there is room for it.
func (ch *channel) newOutbound(p *post) (*operation, error) {
	ep := ch.ep
	if ep.datagrams != nil {
		return nil, errNoLinks
	}
	if p.request == nil && ch.mustWaitForReader(p) {
		if !ep.isPeer(p.peer) {
			return nil, fabric.ErrBadPeer
		}
		return nil, ch.refuseCrowded(p.flags, p.peer)
	}
	to := ep.peer(p.peer)
	if to == nil {
		return nil, fabric.ErrBadPeer
	}
	l := ep.linkTo(to)
	f := l.flow(ch.number)
	if p.request == nil && f.full() {
		if p.flags&fabric.NotifyReady != 0 && !slices.Contains(f.wantRoom, ch) {
			f.wantRoom = append(f.wantRoom, ch)
		}
		return nil, ch.again()
	}

	o := ch.newOperation(p.kind, p.peer, p.context, p.flags)
	o.setBuffer(p.buf)
	o.addBuffers(p.rest)
	o.useLink(l)
	o.flow, o.size = f, o.room
	o.setCounter(p.counter)
	if p.request != nil {
		p.request.(*request).add(o)
	}
	f.pending++
	l.pending++
	ep.pending++
	return o, nil
}

// mustWaitForReader is crowded for an outbound post. The errors of one peer do not
// hold back quiet sends over a working link to another.
func (ch *channel) mustWaitForReader(p *post) bool {
	quiet := isQuiet(p.flags, p.counter)
	if l := ch.ep.linkOf(p.peer); p.kind == fabric.OpSend && l != nil && l.up && (quiet || ch.handler != nil) {
		return false
	}
	return ch.crowded(ch.sendCQ, quiet)
}

// full reports whether the send queue has no room for a new post.
func (f *flow) full() bool { return f.used >= f.link.ep.cfg.SendQueue || !f.parked.Empty() }

// backedUp reports whether a new send has anything to wait for, credit aside.
func (f *flow) backedUp() bool { return !f.queue.Empty() || !f.fenced.Empty() || f.full() }

// submit starts a new operation, or queues it.
func (f *flow) submit(o *operation) {
	l := f.link
	if o.flags&fabric.More != 0 && l.up {
		l.loop.DeferFlush(&l.out.Output)
	}
	if !f.parked.Empty() || o.needsRoom() && f.full() {
		o.copyIfInject()
		o.enter(&f.parked, opParked)
		return
	}
	f.start(o)
}

// start takes an operation that has room.
func (f *flow) start(o *operation) {
	o.takeRoom(&f.used)
	fenced := !f.fenced.Empty() || f.holdsBack(o)
	if !fenced && o.kind == fabric.OpSend && f.queue.Empty() && f.startEager(o) {
		return
	}
	o.copyIfInject()
	if fenced {
		o.enter(&f.fenced, opQueued)
	} else {
		f.passFence(o)
		f.pump()
	}
}

// copyIfInject gives an inject's buffers back to the caller. One that starts inside
// its post needs no copy but that in the output.
func (o *operation) copyIfInject() {
	if o.flags&fabric.Inject != 0 && o.more().owned == nil {
		o.extra.owned = o.link.loop.Buffers.Get(o.room)
		o.replaceBy(o.extra.owned)
	}
}

// holdsBack reports whether o has to wait for the end of earlier operations. Atomics
// in frames keep their order anyway, but a device's keep none.
func (f *flow) holdsBack(o *operation) bool {
	fence := o.flags&fabric.Fence != 0 || o.flags&fabric.Ordered != 0 && (f.deviceAtomics > 0 || o.isDeviceAtomic())
	return fence && (f.accesses > 0 || !f.queue.Empty() || f.injects > 0 && o.flags&fabric.Transmitted != 0)
}

func (f *flow) passFence(o *operation) {
	if o.kind == fabric.OpSend {
		o.enter(&f.queue, opQueued)
		return
	}
	f.accesses++
	if o.isDeviceAtomic() {
		f.deviceAtomics++
	}
	o.enter(&f.link.accesses.queue, opQueued)
}

// pump starts all that can start.
func (f *flow) pump() {
	l := f.link
	for l.up && l.err == nil {
		if o := f.queue.First(); o != nil && (f.startEager(o) || f.announce(o)) {
			continue
		}
		if o := l.accesses.queue.First(); o != nil && l.accesses.started < l.granted[credit.Slots] {
			l.startAccess(o)
			continue
		}
		o := f.fenced.First()
		if o == nil || f.holdsBack(o) {
			return
		}
		f.passFence(o)
	}
}

func (f *flow) onCredit(h wire.Header) {
	if h.Has(wire.Unawaited) {
		f.awaited = 0
	}
	f.credit.PeerFull = h.Has(wire.Full)
	f.earn(h.Bytes(), h.Slots())
}

// earn takes credit from the peer.
func (f *flow) earn(bytes, slots uint64) {
	if !f.credit.Earn(bytes, slots) {
		f.link.violate("more credit than was spent")
	} else if !f.queue.Empty() {
		f.pump()
	}
}

// Pay implements [credit.Payer].
func (f *flow) Pay(owed credit.Amounts, full bool) {
	f.link.reply(wire.Credit(fullFlag(full), f.number, owed[credit.Bytes], owed[credit.Slots]))
}

func fullFlag(full bool) wire.Flags {
	if full {
		return wire.Full
	}
	return 0
}

// ended is the last step of complete, for a send or a remote access. Told says that a
// request has its completion.
func (f *flow) ended(o *operation, err error, told bool) {
	l, ep := f.link, f.link.ep
	if o.kind != fabric.OpSend && o.list != &f.fenced && o.list != &f.parked {
		f.accesses--
		if o.isDeviceAtomic() {
			f.deviceAtomics--
		}
		if o.state != opQueued {
			l.accesses.started--
		}
	}
	if o.hasRoom {
		f.used--
	}
	if o.hasExtra && o.extra.announcedInject {
		f.injects--
	}
	if err != nil && !o.canceled && o.state != opParked && !errors.Is(err, fabric.ErrCanceled) && (!told || ep.closing) {
		ep.noteFailure(o.ch, l.from, err, o.flags&fabric.Quiet != 0 && o.counter == nil)
	}
	f.pending--
	l.outboundEnded(o.seq, o.ch.forFlush(err))
	ep.recycle(o)

	f.roomMade()
	if !f.queue.Empty() || !f.fenced.Empty() || !l.accesses.queue.Empty() {
		f.pump()
	}
}

// roomMade serves the posts that wait for room, if there are any.
func (f *flow) roomMade() {
	switch {
	case !f.parked.Empty():
		if f.unparkJob == nil {
			f.unparkJob = f.unpark
		}
		f.link.loop.Later(f.unparkJob)
	case len(f.wantRoom) > 0 && !f.full():
		for _, ch := range f.wantRoom {
			ch.raise(ch.sendCQ, fabric.Completion{Op: fabric.OpReady, Peer: f.link.from})
		}
		f.wantRoom = f.wantRoom[:0]
	}
}

func (f *flow) unpark() {
	for o := f.parked.First(); o != nil; o = f.parked.First() {
		if f.link.err != nil || o.needsRoom() && f.used >= f.link.ep.cfg.SendQueue {
			return
		}
		f.start(o)
	}
	f.roomMade()
}
