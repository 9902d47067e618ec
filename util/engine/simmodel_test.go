package engine

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// The model knows only what the callers did and saw. It says which outcomes the
// guarantees allow.
type model struct {
	ops     []*simOp // the accepted ones; an id is an index, from 1
	regions []*simRegion
	matches []simMatch
	given   [][]byte // buffers that are the caller's again, and blank
	clock   int

	// By sender and receiver: what excuses an error between them, and a lost message.
	lossy    [simSlots][simSlots]bool
	dropped  [simSlots][simSlots][simChannels]bool
	forsaken [simSlots][simSlots]bool // the receiver has given up the messages that it had
}

// An identity is what a name stands for: a well-known one outlives its endpoint.
type identity struct {
	slot      int
	name      fabric.Name
	wellKnown bool
	key       string
}

type simOp struct {
	id          uint64
	order       int
	node        *simNode
	ch          fabric.Channel
	number      int
	kind        fabric.Op
	flags       fabric.Flags
	counter     fabric.Counter
	peer        fabric.Peer
	tag, ignore uint64
	buf         []byte
	size        int

	ticket   fabric.Ticket
	claimed  *simOp
	region   *simRegion
	offset   int
	after    *simOp // the write that a fenced read must see
	sawWrite bool
	readOnly bool   // it is an AtomicRead
	fetched  []byte // by an atomic that has succeeded

	round     *simRound // until that has been collected
	collected bool      // its completion is for a request
	withdrawn bool      // it was detached, and ended before it had room

	canceled, ended, received, noticed bool
	err                                error
}

type simMatch struct {
	send, recv *simOp
	from       fabric.Peer
	offset     int
}

// A simRegion holds a word for atomics, bytes that never change, and room for writes.
type simRegion struct {
	fabric.Region
	node        *simNode
	id          uint64
	rights      fabric.Access
	counter     fabric.Counter
	buf         []byte
	final       []byte // its content when it was closed
	fixed, next int
	fetched     []uint64
}

var (
	blank = bytes.Repeat([]byte{0xee}, 1<<18)
	noise = func() []byte {
		b := make([]byte, 1<<18)
		newSimNet(0).random(b)
		return b
	}()
)

func pattern(id uint64, size int) []byte { return noise[id*131%(1<<16):][:size] }

func isBlank(b []byte) bool { return bytes.Equal(b, blank[:len(b)]) }

func (o *simOp) String() string {
	return fmt.Sprintf("%v %d of node %d (channel %d, %v, tag %d/%x, %d bytes, flags %#x)",
		o.kind, o.id, o.node.slot, o.number, o.peer, o.tag, o.ignore, len(o.buf), o.flags)
}

func (o *simOp) quiet() bool {
	return !o.collected && o.flags&fabric.Report == 0 && (o.counter != nil || o.flags&(fabric.Quiet|fabric.Inject) != 0)
}

// succeeded is final only once the op's endpoint has been closed.
func (o *simOp) succeeded() bool { return o.err == nil && (o.ended || o.quiet() && !o.node.killed) }

func (o *simOp) asked() fabric.RecvOp {
	return fabric.RecvOp{From: o.peer, Tag: o.tag, Ignore: o.ignore, Flags: o.flags & fabric.Untagged}
}

func (o *simOp) accepts(send *simOp, from fabric.Peer) bool {
	return o.number == send.number && (o.flags^send.flags)&fabric.Untagged == 0 &&
		(o.tag^send.tag)&^o.ignore == 0 && (o.peer == fabric.AnyPeer || o.peer == from)
}

func (o *simOp) inRange() bool { return o.offset+o.size <= len(o.region.buf) }

func (o *simOp) permitted() bool {
	if o.kind == fabric.OpAtomic && o.region.rights&fabric.RemoteDeviceAtomic != 0 {
		return o.node != o.region.node // no device lies between an endpoint and itself
	}
	return o.region.rights&[...]fabric.Access{fabric.RemoteRead, fabric.RemoteWrite, fabric.RemoteAtomic}[o.kind-fabric.OpRead] != 0
}

