package engine

import (
	"cmp"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/short"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/match"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A message coming up. The first half of this file posts a receive, and the second
// takes frames from a link. Whichever of the two comes later finds the other in
// the channel's match queue.

const recvFlags = postFlags | fabric.Untagged | fabric.Multi | fabric.Discard | fabric.Guarded

// Recv is written twice, since a promoted method would copy the RecvOp once more.

func (ep *endpoint) Recv(buf []byte, r fabric.RecvOp) error    { return ep.recv(buf, &r) }
func (ch *openChannel) Recv(buf []byte, r fabric.RecvOp) error { return ch.recv(buf, &r) }

// recv does the work of checkAndRecv for a plain receive that has room. That needs
// no other check, and only the first fields of its operation.
func (ch *channel) recv(buf []byte, r *fabric.RecvOp) error {
	loop, ep, q := ch.loop, ch.ep, &ch.space.tagged
	loop.Lock()
	if uint64(r.Flags&^fabric.Guarded)|uint64(len(r.Rest))|uint64(r.Claimed) != 0 || r.Counter != nil || ch.closed || !ch.parked.Empty() ||
		r.From != fabric.AnyPeer && ep.linkOf(r.From) == nil || ep.spareOps.first == nil {
		return ch.checkAndRecv(buf, r)
	}
	hasRoom := r.Request == nil
	if !hasRoom {
		if !ch.owns(r.Request) {
			return ch.checkAndRecv(buf, r)
		}
	} else if r.Flags != 0 || ch.recvs >= ch.recvLimit || ch.recvCQ.full() || ch.handler != nil && ch.tooManyErrors() {
		return ch.checkAndRecv(buf, r)
	}

	p, context, posted := match.Pattern{Tag: r.Tag, Ignore: r.Ignore, From: r.From}, r.Context, q.Messages.Len() == 0 && !q.Receives.Full()
	o := ep.spareOps.take()
	if posted {
		o.place = q.Receives.AddIntoRoom(p, o)
	}
	o.ch, o.only[0], o.room, o.context, o.peer, o.tag, o.ignore = ch, buf, len(buf), context, p.From, p.Tag, p.Ignore
	o.state, o.kind, o.hasRoom, o.plain, o.flags = opPosted, fabric.OpRecv, true, true, 0
	if hasRoom {
		ch.recvs++
	} else {
		o.hasRoom, o.flags, o.guard = false, r.Flags, r.Data
		r.Request.(*request).add(o)
	}
	if !posted {
		q.matchOrPost(o)
	}
	loop.Unlock()
	return nil
}

// matchOrPost gives a receive the oldest message that waits for it, or posts it.
func (q *matchQueue) matchOrPost(o *operation) {
	if m := q.find(o.pattern()); m != nil {
		o.place = q.Receives.Reserve()
		o.ch.ep.deliver(m, o)
	} else {
		o.state = opPosted
		o.place = q.Receives.Post(o.pattern(), o)
	}
}

// checkAndRecv posts any receive, and releases the lock.
func (ch *channel) checkAndRecv(buf []byte, r *fabric.RecvOp) error {
	defer ch.loop.Unlock()
	if err := ch.checkRecv(buf, r); err != nil {
		return refusal(fabric.OpRecv, r.From, err)
	}
	if r.Request == nil && (ch.recvQueueFull() || ch.crowded(ch.recvCQ, isQuiet(r.Flags, r.Counter))) {
		return ch.refuseRecv(r.Flags)
	}
	o := ch.newOperation(fabric.OpRecv, r.From, r.Context, r.Flags)
	o.tag, o.ignore, o.guard = r.Tag, r.Ignore, r.Data
	o.setBuffer(buf)
	o.addBuffers(r.Rest)
	o.setCounter(r.Counter)
	if r.Flags&fabric.Multi != 0 {
		o.more().minFree = max(r.MinFree, 1)
	}
	if r.Request != nil {
		r.Request.(*request).add(o)
	}
	switch {
	case r.Claimed != 0:
		o.takeRoom(&ch.recvs)
		ch.ep.deliver(ch.ep.claimed[r.Claimed], o)
	case !ch.parked.Empty() || o.needsRoom() && ch.recvQueueFull():
		o.enter(&ch.parked, opParked)
	default:
		ch.startRecv(o)
	}
	return nil
}

func (ch *channel) checkRecv(buf []byte, r *fabric.RecvOp) error {
	err := ch.check(&post{fabric.OpRecv, r.From, r.Context, r.Flags, r.Counter, r.Request, buf, r.Rest}, recvFlags)
	if err == nil {
		err = ch.checkPattern(r)
	}
	if err == nil {
		err = cmp.Or(checkMulti(buf, r), checkDiscard(buf, r), checkGuard(r))
	}
	if m := ch.ep.claimed[r.Claimed]; err == nil && r.Claimed != 0 && (m == nil || m.flow.number != ch.number) {
		err = fmt.Errorf("%w: the ticket is unknown on this channel, or was used", fabric.ErrNotFound)
	}
	return err
}

func checkGuard(r *fabric.RecvOp) error {
	if r.Flags&fabric.Guarded != 0 && (r.Request == nil || r.Flags&fabric.Detach != 0) {
		return invalid("Guarded needs a Request, and excludes Detach")
	}
	return nil
}

// checkPattern checks what a receive or a peek asks for, and brings its handle up to date.
func (ch *channel) checkPattern(r *fabric.RecvOp) error {
	r.From = ch.ep.current(r.From)
	if r.From != fabric.AnyPeer && r.Claimed == 0 && !ch.ep.isPeer(r.From) {
		return fabric.ErrBadPeer
	}
	return checkUntagged(r.Flags, r.Tag|r.Ignore)
}

func (o *operation) pattern() match.Pattern {
	return match.Pattern{Tag: o.tag, Ignore: o.ignore, From: o.peer}
}

// startRecv takes a receive that has room. If that names a peer and is still posted
// afterwards, it makes the link whose loss would end it.
func (ch *channel) startRecv(o *operation) {
	o.takeRoom(&ch.recvs)
	ep, q := ch.ep, ch.space.queue(o.flags&fabric.Untagged != 0)
	switch {
	case o.flags&fabric.Multi != 0:
		ep.postMulti(q, o)
	case o.flags&fabric.Discard != 0:
		q.startDiscarding(o)
	default:
		q.matchOrPost(o)
	}
	if o.state != opPosted || o.peer == fabric.AnyPeer {
		return
	}
	if p := ep.peer(o.peer); p != nil {
		ep.linkTo(p)
	} else {
		o.withdraw(fabric.ErrBadPeer) // it was removed after the check
	}
}

// withdraw ends a receive that is still posted.
func (o *operation) withdraw(err error) {
	if o.flags&fabric.Multi != 0 {
		o.retire(err)
		return
	}
	o.unpost()
	o.complete(err)
}

func (o *operation) unpost() {
	if q := o.ch.space.queue(o.flags&fabric.Untagged != 0); o.state == opDiscarding {
		q.discards.Remove(o.place)
	} else {
		q.Receives.Remove(o.place)
	}
	o.unindex()
}

// input is where a link stands in its peer's stream of frames.
type input struct {
	wire.Decoder
	received uint64 // bytes
	messages uint64 // numbers those that are stored or bound

	// Where the payload that is arriving goes: to an operation's buffers, or else
	// to one from the pool. The bytes after the first keep are dropped.
	op     *operation
	pooled []byte
	keep   int

	write     *operation                        // the peer's write that write-data frames continue
	announced container.Groups[uint64, message] // see onWithdraw
}

// receive takes the next bytes of the stream.
func (l *link) receive(data []byte) {
	l.loop.AssertLocked()
	l.in.received += uint64(len(data))
	for l.err == nil && len(data) > 0 {
		if !l.in.AtHeader(data) {
			data = l.onPiece(data)
		} else if h := wire.Parse(data); h.Kind() == wire.KindEager && h.Length() <= len(data)-wire.HeaderSize {
			data = data[wire.HeaderSize+l.onEager(h, data[wire.HeaderSize:]):]
		} else {
			data = l.onHeader(h, data[wire.HeaderSize:])
		}
	}
}

// onEager takes a message whose whole payload starts data, and returns the bytes that it
// has used. The loop is the shortcut: it does the work of matchAndReceive with no call,
// for this frame and the next, while they come in order, need no answer, and end in the
// endpoint's queue with nobody to wake.
func (l *link) onEager(h wire.Header, data []byte) (used int) {
	f, ch := l.recent, &l.ep.channel
	q, count := &f.space.tagged.Receives, 0
	if f.number == 0 && ch.recvCQ.unwatched() && !ch.wantsRoom && ch.parked.Empty() && f.settled(&f.space.tagged) {
		for start, done := 0, &ch.recvCQ.done; !done.Full(); start = used + wire.HeaderSize {
			size, cost := h.Length(), credit.Cost(h.Length())
			if !h.IsPlainEager() || size > len(data)-start || f.account.DueAfter(cost) || !q.InOrder(h.Tag(), l.from) {
				break
			}
			o := q.Next(h.Tag(), l.from)
			if o == nil || !o.takesWhole(size) || o.ch != ch || o.request != nil {
				break
			}
			q.DropNext()
			f.account.Owe(cost) // it takes no memory, so its credit need not be checked
			describeRecv(done.PushIntoRoom(), o.context, h, l.from, size)
			buf := o.only[0]
			o.only[0] = nil
			l.ep.spareOps.put(o)
			used, count = start+size, count+1
			short.Copy(buf, data[start:used])
			if len(data)-used < wire.HeaderSize {
				break
			}
			h = wire.Parse(data[used:])
		}
	}
	if count == 0 {
		l.matchAndReceive(h, data[:h.Length()])
		return h.Length()
	}
	ch.recvs -= count
	countRecvs(&l.peer.traffic, count, used-(count-1)*wire.HeaderSize)
	return used
}

func (l *link) matchAndReceive(h wire.Header, payload []byte) {
	f, o := l.matchEager(h)
	switch {
	case o != nil && o.takesWhole(len(payload)) && !o.refuses(h) && f.space.tagged.unfilled.Empty():
		countRecvs(&l.peer.traffic, 1, len(payload))
		o.completeWith(h, l.from, payload)
		f.eagerEnded(h, wire.OK)
	case o == nil && l.err == nil && f.account.Affords(credit.Bytes, credit.Cost(len(payload))):
		kept := l.loop.Buffers.Get(len(payload))
		copy(kept, payload)
		f.storeEager(h, kept)
	default:
		f.receiveInSteps(h, o, payload)
	}
}

// matchEager takes the credit that an eager frame carries, and the receive that it
// goes to, if any. It breaks the link if the frame is malformed.
func (l *link) matchEager(h wire.Header) (*flow, *operation) {
	if !l.checkChannel(h) {
		return l.recent, nil
	}
	f := l.flow(h.Channel())
	if n := h.PiggybackCredit(); n != 0 {
		f.earn(n, 0)
	}
	return f, f.takeReceive(h, h.Length())
}

func (l *link) checkChannel(h wire.Header) bool {
	if h.Channel() >= wire.MaxChannels {
		l.violate("a channel number out of range")
		return false
	}
	return true
}

// onPiece takes the start of data, which is part of a header or of a payload. It
// returns the rest, as onHeader does.
func (l *link) onPiece(data []byte) []byte {
	if l.in.Left() > 0 {
		return l.absorb(data)
	}
	if h, rest, whole := l.in.Assemble(data); whole {
		return l.onHeader(h, rest)
	}
	return nil
}

// onHeader starts on any frame, and returns what it has not used of the bytes after it.
func (l *link) onHeader(h wire.Header, data []byte) []byte {
	switch {
	case !l.checkChannel(h):
	case h.Kind() == wire.KindEager:
		f, o := l.matchEager(h)
		f.expectEager(h, o)
	case h.Kind() == wire.KindData:
		l.onData(h)
	case h.Kind() == wire.KindWriteData:
		l.onWriteData(h)
	case h.Length() > wire.MaxControl:
		l.violate("an oversized frame")
	case h.Length() > len(data):
		l.expectPooled(h)
	default:
		l.onControl(h, data[:h.Length()])
		return data[h.Length():]
	}
	return data
}

func (l *link) onControl(h wire.Header, body []byte) {
	switch h.Kind() {
	case wire.KindAnnounce:
		l.onAnnounce(h, body)
	case wire.KindFetch:
		l.onFetch(h)
	case wire.KindDone:
		l.onDone(h)
	case wire.KindWithdraw:
		l.onWithdraw(h)
	case wire.KindCredit:
		l.flow(h.Channel()).onCredit(h)
	case wire.KindRead, wire.KindWrite, wire.KindTouch:
		l.onAccess(h, body)
	case wire.KindAtomic:
		l.onAtomic(h, body)
	case wire.KindGoodbye:
		l.onGoodbye(h)
	case wire.KindAbort:
		l.onAbort(h)
	case wire.KindPutBack:
		l.onPutBack(h)
	default:
		l.violate("an unknown kind of frame")
	}
}

// takeReceive removes and returns the receive that a message goes to, or nil.
func (f *flow) takeReceive(h wire.Header, size int) *operation {
	switch {
	case !f.returned.hidden.Empty() && f.mustHide(h):
		return nil
	case h.Has(wire.Untagged):
		return f.takeUntagged(h.Tag(), size)
	}
	return f.space.tagged.Receives.Take(h.Tag(), f.link.from)
}

// An envelope is all that is known of a message, but its payload.
type envelope struct {
	flow     *flow
	header   wire.Header // of an eager or an announce frame
	size     int
	number   uint64 // orders those of one link
	putBacks uint8  // see putback.go
}

func (f *flow) envelope(h wire.Header, size int) envelope {
	f.link.in.messages++
	return envelope{flow: f, header: h, size: size, number: f.link.in.messages}
}

func (e *envelope) matchQueue() *matchQueue { return e.flow.space.queue(e.header.Has(wire.Untagged)) }

// bind gives a receive its message.
func (o *operation) bind(e envelope, claimed bool) {
	h, l := e.header, e.flow.link
	o.unindex()
	o.match.envelope, o.match.wanted, o.match.claimed, o.match.aborted = e, o.pattern(), claimed, false
	o.state, o.peer, o.tag, o.data, o.size, o.hasData = opMatched, l.from, h.Tag(), h.Data(), e.size, h.Has(wire.WithData)
	o.useLink(l)
	o.moved = 0
	if o.refuses(h) {
		o.room = 0
	}
	if !claimed {
		e.matchQueue().noteMatch(o)
	}
}

// The rest is for a payload that one copy cannot put in its place, as when it or
// its buffer is in pieces.

func (f *flow) receiveInSteps(h wire.Header, o *operation, payload []byte) {
	l := f.link
	if o != nil || l.err == nil {
		f.expectEager(h, o)
	}
	for len(payload) > 0 && l.err == nil {
		payload = l.absorb(payload)
	}
}

func (f *flow) expectEager(h wire.Header, o *operation) {
	l, size := f.link, h.Length()
	if o != nil {
		o.bind(f.envelope(h, size), false)
		o.enter(&l.active, opArriving)
	}
	switch {
	case !f.account.Affords(credit.Bytes, credit.Cost(size)):
		l.violate("a message beyond its credit")
	case o != nil:
		l.expect(h, o, min(size, o.room))
	default:
		l.expectPooled(h)
	}
}

// eagerEnded sends what the peer is owed for an eager message that was not stored.
func (f *flow) eagerEnded(h wire.Header, s wire.Status) {
	f.account.Owe(credit.Cost(h.Length()))
	if h.Length() <= f.link.via.raisedLimit || !f.deferCredit(h.Length()) {
		f.account.Repay()
	}
	if h.Has(wire.Ack) {
		f.link.reply(wire.Done(h.ID(), s))
	}
}

// expect sends the first keep bytes of a frame's payload to the buffers of o.
func (l *link) expect(h wire.Header, o *operation, keep int) {
	l.in.Expect(h)
	l.in.op, l.in.keep = o, keep
	if h.Length() == 0 {
		l.onPayloadEnd()
	}
}

func (l *link) expectPooled(h wire.Header) {
	l.in.pooled = l.loop.Buffers.Get(h.Length())
	l.expect(h, nil, h.Length())
}

// place returns where the next bytes go, or nil if they are not payload to keep.
func (in *input) place() []byte {
	switch {
	case in.keep == 0:
		return nil
	case in.op != nil:
		return in.op.ahead(in.keep)
	}
	return in.pooled[len(in.pooled)-in.keep:]
}

// placed notes that n bytes have been put at place.
func (l *link) placed(n int) {
	if l.in.op != nil {
		l.in.op.advance(n)
		l.activity++
	}
	l.in.keep -= n
	if l.in.Consume(n) {
		l.onPayloadEnd()
	}
}

// absorb takes payload, and returns the bytes after it.
func (l *link) absorb(data []byte) []byte {
	if place := l.in.place(); place != nil {
		n := copy(place, data)
		l.placed(n)
		return data[n:]
	}
	n := min(len(data), l.in.Left())
	if l.in.Consume(n) {
		l.onPayloadEnd()
	}
	return data[n:]
}

func (l *link) onPayloadEnd() {
	h, o, pooled := l.in.Header(), l.in.op, l.in.pooled
	l.in.op, l.in.pooled = nil, nil
	switch {
	case h.Kind() == wire.KindData:
		l.onDataEnd(h, o)
	case h.Kind() == wire.KindWriteData:
		l.onWriteDataEnd()
	case h.Kind() != wire.KindEager:
		l.onControl(h, pooled)
		l.loop.Buffers.Put(pooled)
	case o != nil:
		o.complete(nil)
		l.flow(h.Channel()).eagerEnded(h, wire.OK)
	default:
		l.flow(h.Channel()).onUnexpected(h, pooled)
	}
}
