package engine

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/sendbuf"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

const (
	cacheLine   = 64
	copyLimit   = 1024    // a queued payload up to this size is copied, not lent
	maxData     = 1 << 20 // the largest payload of a data frame that this side sends
	flushRounds = 4       // calls of Send before other links get a turn
)

// output is what a link has yet to hand to its transport, and who waits for that.
type output struct {
	sendbuf.Buffer
	progress.Output
	ready         bool // the link is up, and the transport may take more
	shortcutLimit int  // the largest message for trySend; -1 unless it is ready
	joinLimit     int  // a lone payload up to this size is joined to its header
	batch         int  // see Traits
	burst         sendbuf.Burst
	promised      sendbuf.Position // the end of the last message that has succeeded
	expended      sendbuf.Position // the same, on expendable channels

	injects []inject                  // by their ends
	counted int                       // those before this are among the link's pending
	leaving container.List[operation] // likewise
	bulk    container.List[operation] // with payload still to be queued

	replies    int // since repliesEnd was sent
	repliesEnd sendbuf.Position
}

// An inject is what is kept of one that trySend put in the output, to report a failure.
type inject struct {
	ch                 *channel
	context, tag, data uint64
	seq                uint64 // once it is counted
	size               int
	end                sendbuf.Position
}

func (out *output) noteInject(ch *channel, h wire.Header, context uint64) {
	n := len(out.injects)
	out.injects = out.injects[:n+1]
	i := &out.injects[n]
	i.ch, i.context, i.tag, i.data, i.size, i.end = ch, context, h.Tag(), h.Data(), h.Length(), out.End()
}

// canGather reports whether prepareBurst has nothing to do.
func (out *output) canGather(n int) bool {
	return out.Deferred() && out.Fits(n) && len(out.injects) < cap(out.injects)
}

// prepareBurst leaves the output for the next poll, and makes room in it for an
// inject whose frame has n bytes.
func (l *link) prepareBurst(n int) {
	out, spare := &l.out, &l.ep.spareInjects
	l.loop.DeferFlush(&out.Output)
	out.MakeRoom(n)
	if last := len(*spare) - 1; out.injects == nil && last >= 0 {
		out.injects, *spare = (*spare)[last], (*spare)[:last]
	}
	out.injects = slices.Grow(out.injects, 1)
}

// countInjects makes those that a flush has left count as pending, so that
// Endpoint.Flush and Close wait for them.
func (l *link) countInjects() {
	for out := &l.out; out.counted < len(out.injects); out.counted++ {
		out.injects[out.counted].seq = l.ep.seq
		l.pending++
		l.ep.pending++
	}
}

// releaseIfIdle gives back the memory of an empty output, so that an idle link holds none.
func (l *link) releaseIfIdle() {
	const keptLists = 64
	out, spare := &l.out, &l.ep.spareInjects
	if out.Len() > 0 || out.Deferred() || len(out.injects) > 0 {
		return
	}
	out.Release()
	if out.injects != nil && len(*spare) < keptLists {
		*spare = append(*spare, out.injects)
	}
	out.injects = nil
}

// failInjects reports the injects that a dead link has not sent.
func (l *link) failInjects() {
	ep := l.ep
	l.countInjects()
	for _, i := range l.out.injects {
		err := &fabric.OpError{Op: fabric.OpSend.String(), Peer: l.from, Addr: l.describe(), Err: l.err}
		ep.trafficOf(l.from).Errors++
		i.ch.raise(i.ch.sendCQ, fabric.Completion{
			Op: fabric.OpSend, Context: i.context, Peer: l.from, Tag: i.tag, Data: i.data, Size: i.size, Err: err,
		})
		ep.noteFailure(i.ch, l.from, err, true)
		l.outboundEnded(i.seq, i.ch.forFlush(err))
	}
}

// queueFrame queues a header. The caller queues its payload next.
func (l *link) queueFrame(h wire.Header) {
	h.Put(l.out.Reserve(wire.HeaderSize))
	l.flushSoon()
}

// queueControl queues a frame, and returns its payload to be filled in.
func (l *link) queueControl(h wire.Header) []byte {
	l.queueFrame(h)
	return l.out.Reserve(h.Length())
}

// reply queues a frame that the peer caused. Credit bounds those of an honest
// peer, and one that sends on without reading them loses its link.
func (l *link) reply(h wire.Header) {
	if l.err != nil {
		return
	}
	out, cfg := &l.out, &l.ep.cfg
	if out.Sent(out.repliesEnd) {
		out.replies, out.repliesEnd = 0, out.End()+wire.HeaderSize
	}
	out.replies++
	if out.replies > 4*cfg.Announcements+len(l.flows)*(cfg.Window/32+8*cfg.Depth) {
		l.violate("it keeps sending, and reads no answers")
		return
	}
	l.queueFrame(h)
}