// giveBack overwrites a buffer, so that a late read of it shows as wrong bytes,
// and a late write at the end.
func (m *model) giveBack(b []byte) {
	copy(b, blank)
	m.given = append(m.given, b)
}

func (r *simRegion) revoked() {
	r.final = bytes.Clone(r.buf)
	r.node.giveBack(r.buf)
}

func (r *simRegion) content() []byte {
	if r.final != nil {
		return r.final
	}
	return r.buf
}

// disturb excuses the loss of messages in one direction, and errors in both.
func (m *model) disturb(from, to int) { m.lossy[from][to] = true }

func (m *model) excused(from, to, number int) bool {
	return m.lossy[from][to] || m.dropped[from][to][number]
}

func (m *model) broken(a, b int) bool { return m.lossy[a][b] || m.lossy[b][a] }

func (n *simNode) troubled(o *simOp) bool {
	if who := n.known[o.peer]; who != nil {
		return n.broken(n.slot, who.slot) || o.kind == fabric.OpSend && n.dropped[n.slot][who.slot][o.number]
	}
	return slices.ContainsFunc(n.nodes, func(other *simNode) bool { return n.broken(n.slot, other.slot) })
}

// learn checks that a handle never comes to stand for another peer.
func (n *simNode) learn(h fabric.Peer, who *identity) {
	if n.known[h] == nil {
		n.known[h], n.handles = who, append(n.handles, h)
	}
	must(n.known[h] == who, "node %d: %v stands for two peers", n.slot, h)
}

func (n *simNode) checkRefusal(h fabric.Peer, err error) {
	must(err == nil || errors.Is(err, fabric.ErrBadPeer) && n.inserts[h] == 0 && n.broken(n.slot, n.known[h].slot),
		"node %d: refused for no reason: %v", n.slot, err)
}

func (n *simNode) opOf(id uint64) *simOp {
	must(id > 0 && id <= uint64(len(n.ops)), "node %d: a completion names %d, which was never accepted", n.slot, id)
	return n.ops[id-1]
}

func (n *simNode) completed(number int, c fabric.Completion) {
	n.logf("completion on channel %d: %+v", number, c)
	n.events++
	n.seen[c.Op.String()]++
	n.noteWarning(c.Err)
	must(!n.ended, "node %d: a completion after Close", n.slot)
	must(!errors.Is(c.Err, fabric.ErrProtocol), "node %d: an honest peer is accused: %v", n.slot, c.Err)
	switch c.Op {
	case fabric.OpReady:
		n.awaiting[number] = false
		return
	case fabric.OpPeerLost:
		must(n.troubled(&simOp{peer: c.Peer}), "node %d: a peer is lost for no reason: %v", n.slot, c.Err)
		return
	case fabric.OpRequest:
		n.notified(number, c.Context)
		return
	case fabric.OpRemoteWrite:
		n.checkNotice(number, c)
		return
	}
	o := n.opOf(c.Context)
	must(o.node == n && o.number == number && !o.ended && (o.round == nil || o.detached()), "%v: ended twice, or in the wrong place", o)
	multi := o.flags&fabric.Multi != 0
	must(c.Op == o.kind || multi && c.Op == fabric.OpRelease, "%v: ended as a %v", o, c.Op)
	truncated := errors.Is(c.Err, fabric.ErrTruncated)
	switch {
	case c.Op == fabric.OpRecv && (c.Err == nil || truncated):
		n.checkReceived(o, c, truncated)
	case c.Err != nil:
		n.checkError(o, c)
	case o.kind != fabric.OpRecv:
		must(!o.quiet() && c.Len == o.size && c.Peer == o.peer, "%v: a wrong completion: %+v", o, c)
		n.checkDone(o)
		if o.flags&fabric.Transmitted != 0 {
			n.seen["transmitted"]++
		}
		if o.flags&fabric.Report != 0 && (o.counter != nil || o.flags&fabric.Inject != 0) {
			n.seen["reported"]++
		}
	}
	if !multi || c.Op == fabric.OpRelease {
		o.ended, o.err = true, c.Err
		n.giveBack(o.buf)
	}
}

