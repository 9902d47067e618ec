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
	sendFlags     = shortcutFlags | fabric.Delivered | fabric.More | fabric.Fence

	gatherSize = 256 // the largest inject that joins a burst with no operation
)

// Send is written twice, since a promoted method would copy the SendOp once more.

func (ep *endpoint) Send(buf []byte, s fabric.SendOp) error    { return ep.send(buf, &s) }
func (ch *openChannel) Send(buf []byte, s fabric.SendOp) error { return ch.send(buf, &s) }

func (ch *channel) send(buf []byte, s *fabric.SendOp) (err error) {
	ch.loop.Lock()
	req, _ := s.Request.(*request)
	l := ch.ep.linkOf(s.To)
	if s.Flags&^fabric.Inject != 0 || len(buf) > maxInject || len(s.Rest) != 0 || s.Counter != nil || ch.closed ||
		s.Request != nil && (req == nil || req.ch != ch) {
		err = ch.checkSend(buf, s)
		if err != nil || s.Flags&^shortcutFlags != 0 || len(s.Rest) != 0 || s.Counter != nil {
			l = nil
		}
		if s.Flags&fabric.Detach != 0 {
			req = nil // if it leaves now, it had room
		}
	}
	if (l == nil || !l.trySend(ch, buf, s, req)) && err == nil {
		err = ch.queueSend(buf, s)
	}
	ch.loop.Unlock()
	return err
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
func (l *link) trySend(ch *channel, buf []byte, s *fabric.SendOp, req *request) bool {
	out, f, cost := &l.out, l.flow(ch.number), credit.Cost(len(buf))
	if len(buf) > out.shortcutLimit || !f.credit.Has(credit.Bytes, cost) || f.pending != 0 && f.backedUp() {
		return false
	}
	piggyback := f.account.Piggyback()
	h := wire.Eager(messageFlags(s.Flags), f.number, len(buf), s.Tag, s.Data, uint64(piggyback))

	if s.Flags&(fabric.Inject|fabric.Report) == fabric.Inject && req == nil && len(buf) <= gatherSize &&
		(out.Deferred() || out.burst.Follows(l.loop.Polls())) {
		if !out.Deferred() || !out.Fits(wire.HeaderSize+len(buf)) || len(out.injects) == cap(out.injects) {
			l.prepareBurst(wire.HeaderSize + len(buf))
		}
		frame := out.Extend(wire.HeaderSize + len(buf))
		h.Put(frame)
		out.noteInject(ch, s, len(buf))
		if out.burst.Enough(out.Len()) {
			l.loop.FlushSoon(&out.Output)
		}
		short.Copy(frame[wire.HeaderSize:], buf)
	} else {
		reported := req != nil || s.Flags&(fabric.Quiet|fabric.Inject) == 0 || s.Flags&fabric.Report != 0
		if out.Len() > 0 || out.burst.Costly() && l.InBurst() || reported && req == nil && ch.sendCQ.full() {
			return false
		}
		if first, a, b, c := h.Words(); l.via.framer != nil && l.via.framer.SendFrame(first, a, b, c, buf) {
			out.burst.Sent(l.loop.Polls())
		} else if !l.sendNow(h, buf) {
			return false
		}
		if reported {
			c := ch.completion(req, ch.sendCQ, nil)
			c.Context, c.Peer, c.Tag, c.Data = s.Context, s.To, s.Tag, s.Data
			c.Len, c.Size, c.Offset, c.Op, c.HasData = len(buf), len(buf), 0, fabric.OpSend, false
		}
	}
	f.credit.Spend(credit.Bytes, cost)
	f.account.Paid(piggyback)
	l.ep.countSend(len(buf))
	return true
}

// sendNow hands one frame to the transport, past the empty output. If that takes
// only a part, the same frame must be queued next.
func (l *link) sendNow(h wire.Header, payload []byte) bool {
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
	return true
}

// A loneFrame is where sendNow builds what it sends.
type loneFrame struct {
	frame  [wire.HeaderSize + maxInject]byte
	pieces [2][]byte
}

// queueSend makes an operation of a send that has been checked.
func (ch *channel) queueSend(buf []byte, s *fabric.SendOp) error {
	o, err := ch.newOutbound(sendPost(buf, s))
	if err != nil {
		return refusal(fabric.OpSend, s.To, err)
	}
	o.tag, o.data = s.Tag, s.Data
	ch.ep.countSend(o.size)
	o.flow.submit(o)
	return nil
}

// startEager queues a message with its payload, if it is small and has credit.
func (f *flow) startEager(o *operation) bool {
	l, cost := f.link, credit.Cost(o.size)
	if o.size > l.eagerLimit || !f.credit.Has(credit.Bytes, cost) {
		return false
	}
	f.credit.Spend(credit.Bytes, cost)
	if flags := messageFlags(o.flags); o.flags&fabric.Delivered != 0 {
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

func (ep *endpoint) countSend(size int) {
	ep.stats.Sends++
	ep.stats.BytesSent += uint64(size)
}

// messageFlags are the flags of a send that its receiver needs.
func messageFlags(flags fabric.Flags) wire.Flags {
	untagged, withData := flags&fabric.Untagged/fabric.Untagged, flags&fabric.WithData/fabric.WithData // each 0 or 1
	return wire.Flags(untagged)*wire.Untagged | wire.Flags(withData)*wire.WithData
}