// queuePayload queues the next n bytes of an operation.
func (l *link) queuePayload(o *operation, n int) {
	for n > 0 {
		piece := o.ahead(n)
		if len(piece) > copyLimit && o.flags&fabric.Inject == 0 {
			l.out.Lend(piece)
		} else {
			copy(l.out.Reserve(len(piece)), piece)
		}
		o.advance(len(piece))
		n -= len(piece)
	}
}

// awaitSent notes that the operation's last byte is the output's last.
func (l *link) awaitSent(o *operation) {
	o.end = l.out.End()
	o.enter(&l.out.leaving, opLeaving)
}

// stream queues o.want bytes of an operation, a batch at a time, so that small
// frames can pass between them.
func (l *link) stream(o *operation) {
	o.enter(&l.out.bulk, opStreaming)
	l.flushSoon()
}

// hasBatch reports whether there is payload to queue. The peer reads none that follows a goodbye,
// so its send must not succeed.
func (l *link) hasBatch() bool { return !l.out.bulk.Empty() && l.delivery.goodbyeEnd == 0 }

func (l *link) queueBatch() {
	for out := &l.out; l.hasBatch() && out.Len() < out.batch; {
		o := out.bulk.First()
		n := min(o.want-o.moved, out.batch, maxData)
		h := wire.Data(0, n, o.remote)
		if o.awaitsDone() {
			h = wire.Data(wire.Ack, n, o.remote)
		}
		if o.kind == fabric.OpWrite {
			h = wire.WriteData(n)
			if !o.extra.opened {
				o.extra.opened = true
				l.queueAccess(wire.KindWrite, o)
			}
		}
		if n > 0 || o.kind == fabric.OpSend {
			h.Put(out.Reserve(wire.HeaderSize))
			l.queuePayload(o, n)
		}
		l.activity++
		if o.moved == o.want {
			l.awaitSent(o)
		}
	}
}

// flushSoon has the output sent when the present call ends, unless it has been left
// for the next poll and is still small.
func (l *link) flushSoon() {
	if !l.out.Deferred() || l.out.Len() >= sendbuf.CostlyBurst {
		l.loop.FlushSoon(&l.out.Output)
	}
}

// InBurst implements [progress.Flusher].
func (l *link) InBurst() bool {
	out := &l.out
	return out.burst.Costly() && !out.burst.Enough(out.Len()) && out.bulk.Empty() && l.followsClosely()
}

// followsClosely reports whether a send now would be part of a burst, and may wait
// for the rest of it.
func (l *link) followsClosely() bool {
	return (l.out.burst.Follows(l.loop.Polls()) || l.loop.OthersWoken()) && l.loop.MayDefer()
}

// mayFollow is false for most sends that followsClosely is, and needs no call.
func (l *link) mayFollow() bool {
	return l.out.burst.NoPollSince(l.loop.Polls()) || l.loop.OthersWoken()
}

// Flush hands the output to the transport.
func (l *link) Flush() {
	out := &l.out
	for round := 0; out.ready && (out.Len() > 0 || l.hasBatch()); round++ {
		if round == flushRounds {
			l.loop.DeferFlush(&out.Output)
			break
		}
		l.queueBatch()
		pieces, offered := out.Offer()
		n := 0
		if offered > 0 { // or else sendPieces has given it all
			n = l.via.Send(pieces)
		}
		if out.burst.Costly() && !l.loop.Polling() {
			out.burst.Sent(l.loop.Polls())
		}
		if n < offered {
			l.block()
		}
		out.Taken(n)
		l.endSent()
	}
	l.countInjects()
	l.releaseIfIdle()
}

// endSent moves on the injects and operations whose bytes the transport has.
func (l *link) endSent() {
	out := &l.out
	gone := out.Given()
	if h := l.via.holder; h != nil {
		gone -= min(gone, sendbuf.Position(h.Held()))
	}
	sent := len(out.injects)
	for sent > 0 && out.injects[sent-1].end > gone {
		sent--
	}
	for _, i := range slices.Backward(out.injects[:sent]) {
		if out.promise(i.ch, i.end) {
			break
		}
	}
	for _, i := range out.injects[:min(sent, out.counted)] {
		out.counted--
		l.outboundEnded(i.seq, nil)
	}
	out.injects = out.injects[:copy(out.injects, out.injects[sent:])]

	for o := out.leaving.First(); o != nil && o.end <= gone; o = out.leaving.First() {
		switch {
		case o.ch == nil:
			l.finishServing(o)
		case o.kind == fabric.OpWrite || o.awaitsDone():
			o.enter(&l.active, opAwaiting)
		case o.flags&fabric.Transmitted != 0:
			l.awaitHost(o)
		default:
			out.promise(o.ch, o.end)
			o.complete(nil)
		}
	}
}

// block waits for Conn.Writable. A port that was armed has to be armed anew for that.
func (l *link) block() {
	l.out.ready, l.out.shortcutLimit = false, -1
	l.loop.WakePoller()
}

func (l *link) unblock() {
	l.out.ready, l.out.shortcutLimit = true, l.via.raisedLimit
	l.flushSoon()
}