func (n *simNode) checkError(o *simOp, c fabric.Completion) {
	var allowed bool
	switch err := c.Err; {
	case errors.Is(err, fabric.ErrCanceled):
		n.seen["canceled"]++
		allowed = o.canceled && (o.kind != fabric.OpRecv || o.flags&fabric.Multi != 0 || n.untouched(o.buf)) || o.claimed != nil && o.claimed.canceled
	case errors.Is(err, fabric.ErrUnconfirmed):
		n.seen["unconfirmed"]++
		allowed = o.canceled && (o.kind == fabric.OpWrite || o.kind == fabric.OpAtomic || o.flags&(fabric.Delivered|fabric.Transmitted) != 0)
	case errors.Is(err, fabric.ErrPeerLost), errors.Is(err, fabric.ErrBadPeer):
		allowed = n.troubled(o)
	case errors.Is(err, fabric.ErrClosed):
		allowed = n.ep.closing
	case errors.Is(err, fabric.ErrBadKey):
		n.seen["refused access"]++
		allowed = o.region.final != nil || !o.region.node.live()
	case errors.Is(err, fabric.ErrOutOfRange):
		allowed = !o.inRange()
	case errors.Is(err, fabric.ErrNoRight):
		allowed = !o.permitted()
	}
	must(allowed, "%v: failed for no reason: %v", o, c.Err)
}

// untouched is isBlank, except that a match which was undone may have left bytes.
func (n *simNode) untouched(b []byte) bool { return n.ep.stats.Unmatched > 0 || isBlank(b) }

// checkMatch checks a message that a receive or a peek found, and returns its send.
func (n *simNode) checkMatch(o *simOp, m fabric.Message) *simOp {
	send := n.opOf(m.Data)
	must(send.kind == fabric.OpSend && send.node.known[send.peer] == n.who, "%v: got %v, which was not for it", o, send)
	must(!send.received, "%v: got %v, which had been received", o, send)
	must(o.accepts(send, m.From) && m.Tag == send.tag && m.Size == send.size, "%v: got %v as %+v", o, send, m)
	must(m.HasData == (send.flags&fabric.WithData != 0), "%v: got %v as %+v", o, send, m)
	if m.HasData {
		n.seen["has data"]++
	}
	must(o.claimed == nil || o.claimed == send, "%v: got %v, which it did not claim", o, send)
	if n.learn(m.From, send.node.who); n.inserts[m.From] == 0 {
		n.seen["stranger"]++
	}
	return send
}

func (n *simNode) checkReceived(o *simOp, c fabric.Completion, truncated bool) {
	send := n.checkMatch(o, fabric.Message{From: c.Peer, Tag: c.Tag, Data: c.Data, Size: c.Size, HasData: c.HasData})
	send.received = true
	n.matches = append(n.matches, simMatch{send, o, c.Peer, c.Offset})
	must(c.Len == min(send.size, len(o.buf)) && truncated == (c.Len < send.size), "%v: got %v as %+v", o, send, c)
	must(bytes.Equal(o.buf[c.Offset:][:c.Len], pattern(send.id, c.Len)), "%v: wrong bytes from %v", o, send)
	must(o.flags&fabric.Multi != 0 || n.untouched(o.buf[c.Len:]), "%v: bytes beyond the message", o)
	if truncated {
		n.seen["truncated"]++
	}
}

func (o *simOp) written() bool {
	return o.inRange() && bytes.Equal(o.region.content()[o.offset:][:o.size], pattern(o.id, o.size))
}

