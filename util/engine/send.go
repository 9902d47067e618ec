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

func (ep *endpoint) Send(buf []byte, s fabric.SendOp) error {
	ep.loop.Lock()
	err := ep.send(buf, &s)
	ep.loop.Unlock()
	return err
}

func (ch *openChannel) Send(buf []byte, s fabric.SendOp) error {
	ch.loop.Lock()
	err := ch.send(buf, &s)
	ch.loop.Unlock()
	return err
}

func (ch *channel) send(buf []byte, s *fabric.SendOp) error {
	mayShortcut := true
	if s.Flags&^fabric.Inject != 0 || len(buf) > maxInject || len(s.Rest) != 0 || s.Counter != nil || !ch.takes(s.Request) {
		if err := ch.checkSend(buf, s); err != nil {
			return refusal(fabric.OpSend, s.To, err)
		}
		mayShortcut = s.Flags&^shortcutFlags == 0 && len(s.Rest) == 0 && s.Counter == nil
	}
	if l := ch.ep.linkOf(s.To); l != nil && mayShortcut && l.flow(ch.number).trySend(ch, buf, s) {
		return nil
	}
	return ch.queueSend(buf, s)
}

func sendPost(buf []byte, s *fabric.SendOp) *post {
	return &post{fabric.OpSend, s.To, s.Context, s.Flags, s.Counter, s.Request, buf, s.Rest}
}

func (ch *channel) checkSend(buf []byte, s *fabric.SendOp) error {
	if err := checkUntagged(s.Flags, s.Tag); err != nil {
		return err
	}
	return ch.check(sendPost(buf, s), sendFlags)
}

// trySend is the shortcut. It sends a small message that has credit and nothing
// ahead of it, or adds a small inject to a burst. It reports false if it did neither.
func (f *flow) trySend(ch *channel, buf []byte, s *fabric.SendOp) bool {
	l, cost := f.link, credit.Cost(len(buf))
	out := &l.out
	if len(buf) > out.shortcutLimit || !f.credit.Has(credit.Bytes, cost) || f.pending != 0 && f.backedUp() {
		return false
	}
	req, quiet := ch.audience(s.Flags, s.Request)
	piggyback := f.account.Piggyback()
	h := wire.Eager(messageFlags(s.Flags), f.number, len(buf), s.Tag, s.Data, uint64(piggyback))

	switch {
	case quiet && s.Flags&fabric.Inject != 0 && len(buf) <= gatherSize && (out.Deferred() || out.burst.Follows(l.loop.Polls())):
		l.loop.DeferFlush(&out.Output)
		frame := out.Reserve(wire.HeaderSize + len(buf))
		h.Put(frame)
		l.noteInject(ch, s, len(buf))
		short.Copy(frame[wire.HeaderSize:], buf)
		if out.burst.Enough(out.Len()) {
			l.loop.FlushSoon(&out.Output)
		}
	case out.Len() > 0 || out.burst.Costly() && l.InBurst() || req == nil && !quiet && ch.sendCQ.full():
		return false
	case !l.sendNow(h, buf):
		return false
	case !quiet:
		c := ch.completion(req, ch.sendCQ, nil)
		c.Context, c.Peer, c.Tag, c.Data = s.Context, s.To, s.Tag, s.Data
		c.Len, c.Size, c.Offset, c.Op, c.HasData = len(buf), len(buf), 0, fabric.OpSend, false
	}
	f.credit.Spend(credit.Bytes, cost)
	f.account.Paid(piggyback)
	ch.ep.countSend(len(buf))
	return true
}

// sendNow hands one frame to the transport, past the empty output. If that takes
// only a part, the same frame must be queued next.
func (l *link) sendNow(h wire.Header, payload []byte) bool {
	out := &l.out
	if first, a, b, c := h.Words(); l.via.framer != nil && l.via.framer.SendFrame(first, a, b, c, payload) {
		out.burst.Sent(l.loop.Polls())
		return true
	}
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
func messageFlags(flags fabric.Flags) (onWire wire.Flags) {
	if flags&fabric.Untagged != 0 {
		onWire |= wire.Untagged
	}
	if flags&fabric.WithData != 0 {
		onWire |= wire.WithData
	}
	return onWire
}
