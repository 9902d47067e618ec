package engine

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/short"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A message going down. If it can leave now, trySend sends it and no record is
// made. Otherwise it is an operation in its flow, until startEager or announce
// puts it in the link's output.

const (
	// shortcutFlags are those that trySend can honour.
	shortcutFlags = postFlags | fabric.Untagged | fabric.Inject | fabric.WithData
	sendFlags     = shortcutFlags | fabric.Delivered | fabric.Transmitted | fabric.More | fabric.Fence

	gatherSize = 256 // the largest inject that joins a burst with no operation
)

// Send is written twice, since a promoted method would copy the SendOp once more.

func (ep *endpoint) Send(buf []byte, s fabric.SendOp) error    { return ep.send(buf, &s) }
func (ch *openChannel) Send(buf []byte, s fabric.SendOp) error { return ch.send(buf, &s) }

func (ch *channel) send(buf []byte, s *fabric.SendOp) error {
	ch.loop.Lock()
	if s.Flags&^fabric.Inject != 0 || len(buf) > maxInject || len(s.Rest) != 0 || s.Counter != nil || ch.closed ||
		s.Request != nil && !ch.owns(s.Request) {
		if err := ch.checkSend(buf, s); err != nil {
			ch.loop.Unlock()
			return err
		}
		if s.Flags&^shortcutFlags != 0 || len(s.Rest) != 0 || s.Counter != nil {
			return ch.queueSend(buf, s)
		}
	}
	f := ch.recent
	if f == nil || f.to != s.To {
		f = ch.flowTo(s.To)
	}
	if f == nil || !f.trySend(ch, buf, s) {
		return ch.queueSend(buf, s)
	}
	ch.loop.Unlock()
	return nil
}

// flowTo returns the channel's flow to a peer, or nil if there is no link.
func (ch *channel) flowTo(p fabric.Peer) *flow {
	ch.recent = nil
	if l := ch.ep.linkOf(p); l != nil {
		ch.recent = l.flow(ch.number)
	}
	return ch.recent
}

func sendPost(buf []byte, s *fabric.SendOp) *post {
	return &post{fabric.OpSend, s.To, s.Context, s.Flags, s.Counter, s.Request, buf, s.Rest}
}

func (ch *channel) checkSend(buf []byte, s *fabric.SendOp) error {
	err := checkUntagged(s.Flags, s.Tag)
	if err == nil {
		err = ch.check(sendPost(buf, s), sendFlags)
	}
	if err != nil {
		return refusal(fabric.OpSend, s.To, err)
	}
	return nil
}

// trySend is the shortcut. It sends a small message that has credit and nothing
// ahead of it, or adds a small inject to a burst. It reports false if it did neither.
func (f *flow) trySend(ch *channel, buf []byte, s *fabric.SendOp) bool {
	l, cost, piggyback := f.link, credit.Cost(len(buf)), f.account.Piggyback()
	out := &l.out
	if len(buf) > out.shortcutLimit || !f.credit.Has(credit.Bytes, cost) || f.pending != 0 && f.backedUp() {
		return false
	}
	h := wire.Eager(messageFlags(s.Flags), f.number, len(buf), s.Tag, s.Data, uint64(piggyback))
	size, sent := wire.HeaderSize+len(buf), false
	switch {
	case s.Flags&(fabric.Inject|fabric.Report) != fabric.Inject || takerOf(s) != nil:
		sent = l.sendAndComplete(ch, h, buf, s)
	case len(buf) <= gatherSize && out.canGather(size):
		f.charge(cost, piggyback, len(buf))
		frame := out.Extend(size)
		h.Put(frame)
		out.noteInject(ch, h, s.Context)
		short.Copy(frame[wire.HeaderSize:], buf)
		if out.burst.Enough(out.Len()) {
			l.Flush()
		}
		return true
	case len(buf) <= gatherSize && (out.Deferred() || l.mayFollow() && l.followsClosely()):
		l.prepareBurst(size)
		return f.trySend(ch, buf, s)
	default:
		sent = l.sendNow(h, buf)
	}
	if sent {
		f.charge(cost, piggyback, len(buf))
		out.Pass(size)
		out.promise(ch, out.End())
	}
	return sent
}

// charge accounts for a message that trySend has taken.
func (f *flow) charge(cost, piggyback, size int) {
	f.link.peer.countSend(size)
	f.credit.Spend(credit.Bytes, cost)
	f.account.Paid(piggyback)
}

// takerOf returns the request that takes the completion of a send that has room, or nil.
func takerOf(s *fabric.SendOp) fabric.Request {
	if s.Flags&fabric.Detach != 0 {
		return nil
	}
	return s.Request
}

