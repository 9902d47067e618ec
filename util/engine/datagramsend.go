package engine

import (
	"errors"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A datagram going down waits in the endpoint's one queue. As on a link, the first
// of a burst leaves at once, and the rest leave together.

// One Send of the port has at most so many packets, and stops at so many bytes.
const (
	batchPackets = 128
	batchBytes   = 128 << 10
)

// A waiter is owed an OpReady.
type waiter struct {
	ch   *channel
	peer fabric.Peer
}

// send takes a send whose flags and buffers have been checked.
func (d *datagrams) send(ch *channel, buf []byte, s *fabric.SendOp) error {
	ep, size := d.ep, totalSize(buf, s.Rest)
	p, err := d.addressee(s.To, s.Flags, size)
	if err != nil || d.trySend(ch, p, buf, s) {
		return err
	}
	if s.Request == nil && ch.crowded(ch.sendCQ, isQuiet(s.Flags, s.Counter)) {
		return ch.refuseCrowded(s.Flags, s.To)
	}
	if s.Request == nil && d.used >= ep.cfg.SendQueue {
		if w := (waiter{ch, s.To}); s.Flags&fabric.NotifyReady != 0 && !slices.Contains(d.wantRoom, w) {
			d.wantRoom = append(d.wantRoom, w)
		}
		return ch.again()
	}

	o := ch.newOperation(fabric.OpSend, s.To, s.Context, s.Flags)
	o.tag, o.data, o.size = s.Tag, s.Data, size
	o.setBuffer(buf)
	o.addBuffers(s.Rest)
	o.setCounter(s.Counter)
	if s.Request != nil {
		s.Request.(*request).add(o)
	}
	if s.Flags&fabric.Inject != 0 {
		o.more().owned = ep.loop.Buffers.Get(size)
		o.replaceBy(o.extra.owned)
	}
	d.enqueue(o, p)
	return nil
}

// addressee returns the peer of a datagram that can be sent.
func (d *datagrams) addressee(to fabric.Peer, flags fabric.Flags, size int) (*peer, error) {
	p := d.ep.peer(to)
	switch {
	case flags&(fabric.Delivered|fabric.Transmitted|fabric.Detach) != 0:
		return nil, invalid("Delivered, Transmitted and Detach do not apply to a datagram")
	case size > d.largest:
		return nil, invalid("a datagram of %d bytes; the limit is %d (Limits.DatagramSize)", size, d.largest)
	case p == nil:
		return nil, fabric.ErrBadPeer
	case p.mailing == nil:
		return p, d.findWay(p)
	}
	return p, nil
}

func (d *datagrams) enqueue(o *operation, p *peer) {
	ep := d.ep
	o.takeRoom(&d.used)
	o.enter(&d.queue, opMailing)
	p.countSend(o.size)
	p.orphans++
	ep.pending++
	switch {
	case ep.pending >= batchPackets || d.used >= ep.cfg.SendQueue:
		d.Flush()
	case o.flags&fabric.More != 0:
		ep.loop.DeferFlush(&d.Output)
	case !d.Deferred() || !ep.loop.MayDefer():
		ep.loop.FlushSoon(&d.Output)
	}
}

// InBurst implements [progress.Flusher].
func (d *datagrams) InBurst() bool {
	return d.burst.Follows(d.ep.loop.Polls()) && d.ep.loop.MayDefer()
}

// Flush implements [progress.Flusher].
func (d *datagrams) Flush() {
	for !d.blocked && !d.queue.Empty() {
		d.stageQueue()
		sent, err := d.port.Send(d.staging, d.packets)
		d.blocked = err == nil && sent < len(d.packets)
		for range sent {
			d.endSend(d.queue.First(), nil)
		}
		if err != nil {
			d.endSend(d.queue.First(), err)
		}
		d.burst.Sent(d.ep.loop.Polls())
	}
}

// stageQueue makes packets of the first sends in the queue.
func (d *datagrams) stageQueue() {
	d.staging, d.packets = d.staging[:0], d.packets[:0]
	for o := d.queue.First(); o != nil && len(d.packets) < batchPackets && len(d.staging) < batchBytes; o = o.inList.Next() {
		d.stage(d.ep.knownPeer(o.peer).mailing, wire.Eager(messageFlags(o.flags), o.ch.number, o.size, o.tag, o.data, 0), o.pieces...)
	}
}

func (d *datagrams) stage(m *mailing, message wire.Header, pieces ...[]byte) {
	h, start := d.own, len(d.staging)
	data := slices.Grow(d.staging, wire.DatagramHeaderSize+message.Length())[:start+wire.DatagramHeaderSize]
	for _, piece := range pieces {
		data = append(data, piece...)
	}
	h.Flags, h.Channel, h.Key, h.Tag, h.Data = message.Flags(), message.Channel(), m.key, message.Tag(), message.Data()
	if i := slices.Index(d.keys, m.knownBy); i > 0 && i < len(d.ep.identity.Claims) { // whose first are in the order of the keys
		h.ReplyKey, h.Sender = m.knownBy, d.ep.identity.Claims[i]
	}
	h.Put(data[start:])
	d.staging, d.packets = data, append(d.packets, Packet{&m.to, len(data) - start})
}

// trySend is the shortcut, for a lone send that has no completion. If it fails, the queue's way finds out why.
func (d *datagrams) trySend(ch *channel, p *peer, buf []byte, s *fabric.SendOp) bool {
	if !isQuiet(s.Flags, nil) || s.Flags&fabric.More != 0 || s.Counter != nil || s.Request != nil || len(s.Rest) > 0 ||
		!d.queue.Empty() || d.blocked || d.InBurst() {
		return false
	}
	d.staging, d.packets = d.staging[:0], d.packets[:0]
	d.stage(p.mailing, wire.Eager(messageFlags(s.Flags), ch.number, len(buf), s.Tag, s.Data, 0), buf)
	if sent, _ := d.port.Send(d.staging, d.packets); sent == 0 {
		return false
	}
	p.countSend(len(buf))
	d.burst.Sent(d.ep.loop.Polls())
	return true
}

func (d *datagrams) writable() {
	d.blocked = false
	d.ep.loop.FlushSoon(&d.Output)
}

// endSend is complete for a datagram.
func (d *datagrams) endSend(o *operation, err error) {
	ep, ch, p := d.ep, o.ch, d.ep.knownPeer(o.peer)
	if o.moved = o.size; err != nil {
		o.moved = 0
		p.traffic.Errors++
		err = &fabric.OpError{Op: o.kind.String(), Peer: o.peer, Addr: p.mailing.to.Remote.String(), Err: err}
		if !errors.Is(err, fabric.ErrCanceled) && (o.request == nil || ep.closing) {
			ep.noteFailure(ch, o.peer, err, o.flags&fabric.Quiet != 0 && o.counter == nil)
		}
	}
	if o.counter != nil {
		o.counter.count(err)
	}
	if o.flags&fabric.Quiet == 0 || err != nil || o.request != nil {
		c := ch.completion(o.request, ch.sendCQ, err)
		c.Context, c.Peer, c.Tag, c.Data, c.Len, c.Size = o.context, o.peer, o.tag, o.data, o.moved, o.size
		c.Offset, c.Op, c.HasData = 0, fabric.OpSend, false
	}
	if o.request != nil {
		o.request.remove(o)
	}
	if o.hasRoom {
		d.used--
	}
	p.orphans--
	ep.pending--
	for _, f := range ep.flushes {
		f.ended(d.standFor(p), o.seq, ch.forFlush(err))
	}
	ep.recycle(o)
	if len(d.wantRoom) > 0 && d.used < ep.cfg.SendQueue {
		for _, w := range d.wantRoom {
			w.ch.raise(w.ch.sendCQ, fabric.Completion{Op: fabric.OpReady, Peer: w.peer})
		}
		d.wantRoom = d.wantRoom[:0]
	}
}

// abandon ends the sends that the medium had no room for within the linger time.
func (d *datagrams) abandon() {
	for o := range d.queue.All() {
		d.endSend(o, d.ep.lingerOver())
	}
}
