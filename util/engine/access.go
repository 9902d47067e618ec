package engine

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/memory"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// This is the initiator's side of reads, writes and atomics.

const (
	readFlags   = postFlags | fabric.More | fabric.Fence
	writeFlags  = readFlags | fabric.Inject | fabric.WithData
	atomicFlags = readFlags | fabric.Ordered
)

// accesses are the remote accesses of one link. Each side may have as many under
// way as the other's Depth.
type accesses struct {
	queue   container.List[operation] // that wait for that credit
	started int
	serving int // of the peer's
}

func (ch *channel) Read(buf []byte, r fabric.RMAOp) error {
	return ch.readOrWrite(fabric.OpRead, readFlags, buf, &r)
}

func (ch *channel) Write(buf []byte, r fabric.RMAOp) error {
	return ch.readOrWrite(fabric.OpWrite, writeFlags, buf, &r)
}

func (ch *channel) readOrWrite(kind fabric.Op, allowed fabric.Flags, buf []byte, r *fabric.RMAOp) error {
	ch.loop.Lock()
	defer ch.loop.Unlock()
	o, err := ch.newAccess(&post{kind, r.Peer, r.Context, r.Flags, r.Counter, r.Request, buf, r.Rest}, allowed, r.Region, r.Offset)
	if err != nil {
		return err
	}
	o.data, o.want = r.Data, o.size
	o.flow.submit(o)
	return nil
}

func (ch *channel) Atomic(operand []byte, a fabric.AtomicOp) error {
	body, err := atomicBody(operand, &a)
	if err != nil {
		return err
	}
	ch.loop.Lock()
	defer ch.loop.Unlock()
	o, err := ch.newAccess(&post{fabric.OpAtomic, a.Peer, a.Context, a.Flags, a.Counter, a.Request, a.Result, nil}, atomicFlags, a.Region, a.Offset)
	if err != nil {
		return err
	}
	o.extra.owned, o.size, o.want = ch.loop.Buffers.Get(body.Len()), len(body.Operand), len(body.Operand)
	body.Put(o.extra.owned)
	o.flow.submit(o)
	return nil
}

// atomicBody checks an atomic, and returns what its target is to apply. It needs no lock.
func atomicBody(operand []byte, a *fabric.AtomicOp) (wire.AtomicBody, error) {
	body := wire.AtomicBody{Kind: a.Kind, Type: a.Type, Operand: operand, Compare: a.Compare}
	if err := memory.CheckAtomic(body, len(a.Result)); err != nil {
		return body, refusal(fabric.OpAtomic, a.Peer, err)
	}
	if a.Kind == fabric.AtomicRead {
		return memory.AsUpdate(a.Type, len(a.Result)), nil
	}
	return body, nil
}

func (ch *channel) newAccess(p *post, allowed fabric.Flags, region fabric.Handle, offset uint64) (*operation, error) {
	if err := ch.check(p, allowed); err != nil {
		return nil, refusal(p.kind, p.peer, err)
	}
	o, err := ch.newOutbound(p)
	if err != nil {
		return nil, refusal(p.kind, p.peer, err)
	}
	o.more().handle, o.extra.offset = region.Parts(), offset
	o.flow.link.peer.traffic.RemoteAccesses++
	return o, nil
}

func (o *operation) isDeviceAtomic() bool {
	return o.kind == fabric.OpAtomic && o.extra.handle.Access&fabric.RemoteDeviceAtomic != 0
}

func (l *link) startAccess(o *operation) {
	l.accesses.started++
	if t, ok := l.asTransfer(o); ok {
		l.move(o, t)
	} else {
		l.askTarget(o)
	}
}

// asTransfer describes an access for the device, if the device can be trusted to
// succeed. All others go to the target's engine, which says what is wrong.
func (l *link) asTransfer(o *operation) (t Transfer, ok bool) {
	x := o.extra
	h := &x.handle
	if l.via.mover == nil || h.Device == "" || len(h.Device) > MaxKey || o.size == 0 || !memory.Within(x.offset, uint64(o.size), h.Len) {
		return t, false
	}
	t = Transfer{Key: append(x.keyBuf[:0], h.Device...), Offset: x.offset, Len: o.size}
	switch o.kind {
	case fabric.OpRead:
		t.Kind, t.Local = Read, o.pieces
		return t, h.Access&fabric.RemoteRead != 0
	case fabric.OpWrite:
		t.Kind, t.Local = Write, o.pieces
		// Data needs a frame in any case, and a small write costs nothing more in that.
		rides := o.flags&fabric.WithData != 0 && o.size <= l.eagerLimit && l.version > handshake.Version1
		return t, h.Access&fabric.RemoteWrite != 0 && !rides
	}
	a, _ := wire.ParseAtomic(x.owned) // this side wrote it
	if !o.isDeviceAtomic() || !memory.DeviceAtomics.Has(a.Kind, a.Type) || o.size != deviceWord || x.offset%deviceWord != 0 {
		return t, false
	}
	t.Kind, t.Operand = FetchAdd, le.Uint64(a.Operand)
	if a.Kind == fabric.AtomicCompareSwap {
		t.Kind, t.Compare = CompareSwap, le.Uint64(a.Compare)
	}
	return t, true
}

// askTarget has the target's engine do an access.
func (l *link) askTarget(o *operation) {
	switch x := o.extra; o.kind {
	case fabric.OpWrite:
		l.stream(o)
		return
	case fabric.OpRead:
		l.queueAccess(wire.KindRead, o)
	default:
		var flags wire.Flags
		if o.room > 0 {
			flags = wire.Fetching
		}
		copy(l.queueControl(wire.Atomic(flags, len(x.owned), x.handle.Key, x.offset, o.wireID())), x.owned)
	}
	if o.room > 0 {
		o.enter(&l.active, opFetching)
	} else {
		o.enter(&l.active, opAwaiting)
	}
}

func (l *link) queueAccess(kind wire.Kind, o *operation) {
	var flags wire.Flags
	var data uint64
	if o.flags&fabric.WithData != 0 {
		flags, data = wire.WithData, o.data
	}
	h := wire.Access(kind, flags, o.flow.number, o.extra.handle.Key, o.extra.offset, o.wireID())
	wire.PutAccess(l.queueControl(h), o.size, data)
}
