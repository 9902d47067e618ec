package engine

import (
	"bytes"
	"errors"
	"math"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// These are the calls that a simulated program makes.

func (n *simNode) insertName(who *identity) fabric.Peer {
	h, err := n.av.Insert(who.name)
	check(err)
	n.logf("insert node %d: %v", who.slot, h)
	n.learn(h, who)
	n.inserts[h]++
	return h
}

func (n *simNode) insert() { n.insertName(pick(n.simNet, n.nodes...).who) }

func (n *simNode) somePeer() (fabric.Peer, bool) {
	if len(n.handles) == 0 {
		return fabric.AnyPeer, false
	}
	recent := n.handles[max(0, len(n.handles)-pick(n.simNet, 3, 3, 100)):]
	return pick(n.simNet, recent...), true
}

func (n *simNode) remove() {
	if h, ok := n.somePeer(); ok && n.inserts[h] > 0 {
		n.logf("remove %v", h)
		if n.inserts[h]--; n.inserts[h] == 0 {
			n.disturb(n.known[h].slot, n.slot)
		}
		check(n.av.Remove(h))
	}
}

func (n *simNode) disconnect() {
	if h, ok := n.somePeer(); ok {
		n.logf("disconnect %v", h)
		n.disturb(n.known[h].slot, n.slot)
		n.checkRefusal(h, n.ep.Disconnect(h))
	}
}

// flap ends a link as soon as it is up, and makes the next at once.
func (n *simNode) flap() {
	h, ok := n.somePeer()
	if info, _ := n.ep.PeerInfo(h); !ok || info.State != fabric.LinkUp {
		return
	}
	n.sendTo(h)
	n.logf("disconnect %v", h)
	n.disturb(n.known[h].slot, n.slot)
	check(n.ep.Disconnect(h))
	n.sendTo(h)
}

func (n *simNode) open(number int) {
	if n.channels[number] != nil {
		return
	}
	n.logf("open channel %d", number)
	ch, err := n.ep.OpenChannel(fabric.ChannelConfig{Number: number, ReportLoss: number == 1, Handler: func(c fabric.Completion) {
		must(!n.handling, "handlers overlap")
		n.handling = true
		n.completed(number, c)
		if n.live() && !n.ep.closing && !n.calm && n.oneIn(4) {
			pick(n.simNet, (*simNode).send, (*simNode).recv)(n)
		}
		n.handling = false
	}})
	check(err)
	n.channels[number] = ch
}

func (n *simNode) openChannel() { n.open(1 + n.rng.IntN(simChannels-1)) }

func (n *simNode) closeChannel() {
	number := n.someChannel()
	if number == 0 {
		return
	}
	n.logf("close channel %d", number)
	for slot := range n.nodes {
		n.dropped[slot][n.slot][number] = true
	}
	for _, o := range n.ops {
		o.canceled = o.canceled || o.ch == n.channels[number] && o.flags&fabric.Inject == 0
	}
	check(n.channels[number].Close())
	n.channels[number] = nil
}

func (n *simNode) someChannel() int {
	if number := n.rng.IntN(simChannels); n.channels[number] != nil {
		return number
	}
	return 0
}

func (n *simNode) someSize() int {
	edge := pick(n.simNet, 0, 1, 64, 128, 1024, 4096, 16384) + n.rng.IntN(2)
	return min(n.largest, pick(n.simNet, 8, n.rng.IntN(100), n.rng.IntN(100), edge, n.rng.IntN(n.largest), n.largest))
}

func (n *simNode) someFlags(from ...fabric.Flags) (flags fabric.Flags) {
	for _, f := range from {
		if n.oneIn(7) {
			flags |= f
		}
	}
	return flags
}

// split cuts a buffer into a gather or scatter list, now and then.
func (n *simNode) split(b []byte) (first []byte, rest [][]byte) {
	for n.oneIn(4) {
		at := n.rng.IntN(len(b) + 1)
		b, rest = b[:at], slices.Insert(rest, 0, b[at:])
	}
	return b, rest
}

func (n *simNode) newOp(kind fabric.Op, number int, peer fabric.Peer) *simOp {
	n.clock++
	return &simOp{id: uint64(len(n.ops) + 1), order: n.clock, node: n, kind: kind, number: number, ch: n.channels[number], peer: peer}
}

// posted records the outcome of a post.
func (n *simNode) posted(o *simOp, err error) {
	n.logf("%v: %v", o, err)
	switch err {
	case nil:
		n.ops = append(n.ops, o)
		if o.counter != nil {
			n.counted++
		}
	case fabric.ErrAgain: //nolint:errorlint // it must be bare
		if o.flags&fabric.NotifyReady != 0 && (o.number > 0 || !n.ep.sendCQ.full()) {
			n.awaiting[o.number] = true
		}
	default:
		n.checkRefusal(o.peer, err)
	}
	if err != nil || o.flags&fabric.Inject != 0 {
		n.giveBack(o.buf)
	}
}

// outgoing gives a send or a write its payload and its options.
func (n *simNode) outgoing(o *simOp, size int) {
	o.size, o.buf = size, bytes.Clone(pattern(o.id, size))
	if n.oneIn(2) {
		o.flags |= n.someFlags(fabric.Quiet, fabric.More, fabric.Fence, fabric.NotifyReady)
	}
	if size <= maxInject {
		o.flags |= n.someFlags(fabric.Inject)
	}
	if n.oneIn(10) {
		o.counter = n.counter
	}
}

func (n *simNode) send() {
	if h, ok := n.somePeer(); ok {
		n.sendTo(h)
	}
}

func (n *simNode) sendTo(h fabric.Peer) {
	o := n.newOp(fabric.OpSend, n.someChannel(), h)
	if o.flags = n.someFlags(fabric.Untagged, fabric.Delivered); o.flags&fabric.Untagged == 0 {
		o.tag = n.rng.Uint64N(4)
	}
	n.outgoing(o, n.someSize())
	n.postSend(o)
}

func (n *simNode) postSend(o *simOp) {
	first, rest := n.split(o.buf)
	n.posted(o, o.ch.Send(first, fabric.SendOp{
		To: o.peer, Tag: o.tag, Data: o.id, Context: o.id, Flags: o.flags, Counter: o.counter, Rest: rest,
	}))
}

func (n *simNode) someMatch() *simOp {
	o := n.newOp(fabric.OpRecv, n.someChannel(), fabric.AnyPeer)
	if n.oneIn(3) {
		o.peer, _ = n.somePeer()
	}
	if o.flags = n.someFlags(fabric.Untagged); o.flags == 0 {
		o.tag, o.ignore = n.rng.Uint64N(4), pick[uint64](n.simNet, 0, 0, 1, 2, math.MaxUint64)
	}
	return o
}

func (n *simNode) recv() {
	if len(n.claims) > 0 && n.oneIn(2) {
		n.recvClaimed()
		return
	}
	o := n.someMatch()
	size := pick(n.simNet, n.largest, n.someSize())
	if o.flags&fabric.Untagged != 0 && size > 0 && n.oneIn(2) {
		o.flags |= fabric.Multi
	}
	o.flags |= n.someFlags(fabric.NotifyReady)
	n.posted(o, n.postRecv(o, size))
}

func (n *simNode) postRecv(o *simOp, size int) error {
	o.buf = bytes.Clone(blank[:size])
	first, r := o.buf, o.asked()
	if r.Context, r.Flags, r.Claimed = o.id, o.flags, o.ticket; o.flags&fabric.Multi != 0 {
		r.MinFree = min(size, pick(n.simNet, 0, 50))
	} else {
		first, r.Rest = n.split(o.buf)
	}
	return o.ch.Recv(first, r)
}

func (n *simNode) recvClaimed() {
	o := n.claims[0]
	o.id = uint64(len(n.ops) + 1)
	err := n.postRecv(o, pick(n.simNet, n.largest, n.someSize()))
	if err != fabric.ErrAgain { //nolint:errorlint // it must be bare
		n.claims = n.claims[1:]
	}
	if from := o.claimed.node.slot; (errors.Is(err, fabric.ErrNotFound) || errors.Is(err, fabric.ErrClosed)) && n.excused(from, n.slot, o.number) {
		return
	}
	n.posted(o, err)
}

func (n *simNode) peek() {
	o := n.someMatch()
	r := o.asked()
	if n.oneIn(2) {
		r.Flags |= fabric.Claim
	}
	n.asleep = false
	m, found, err := o.ch.Peek(r)
	n.logf("peek as %v: %+v, %v", o, m, err)
	if err != nil {
		must(n.troubled(o), "%v: peek fails for no reason: %v", o, err)
	}
	if !found {
		return
	}
	sent := n.checkMatch(o, m)
	if r.Flags&fabric.Claim != 0 {
		n.seen["claim"]++
		n.clock++ // handlers may have posted inside Peek
		o.ticket, o.claimed, o.order = m.Ticket, sent, n.clock
		n.claims = append(n.claims, o)
	}
}

// receiveAll posts a receive for the first message of each queue.
func (n *simNode) receiveAll() {
	for range n.claims {
		n.recvClaimed()
	}
	for number := range n.channels {
		for _, r := range []fabric.RecvOp{{Ignore: math.MaxUint64}, {Flags: fabric.Untagged}} {
			for before := -1; len(n.ops) > before; {
				before = len(n.ops)
				n.asleep = false
				_, found, err := n.channels[number].Peek(r)
				if check(err); found {
					o := n.newOp(fabric.OpRecv, number, fabric.AnyPeer)
					o.ignore, o.flags = r.Ignore, r.Flags
					n.posted(o, n.postRecv(o, pick(n.simNet, 200, n.largest)))
				}
			}
		}
	}
}

func (n *simNode) cancel() {
	var open []*simOp
	for _, o := range n.ops {
		if o.node == n && !o.ended && o.ch == n.channels[o.number] {
			open = append(open, o)
		}
	}
	if len(open) > 0 {
		pick(n.simNet, open[max(0, len(open)-6):]...).cancel()
	}
}

func (o *simOp) cancel() {
	if o.ch != o.node.channels[o.number] {
		return
	}
	err := o.ch.Cancel(o.id)
	o.node.logf("cancel %d: %v", o.id, err)
	if !errors.Is(err, fabric.ErrNotFound) {
		check(err)
		o.canceled = true
	}
}

func (n *simNode) register() {
	r := &simRegion{node: n, id: uint64(len(n.regions)), fixed: n.largest, rights: fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteAtomic}
	if n.oneIn(8) {
		r.rights = pick(n.simNet, fabric.RemoteRead, fabric.RemoteWrite, fabric.RemoteAtomic)
	}
	r.buf = slices.Concat(make([]byte, 8), pattern(r.id, r.fixed), blank[:3*n.largest])
	r.next = 8 + r.fixed
	cfg := fabric.RegionConfig{Access: r.rights, Context: r.id}
	if n.oneIn(3) {
		var err error
		cfg.Counter, err = n.ep.OpenCounter()
		check(err)
	}
	var err error
	r.Region, err = n.ep.Register(r.buf, cfg)
	check(err)
	n.region, n.regions = r, append(n.regions, r)
}

func (n *simNode) closeRegion() {
	n.logf("close region %d", n.region.id)
	check(n.region.Close())
	n.region.revoked()
	n.register()
}

func (n *simNode) access() {
	h, ok := n.somePeer()
	if !ok {
		return
	}
	o := n.newOp(pick(n.simNet, fabric.OpRead, fabric.OpWrite, fabric.OpWrite, fabric.OpAtomic), n.someChannel(), h)
	for _, r := range n.regions {
		if r.node.who == n.known[h] && (o.region == nil || !n.oneIn(8)) {
			o.region = r
		}
	}
	r, size := o.region, n.someSize()
	switch o.kind {
	case fabric.OpAtomic:
		o.size, o.flags, o.buf = 8, n.someFlags(fabric.Fence, fabric.More), bytes.Clone(blank[:pick(n.simNet, 0, 8)])
		n.posted(o, o.ch.Atomic([]byte{1, 7: 0}, fabric.AtomicOp{
			Peer: h, Region: r.Handle(), Kind: fabric.AtomicAdd, Type: fabric.Uint64, Result: o.buf, Context: o.id, Flags: o.flags,
		}))
		return
	case fabric.OpWrite: // each has a range of its own, or runs off the end
		o.offset, o.flags = r.next, pick(n.simNet, 0, 0, fabric.WithData)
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
	}
	post := o.ch.Read
	if o.kind == fabric.OpWrite {
		post = o.ch.Write
	}
	first, rest := n.split(o.buf)
	n.posted(o, post(first, fabric.RMAOp{
		Peer: h, Region: r.Handle(), Offset: uint64(o.offset), Data: o.id, Context: o.id, Flags: o.flags, Counter: o.counter, Rest: rest,
	}))
}
