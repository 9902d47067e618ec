package engine

import (
	"cmp"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/memory"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// This is the target's side of reads, writes and atomics. Each is an operation
// until its answer has been sent, and a peer may have only Depth of them.

// served is what the operation of a peer's access has, and no other.
type served struct {
	region    *memory.Region[regionInfo] // while it is pinned
	status    wire.Status
	space     *space // where its completion goes, if it has data
	inNotices container.Node[operation]
}

// serve makes the operation for an access, and checks it against its region.
func (l *link) serve(h wire.Header, length int, rights fabric.Access) *operation {
	ep := l.ep
	if l.accesses.serving >= ep.cfg.Depth {
		l.violate("a remote access beyond its credit")
		return nil
	}
	l.accesses.serving++
	o := ep.newOperation(0, l.from, 0, 0)
	o.useLink(l)
	o.ch, o.remote, o.want = nil, h.ID(), length
	x := o.more()
	x.offset, x.status, x.region = h.Offset(), wire.BadKey, ep.dom.regions.Pin(h.Key(), ep.scope)
	if x.region != nil {
		var bytes []byte
		bytes, x.status = x.region.Slice(h.Offset(), length, rights)
		o.setBuffer(bytes)
	}
	return o
}

// unpin counts an access at its region, which it no longer touches.
func (o *operation) unpin(err error) {
	r := o.extra.region
	if r == nil {
		return
	}
	if c := r.Info.counter; c != nil && o.extra.status != wire.Canceled {
		if err != nil {
			err = &fabric.OpError{Op: "remote access", Peer: o.peer, Err: err}
		}
		c.count(err)
	}
	if err == nil && o.extra.status == wire.OK {
		t := o.link.ep.trafficOf(o.peer)
		t.Served++
		t.BytesServed += uint64(o.want)
	}
	r.Unpin()
	o.extra.region = nil
	o.dropBuffers()
}

// answer ends an access with its status.
func (l *link) answer(o *operation) {
	o.stopNoticing()
	if status := o.extra.status; status != wire.OK && status != wire.Canceled {
		l.ep.trafficOf(l.from).Denied++
	}
	o.unpin(statusErrors[o.extra.status])
	l.queueFrame(wire.Done(o.remote, o.extra.status))
	l.awaitSent(o)
}

// abortServed ends a write that is arriving, or a read that is being answered.
func (l *link) abortServed(o *operation) {
	if o == l.in.write {
		l.in.write = nil
	} else if o.lendsBytes() {
		l.out.CopyLent()
	}
	o.extra.status = cmp.Or(o.extra.status, wire.Canceled)
	l.answer(o)
}

func (l *link) finishServing(o *operation) {
	o.stopNoticing()
	o.unpin(l.err)
	l.accesses.serving--
	l.ep.recycle(o)
}

func (l *link) onAccess(h wire.Header, body []byte) {
	length, data, ok := wire.ParseAccess(body)
	if !ok || h.Kind() == wire.KindWrite && l.in.write != nil {
		l.violate("a malformed remote access")
		return
	}
	rights := fabric.RemoteRead
	switch {
	case h.Kind() == wire.KindRead && h.Has(wire.WithData):
		l.violate("a read with data")
		return
	case h.Kind() == wire.KindWrite || h.Has(wire.WithData):
		rights = fabric.RemoteWrite
	case h.Kind() == wire.KindTouch:
		rights = fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteDeviceAtomic // any of them
	}
	o := l.serve(h, length, rights)
	if o == nil {
		return
	}
	if h.Has(wire.WithData) {
		o.data, o.extra.space = data, l.flow(h.Channel()).space
	}
	switch {
	case h.Kind() == wire.KindRead && o.room > 0:
		l.stream(o)
	case h.Kind() == wire.KindWrite && o.want > 0:
		o.enter(&l.active, opArriving)
		l.in.write = o
	default:
		l.accessed(o)
	}
}

// onWriteData counts in o.size what has come, since a refused write's bytes do not
// move the cursor.
func (l *link) onWriteData(h wire.Header) {
	o, n := l.in.write, h.Length()
	if o == nil || n == 0 || n > o.want-o.size {
		l.violate("data beyond a write")
		return
	}
	o.size += n
	if o.extra.status != wire.OK {
		n = 0
	}
	l.expect(h, o, n)
}

func (l *link) onWriteDataEnd() {
	if o := l.in.write; o.size == o.want {
		l.in.write = nil
		l.accessed(o)
	}
}

// accessed ends an access whose bytes are in place. One that raises a completion
// waits until that has room, which holds back its initiator.
func (l *link) accessed(o *operation) {
	x := o.extra
	if x.space == nil || x.status != wire.OK {
		l.answer(o)
		return
	}
	o.enter(&l.active, opNoticing)
	x.inNotices.Owner = o
	x.space.notices.Push(&x.inNotices)
	x.space.retryNotices()
}

// retryNotices raises the completions of writes, as far as there is room for them.
func (s *space) retryNotices() {
	for o := range s.notices.All() {
		l, ch := o.link, s.owner
		if ch == nil && s == l.ep.space {
			ch = &l.ep.channel
		}
		switch room := ch != nil && !ch.recvCQ.full(); {
		case !room && !l.ep.closing:
			return
		case l.err != nil:
		case !room: // and none may ever come
			o.extra.status = wire.Dropped
			l.answer(o)
		default:
			ch.raise(ch.recvCQ, fabric.Completion{
				Op: fabric.OpRemoteWrite, Context: o.extra.region.Info.context, Peer: l.from, Data: o.data,
				Len: o.want, Size: o.want, Offset: int(o.extra.offset),
			})
			l.answer(o)
		}
	}
}

// endNotices is for Close. Only writes to the domain's regions can be left, since those stay open.
func (ep *endpoint) endNotices() {
	for _, o := range slices.Collect(ep.served.All()) {
		if o.state == opNoticing {
			o.extra.space.retryNotices()
		}
	}
}

func (o *operation) stopNoticing() {
	if o.state == opNoticing {
		o.extra.space.notices.Remove(&o.extra.inNotices)
	}
}

func (l *link) onAtomic(h wire.Header, body []byte) {
	a, ok := wire.ParseAtomic(body)
	if !ok || memory.CheckAtomic(a, 0) != nil {
		l.violate("a malformed atomic")
		return
	}
	o := l.serve(h, len(a.Operand), fabric.RemoteAtomic)
	if o == nil {
		return
	}
	if o.extra.status == wire.OK && !memory.Aligned(o.pieces[0], a.Type.Size()) {
		o.extra.status = wire.Misaligned
	}
	switch {
	case o.extra.status != wire.OK:
		l.answer(o)
	case h.Has(wire.Fetching):
		memory.Apply(a, o.pieces[0], l.queueControl(wire.Data(0, len(a.Operand), o.remote)))
		o.unpin(nil)
		l.awaitSent(o)
	default:
		memory.Apply(a, o.pieces[0], nil)
		l.answer(o)
	}
}

// cutOff ends the use that this endpoint's peers are making of a region that is closed.
func (ep *endpoint) cutOff(r *memory.Region[regionInfo]) {
	copied := map[*link]bool{}
	for o := range ep.served.All() {
		l := o.link
		if o.extra.region != r {
			continue
		}
		if o.lendsBytes() && !copied[l] {
			copied[l] = true
			l.out.CopyLent()
		}
		switch o.state {
		case opLeaving: // a read that has been answered in full
			o.unpin(nil)
		case opArriving:
			o.extra.status = wire.BadKey
			o.unpin(fabric.ErrBadKey)
			if l.in.op == o {
				l.in.keep = 0
			}
		default:
			o.extra.status = wire.BadKey
			l.answer(o)
		}
	}
}
