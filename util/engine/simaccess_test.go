package engine

import (
	"bytes"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// These are the regions and the remote accesses of a simulated program.

func (n *simNode) openCounter(ofDomain bool) fabric.Counter {
	open := n.ep.OpenCounter
	if ofDomain {
		open = n.dom.OpenCounter
	}
	c, err := open()
	check(err)
	return c
}

func (n *simNode) register() {
	r := &simRegion{node: n, id: uint64(len(n.regions)), fixed: n.largest, rights: fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteAtomic}
	register, ofDomain := n.ep.Register, n.oneIn(4)
	switch {
	case n.oneIn(8):
		r.rights = pick(n.simNet, fabric.RemoteRead, fabric.RemoteWrite, fabric.RemoteAtomic)
	case n.direct && !ofDomain && n.oneIn(2):
		r.rights = fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteDeviceAtomic
	}
	if ofDomain {
		register = n.dom.Register
	}
	r.buf = slices.Concat(make([]byte, 8), pattern(r.id, r.fixed), blank[:3*n.largest])
	r.next = 8 + r.fixed
	if n.oneIn(3) {
		r.counter = n.openCounter(ofDomain || n.oneIn(2))
	}
	var err error
	r.Region, err = register(r.buf, fabric.RegionConfig{Access: r.rights, Context: r.id, Counter: r.counter})
	check(err)
	n.logf("region %d, rights %#x; of the domain: %v", r.id, uint8(r.rights), ofDomain)
	n.region, n.regions = r, append(n.regions, r)
}

func (r *simRegion) pinned() bool {
	if d, ok := r.Region.(*domainRegion); ok {
		return d.mem.Pinned()
	}
	return r.Region.(*region).mem.Pinned()
}

func (n *simNode) closeRegion() {
	n.logf("close region %d", n.region.id)
	check(n.region.Close())
	n.region.revoked()
	n.register()
}

// newAccess aims an operation at one of the peer's regions, most often the open one.
func (n *simNode) newAccess(kind fabric.Op, number int, h fabric.Peer) *simOp {
	o := n.newOp(kind, number, h)
	for _, r := range n.regions {
		if r.node.who == n.known[h] && (o.region == nil || !n.oneIn(8)) {
			o.region = r
		}
	}
	return o
}

// atomics posts a few in a row, so that their order shows.
func (n *simNode) atomics() {
	if h, ok := n.somePeer(); ok {
		number := n.someChannel()
		for range 3 {
			n.postAtomic(n.newAccess(fabric.OpAtomic, number, h))
		}
	}
}

func (n *simNode) postAtomic(o *simOp) {
	o.size, o.flags = 8, n.someFlags(fabric.Fence, fabric.More)|pick(n.simNet, 0, fabric.Ordered)
	a, operand := fabric.AtomicOp{Kind: fabric.AtomicAdd, Type: fabric.Uint64}, []byte{1, 7: 0}
	o.buf = bytes.Clone(blank[:pick(n.simNet, 0, 8, 8)])
	if len(o.buf) > 0 && n.oneIn(3) {
		a.Kind, operand, o.readOnly = fabric.AtomicRead, nil, true
	}
	n.joinRound(o)
	a.Peer, a.Region, a.Result, a.Context, a.Flags, a.Request = o.peer, o.region.Handle(), o.buf, o.id, o.flags, o.request()
	n.posted(o, o.ch.Atomic(operand, a))
}

func (n *simNode) access() {
	h, ok := n.somePeer()
	if !ok {
		return
	}
	o := n.newAccess(pick(n.simNet, fabric.OpRead, fabric.OpWrite, fabric.OpWrite, fabric.OpAtomic), n.someChannel(), h)
	r, size, post := o.region, n.someSize(), o.ch.Read
	switch o.kind {
	case fabric.OpAtomic:
		n.postAtomic(o)
		return
	case fabric.OpWrite: // each has a range of its own, or runs off the end
		o.offset, post = r.next, o.ch.Write
		if !n.passive[r.node.slot] && n.oneIn(3) {
			o.flags = fabric.WithData
		}
		if r.next+size <= len(r.buf) {
			r.next += size
		}
		n.outgoing(o, size)
	default:
		o.offset = pick(n.simNet, 8, 8, 8+n.rng.IntN(r.fixed-size+1), len(r.buf)+1-size)
		for _, w := range n.ops[max(0, len(n.ops)-8):] {
			if w.kind == fabric.OpWrite && w.ch == o.ch && w.peer == h && w.region == r {
				o.after, o.offset, size, o.flags = w, w.offset, w.size, fabric.Fence
			}
		}
		o.size, o.buf = size, bytes.Clone(blank[:size])
		n.joinRound(o)
	}
	first, rest := n.split(o.buf)
	n.posted(o, post(first, fabric.RMAOp{
		Peer: h, Region: r.Handle(), Offset: uint64(o.offset), Data: o.id, Context: o.id, Flags: o.flags,
		Counter: o.counter, Rest: rest, Request: o.request(),
	}))
}