// sendAndComplete is sendNow for a send whose success somebody may hear of.
func (l *link) sendAndComplete(ch *channel, h wire.Header, buf []byte, s *fabric.SendOp) bool {
	req, _ := takerOf(s).(*request)
	quiet := req == nil && s.Flags&fabric.Quiet != 0
	if req == nil && !quiet && ch.sendCQ.full() || !l.sendNow(h, buf) {
		return false
	}
	if !quiet {
		c := ch.completion(req, ch.sendCQ, nil)
		c.Context, c.Peer, c.Tag, c.Data = s.Context, s.To, s.Tag, s.Data
		c.Len, c.Size, c.Offset, c.Op, c.HasData = len(buf), len(buf), 0, fabric.OpSend, false
	}
	return true
}

// sendNow hands one frame to the transport, if nothing is ahead of it and it is not
// part of a burst.
func (l *link) sendNow(h wire.Header, payload []byte) bool {
	out := &l.out
	if out.Len() > 0 || out.burst.Costly() && l.InBurst() {
		return false
	}
	if first, a, b, c := h.Words(); l.via.framer != nil && l.via.framer.SendFrame(first, a, b, c, payload) {
		out.burst.Sent(l.loop.Polls())
		return true
	}
	return l.sendPieces(h, payload)
}

// sendPieces is the rest of sendNow. If the transport takes only a part of the
// frame, or holds it, the same frame must be queued next.
func (l *link) sendPieces(h wire.Header, payload []byte) bool {
	out := &l.out
	lone := &l.ep.lone
	h.Put(lone.frame[:])
	pieces := append(lone.pieces[:0], lone.frame[:wire.HeaderSize])
	if len(payload) <= out.joinLimit {
		pieces[0] = append(pieces[0], payload...)
	} else {
		pieces = append(pieces, payload)
	}
	n := l.via.Send(pieces)
	lone.pieces[1] = nil
	out.burst.Sent(l.loop.Polls())
	if n < wire.HeaderSize+len(payload) {
		out.Skip(n)
		l.block()
		return false
	}
	if l.via.holder != nil { // an operation is to wait for the release
		out.Skip(n)
		return false
	}
	return true
}

// A loneFrame is where sendPieces builds what it sends.
type loneFrame struct {
	frame  [wire.HeaderSize + maxInject]byte
	pieces [2][]byte
}

// queueSend makes an operation of a send that has been checked. It releases the lock.
func (ch *channel) queueSend(buf []byte, s *fabric.SendOp) error {
	defer ch.loop.Unlock()
	if d := ch.ep.datagrams; d != nil {
		if err := d.send(ch, buf, s); err != nil {
			return refusal(fabric.OpSend, s.To, err)
		}
		return nil
	}
	o, err := ch.newOutbound(sendPost(buf, s))
	if err != nil {
		return refusal(fabric.OpSend, s.To, err)
	}
	o.tag, o.data = s.Tag, s.Data
	o.flow.link.peer.countSend(o.size)
	o.flow.submit(o)
	return nil
}

// startEager queues a message with its payload, if it is small and has credit.
func (f *flow) startEager(o *operation) bool {
	l, cost := f.link, credit.Cost(o.size)
	if !f.mayGoEager(o.size) || !f.credit.Has(credit.Bytes, cost) {
		return false
	}
	f.credit.Spend(credit.Bytes, cost)
	if flags := messageFlags(o.flags); o.awaitsDone() {
		l.queueFrame(wire.Eager(flags|wire.Ack, f.number, o.size, o.tag, o.data, o.wireID()))
	} else {
		piggyback := f.account.Piggyback()
		f.account.Paid(piggyback)
		l.queueFrame(wire.Eager(flags, f.number, o.size, o.tag, o.data, uint64(piggyback)))
	}
	l.queuePayload(o, o.size)
	l.awaitSent(o)
	return true
}

// awaitsDone reports whether a send in frames needs the peer's answer.
func (o *operation) awaitsDone() bool {
	return o.flags&fabric.Delivered != 0 || o.kept || o.flags&fabric.Transmitted != 0 && o.link.via.tracker == nil
}

// messageFlags are the flags of a send that its receiver needs.
func messageFlags(flags fabric.Flags) wire.Flags {
	untagged, withData := flags&fabric.Untagged/fabric.Untagged, flags&fabric.WithData/fabric.WithData // each 0 or 1
	return wire.Flags(untagged)*wire.Untagged | wire.Flags(withData)*wire.WithData
}
