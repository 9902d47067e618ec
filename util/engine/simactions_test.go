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
			n.forsaken[n.known[h].slot][n.slot] = true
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
		must(!n.closed, "node %d: a handler runs after Close", n.slot)
		n.handling = true
		n.completed(number, c)
		if n.live() && !n.ep.closing && !n.calm && n.oneIn(4) {
			pick(n.simNet, (*simNode).send, (*simNode).recv)(n)
		}
		if n.scheduler.current != nil && n.oneIn(4) {
			n.seen["handler was preempted"]++
			n.scheduler.YieldGoroutine()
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
		o.canceled = o.canceled || o.ch == n.channels[number] && (o.flags&fabric.Inject == 0 || o.detached())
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
		if o.round != nil {
			o.round.ops = append(o.round.ops, o)
		}
	case fabric.ErrAgain: //nolint:errorlint // it must be bare
		must(o.round == nil, "%v: refused for room, though it names a request", o)
		q := n.ep.sendCQ
		if o.kind == fabric.OpRecv {
			q = n.ep.recvCQ
		}
		if o.flags&fabric.NotifyReady != 0 && (o.number > 0 || !q.full()) {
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
	if o.flags&fabric.Quiet == 0 {
		o.flags |= n.someFlags(fabric.Report)
	}
	n.joinRound(o)
}

func (n *simNode) send() {
	if h, ok := n.somePeer(); ok {
		n.sendTo(h)
	}
}

func (n *simNode) sendTo(h fabric.Peer) {
	if n.passive[n.known[h].slot] {
		return
	}
	o := n.newOp(fabric.OpSend, n.someChannel(), h)
	if o.flags = n.someFlags(fabric.Untagged, fabric.Delivered, fabric.Transmitted, fabric.WithData); n.wild && n.oneIn(3) {
		o.flags |= fabric.Untagged
	} else if o.flags&fabric.Untagged == 0 {
		o.tag = n.rng.Uint64N(4)
	}
	n.outgoing(o, n.someSize())
	n.postSend(o)
}

// burst injects small messages with no poll between them, so that they leave together.
func (n *simNode) burst() {
	h, ok := n.somePeer()
	if !ok || n.passive[n.known[h].slot] {
		return
	}
	number := n.someChannel()
	for range 2 + n.rng.IntN(8) {
		o := n.newOp(fabric.OpSend, number, h)
		o.flags, o.tag, o.size = fabric.Inject|n.someFlags(fabric.WithData), n.rng.Uint64N(4), pick(n.simNet, 0, 8, 8, 100, gatherSize)
		o.buf = bytes.Clone(pattern(o.id, o.size))
		n.postSend(o)
	}
	if l := n.ep.linkOf(h); l != nil && len(l.out.injects) > 1 {
		n.seen["gathered injects"]++
	}
}

func (n *simNode) postSend(o *simOp) {
	first, rest := n.split(o.buf)
	n.posted(o, o.ch.Send(first, fabric.SendOp{
		To: o.peer, Tag: o.tag, Data: o.id, Context: o.id, Flags: o.flags, Counter: o.counter, Rest: rest, Request: o.request(),
	}))
}

func (n *simNode) someMatch() *simOp {
	o := n.newOp(fabric.OpRecv, n.someChannel(), fabric.AnyPeer)
	if n.wild && !n.oneIn(3) {
		o.flags = pick(n.simNet, 0, fabric.Untagged)
		if o.flags == 0 {
			o.ignore = math.MaxUint64
		}
		return o
	}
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
	if n.server && o.flags&fabric.Untagged != 0 {
		size *= 3
	}
	if o.flags&fabric.Untagged != 0 && size > 0 && n.oneIn(2) {
		o.flags |= fabric.Multi
	}
	o.flags |= n.someFlags(fabric.NotifyReady)
	n.joinRound(o)
	n.posted(o, n.postRecv(o, size))
}

func (n *simNode) postRecv(o *simOp, size int) error {
	o.buf = bytes.Clone(blank[:size])
	first, r := o.buf, o.asked()
	r.Request = o.request()
	if r.Context, r.Flags, r.Claimed = o.id, o.flags, o.ticket; o.flags&fabric.Multi != 0 {
		r.MinFree = min(size, pick(n.simNet, 0, 50))
	} else if o.flags&fabric.Discard == 0 {
		first, r.Rest = n.split(o.buf)
	}
	return o.ch.Recv(first, r)
}

func (n *simNode) recvClaimed() {
	o := n.claims[0]
	o.id = uint64(len(n.ops) + 1)
	n.joinRound(o)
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
	// A claim would pass a receive that waits for room, which the model's order forbids.
	if n.oneIn(2) && (o.number == 0 || n.requestOdds == 0) {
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