// checkDone checks the effect of a remote access that has succeeded.
func (n *simNode) checkDone(o *simOp) {
	r := o.region
	if r == nil {
		return
	}
	must(o.inRange() && o.permitted(), "%v: should have been refused", o)
	if _, ok := r.Region.(*domainRegion); ok {
		n.seen["domain region"]++
	}
	if o.kind == fabric.OpAtomic && len(o.buf) > 0 {
		o.fetched = bytes.Clone(o.buf)
	}
	switch {
	case o.readOnly:
		n.seen["atomic read"]++
		must(le.Uint64(o.buf) <= le.Uint64(r.content()), "%v: read %d", o, le.Uint64(o.buf))
	case o.kind == fabric.OpWrite:
		must(o.written(), "%v: complete, and its bytes are not there", o)
	case o.kind == fabric.OpAtomic && len(o.buf) > 0:
		old := le.Uint64(o.buf)
		must(!slices.Contains(r.fetched, old) && old < le.Uint64(r.content()), "%v: fetched %d", o, old)
		r.fetched = append(r.fetched, old)
	case o.kind == fabric.OpRead && o.after == nil:
		must(bytes.Equal(o.buf, pattern(r.id, r.fixed)[o.offset-8:][:o.size]), "%v: wrong bytes", o)
	case o.kind == fabric.OpRead: // the write's own end may not have been seen yet
		o.sawWrite = bytes.Equal(o.buf, pattern(o.after.id, o.size))
	}
}

func (n *simNode) checkNotice(number int, c fabric.Completion) {
	o := n.opOf(c.Data)
	must(o.kind == fabric.OpWrite && o.flags&fabric.WithData != 0 && !o.noticed && o.number == number && o.region.node == n &&
		c.Context == o.region.id && c.Offset == o.offset && c.Len == o.size && o.written(), "%v: a wrong notice: %+v", o, c)
	o.noticed = true
	n.learn(c.Peer, o.node.who)
}

// checkEnded checks, when all has been received, that nothing is left hanging.
func (s *sim) checkEnded() {
	for _, n := range s.nodes {
		must(n.ended || !n.closing, "node %d: Close hangs", n.slot)
		if n.live() {
			n.checkOpsEnded()
			stats := n.ep.Stats()
			must(stats.QueuedBytes == 0 && stats.Announcements == 0, "node %d: no message waits, yet %+v", n.slot, stats)
		}
	}
}

func (n *simNode) checkOpsEnded() {
	for _, o := range n.ops {
		must(o.node != n || o.ended || o.quiet(), "%v never ended", o)
	}
	successes, failures := n.counter.Value()
	must(successes+failures == n.counted, "node %d: %d of %d counted operations ended", n.slot, successes+failures, n.counted)
	must(!slices.Contains(n.awaiting[:], true), "node %d: no OpReady followed a refusal", n.slot)
	for _, r := range n.rounds {
		must(len(r.ops) == 0 && r.free() && r.Done(), "node %d: the round of request %d never ended", n.slot, r.id)
	}
	n.auditIdle()
}

func (n *simNode) checkClosed() {
	n.checkOpsEnded()
	n.auditClosed()
	n.seen["direct"] += int(n.ep.Stats().Direct)
	n.seen["discarded"] += int(n.ep.Stats().Discarded)
	if !slices.ContainsFunc(n.ops, func(o *simOp) bool {
		return o.canceled && errors.Is(o.err, fabric.ErrCanceled) && o.kind == fabric.OpSend
	}) {
		n.seen["freed from a paused sender"] += int(n.ep.Stats().Unmatched)
	}
	n.region.revoked()
}

// checkRecovery checks that, whatever went before, the next post makes a link that works.
func (s *sim) checkRecovery() {
	for _, from := range s.nodes {
		for _, to := range s.nodes {
			if from == to || !from.live() || !to.live() {
				continue
			}
			send := from.newOp(fabric.OpSend, 0, from.insertName(to.who))
			send.size, send.buf = 8, bytes.Clone(pattern(send.id, 8))
			from.postSend(send)
			recv := to.newOp(fabric.OpRecv, 0, fabric.AnyPeer)
			to.posted(recv, to.postRecv(recv, 8))
			s.settle()
			must(send.received && send.succeeded(), "%v, after all faults were over: %v", send, send.err)
		}
	}
}

// checkHistory checks what can be judged only when every endpoint has ended.
func (s *sim) checkHistory() {
	for _, b := range s.given {
		must(isBlank(b), "a buffer of %d bytes was written after its operation had ended", len(b))
	}
	for _, o := range s.ops {
		if o.kind == fabric.OpSend {
			must(!o.received || !errors.Is(o.err, fabric.ErrCanceled), "%v was cancelled, and received", o)
			if !o.received && o.succeeded() && !s.discardable(o) {
				must(s.excused(o.node.slot, o.node.known[o.peer].slot, o.number) || o.canceled, "%v succeeded, and never arrived", o)
				s.checkLossTold(o)
			}
		}
		if o.after != nil && o.succeeded() && o.after.succeeded() {
			s.seen["fenced read"]++
			must(o.sawWrite, "%v: passed the fence, and missed %v", o, o.after)
		}
		if o.fetched != nil && o.flags&(fabric.Ordered|fabric.Fence) != 0 {
			s.checkAtomicOrder(o)
		}
		if o.kind == fabric.OpWrite && o.succeeded() {
			must(o.written() && o.permitted(), "%v succeeded, and its bytes are not there", o)
			must(o.noticed || o.flags&fabric.WithData == 0 || o.region.node.killed, "%v raised no completion at its target", o)
		}
	}
	for _, r := range s.regions {
		s.checkRegion(r)
	}
	for _, a := range s.matches {
		for _, b := range s.matches {
			if a.send.order < b.send.order && a.send.node == b.send.node && a.send.peer == b.send.peer &&
				a.recv.node == b.recv.node && a.from == b.from && b.recv.accepts(a.send, a.from) {
				must(a.recv.order < b.recv.order || a.recv == b.recv && a.offset < b.offset || s.reorderable(a, b),
					"%v overtook %v: they went to %v and %v", b.send, a.send, b.recv, a.recv)
			}
		}
	}
}

// checkAtomicOrder checks that an atomic took effect after those before it. The word only grows.
func (s *sim) checkAtomicOrder(o *simOp) {
	for _, earlier := range s.ops[:o.id-1] {
		if earlier.fetched != nil && earlier.ch == o.ch && earlier.peer == o.peer && earlier.region == o.region {
			s.seen["ordered atomic"]++
			before, after := le.Uint64(earlier.fetched), le.Uint64(o.fetched)
			must(before < after || before == after && earlier.readOnly, "%v fetched %d, and overtook %v, which fetched %d", o, after, earlier, before)
		}
	}
}

// checkRegion checks that only the accesses that may have had an effect had one.
func (s *sim) checkRegion(r *simRegion) {
	got := r.content()
	var least, most, succeeded, started uint64
	for _, o := range s.ops {
		if o.region != r || !o.inRange() || !o.permitted() || o.withdrawn || o.kind != fabric.OpRead && errors.Is(o.err, fabric.ErrCanceled) {
			continue
		}
		started++
		if o.succeeded() {
			succeeded++
		}
		if o.readOnly {
			continue
		}
		switch o.kind {
		case fabric.OpWrite:
			copy(got[o.offset:][:o.size], blank)
		case fabric.OpAtomic:
			if most++; o.succeeded() {
				least++
			}
		}
	}
	if r.counter != nil {
		counted, _ := r.counter.Value()
		must(succeeded <= counted && counted <= started, "region %d: %d accesses were counted; want %d to %d", r.id, counted, succeeded, started)
	}
	sum := le.Uint64(got)
	must(least <= sum && sum <= most, "region %d: the sum is %d; want %d to %d", r.id, sum, least, most)
	must(bytes.Equal(got[8:][:r.fixed], pattern(r.id, r.fixed)) && isBlank(got[8+r.fixed:]), "region %d: bytes that no write may touch have changed", r.id)
}
