package engine

import (
	"cmp"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/match"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A receive gives up a message that has begun to arrive if it is cancelled, or if the
// sender has paused and others need the receive. The message is then put back, for a later
// receive. A small one goes on arriving, into the engine's memory. The sender of a large
// one has kept it, and offers it anew.
//
// Until that is done the message is hidden, so that it takes no other receive. So are the
// sender's later ones, as soon as they would pass it. Then all are matched anew, in order.

// copyOutLimit is the size of the largest fetched message that is put back by copying it.
// A larger one costs a done frame instead, even if it is never put back.
const copyOutLimit = 1 << 20

// matched is what a receive knows of its match, so that it can be undone.
type matched struct {
	envelope
	wanted  match.Pattern
	claimed bool
	aborted bool // by the sender, while the transport had it

	// See unfilled.go.
	unfilled, part      bool // it is in those lists
	ticks               int  // since its link was last active
	activity            uint64
	inUnfilled, inParts container.Node[operation]
}

// returned holds the hidden messages of one flow.
type returned struct {
	hidden   container.List[message]
	standIns int // that some of them wait for
}

// settled reports whether the flow's messages can be matched with no more ado.
func (f *flow) settled(q *matchQueue) bool { return f.returned.hidden.Empty() && q.unfilled.Empty() }

func (o *operation) canCopyOut() bool { return o.want == o.size && o.size <= copyOutLimit }

// canPutBack reports whether putBack would succeed, unless the transport has the receive.
func (o *operation) canPutBack() bool {
	switch o.state {
	case opArriving:
		return o.moved < o.room
	case opFetching:
		return o.kept || o.canCopyOut()
	}
	return o.state == opHeld
}

// putBack takes a receive's message from it, if it can. postAgain must follow.
func (l *link) putBack(o *operation) bool {
	var m *message
	buffers := &l.loop.Buffers
	switch {
	case o.state == opMoving && !o.match.aborted && l.stop(o):
		key := o.extra.transfer.Key
		m = o.returnMessage(append(buffers.Get(len(key))[:0], key...))
	case !o.canPutBack():
		return false
	case o.state == opArriving: // nothing has come after it, so it is as if it had found no receive
		l.in.op, l.in.pooled, l.in.keep = nil, buffers.Get(o.size), l.in.Left()
		o.copyMoved(l.in.pooled)
	case o.state == opHeld:
		payload := buffers.Get(o.size)
		o.copyMoved(payload)
		m = o.returnMessage(nil)
		m.becomeWhole(payload)
	default:
		m = l.putBackFetched(o)
	}
	if m != nil && o.ch.closed && (o.ch.number != 0 || l.ep.closing) {
		l.ep.drop(m) // as the close did with all the others
	}
	return true
}

func (l *link) putBackFetched(o *operation) *message {
	moved, keep := o.moved, l.in.keep
	m, g := o.returnMessage(nil), l.standInFor(o)
	m.standIn, g.extra.message = g, m
	m.flow.returned.standIns++
	if g.kept {
		l.reply(wire.PutBack(g.remote, g.id))
		return m
	}
	g.extra.owned = l.loop.Buffers.Get(o.size)
	l.ep.putBackBytes += o.size
	o.copyMoved(g.extra.owned)
	g.setBuffer(g.extra.owned)
	g.rewind()
	g.advance(moved)
	if l.in.op == g {
		l.in.keep = keep
	}
	return m
}

func (o *operation) returnMessage(key []byte) *message {
	m := o.link.ep.keep(o.match.envelope, key)
	m.unpaid, m.putBacks = true, min(m.putBacks+1, maxPutBacks)
	m.hide()
	o.link.loop.Later(m.flow.matchHiddenIfDue)
	return m
}

// comingWhole reports whether a message that was put back is still being fetched.
func (m *message) comingWhole() bool { return m.standIn != nil && !m.standIn.kept }

func (m *message) becomeWhole(payload []byte) {
	m.leavePeer()
	m.header, m.payload = m.header.AsEager(), payload
	m.flow.link.peer.messages.Push(&m.inPeer)
	m.flow.link.ep.putBackBytes += m.size
}

func (m *message) dismissStandIn() {
	f := m.flow
	m.standIn.extra.message = nil
	m.standIn.dropData()
	m.standIn = nil
	f.returned.standIns--
	f.link.loop.Later(f.matchHiddenIfDue)
}

func (m *message) hide() {
	m.hidden, m.inHidden.Owner = true, m
	m.flow.returned.hidden.Push(&m.inHidden)
	m.flow.link.ep.hidden++
}

func (m *message) unhide() {
	if m.standIn != nil {
		m.dismissStandIn()
	}
	m.hidden = false
	m.flow.returned.hidden.Remove(&m.inHidden)
	m.flow.link.ep.hidden--
}

// hidesEarlier reports whether a pattern matches a hidden message with a lower number.
func (f *flow) hidesEarlier(q *matchQueue, p match.Pattern, number uint64) bool {
	for m := range f.returned.hidden.All() {
		f.link.ep.searchSteps++
		if m.queue == q && m.number < number && p.Matches(m.header.Tag(), f.link.from) {
			return true
		}
	}
	return false
}

// mustHide reports whether the receive that a new message would take is due to a hidden one.
func (f *flow) mustHide(h wire.Header) bool {
	q := f.space.queue(h.Has(wire.Untagged))
	o := q.Receives.Find(h.Tag(), f.link.from)
	return o != nil && f.hidesEarlier(q, o.pattern(), f.link.in.messages+1)
}

func (f *flow) matchHiddenIfDue() {
	if f.returned.standIns == 0 && f.link.err == nil {
		f.hideLater()
		f.matchHidden()
	}
}

// hideLater hides all the flow's messages from the first hidden one on, and puts them in order.
func (f *flow) hideLater() {
	if f.returned.hidden.Empty() {
		return
	}
	byNumber := func(a, b *message) int { return cmp.Compare(a.number, b.number) }
	first, p := slices.MinFunc(slices.Collect(f.returned.hidden.All()), byNumber), f.link.peer
	var later []*message
	for m := range p.messages.All() {
		f.link.ep.searchSteps++
		if m.flow == f && m.queue != nil && m.number >= first.number {
			later = append(later, m)
		}
	}
	slices.SortFunc(later, byNumber)
	for _, m := range later {
		if m.hidden {
			m.unhide()
		} else {
			m.queue.Messages.Remove(m.place)
		}
		m.hide()
		m.leavePeer()
		p.messages.Push(&m.inPeer)
	}
}

// matchHidden follows hideLater, and treats each message as if it had just come.
func (f *flow) matchHidden() {
	hidden := slices.Collect(f.returned.hidden.All())
	for _, m := range hidden {
		m.unhide()
	}
	for _, m := range hidden {
		if o := f.takeReceive(m.header, m.size); o != nil {
			m.hide() // since it is in no match queue
			f.link.ep.deliver(m, o)
		} else {
			m.offer()
		}
	}
}

// appendHidden appends the hidden messages of a channel number.
func (ep *endpoint) appendHidden(to []*message, s *space) []*message {
	if ep.hidden == 0 {
		return to
	}
	for l := range ep.links() {
		for _, f := range l.flows {
			if f.space == s {
				to = slices.AppendSeq(to, f.returned.hidden.All())
			}
		}
	}
	return to
}

// finishTruncated ends a receive that is full, and only waits for bytes that it would drop.
func (l *link) finishTruncated(o *operation) bool {
	if o.state != opArriving || o.moved < o.room {
		return false
	}
	l.standInFor(o)
	o.complete(nil)
	return true
}

// postAgain gives a receive that has lost its message the place that it had, or ends it
// if that is not wanted.
func (o *operation) postAgain() {
	ch, l, canceled := o.ch, o.link, o.canceled
	ch.ep.stats.Unmatched++
	o.leaveUnfilled()
	if o.isPart() {
		parent := o.extra.parent
		ch.ep.reset(o)
		o.endRecv()
		parent.partEnded()
		return
	}
	if canceled {
		l.cancelEnded(o)
	}
	if o.id != 0 {
		l.ep.ids.Remove(o.id)
	}
	if o.list != nil {
		o.leaveLists()
	}
	o.rewind()
	o.state, o.peer, o.tag = opPosted, o.match.wanted.From, o.match.wanted.Tag
	o.link, o.id, o.want, o.kept, o.awaited = nil, 0, 0, false, false

	q := o.match.matchQueue()
	if canceled {
		o.complete(fabric.ErrCanceled)
	} else if ch.closed {
		o.complete(fabric.ErrClosed)
	} else if m := q.find(o.pattern()); m != nil {
		ch.ep.deliver(m, o)
	} else {
		ch.space.updateIndex() // which would not come back to an old place
		q.Receives.Restore(o.pattern(), o, o.place)
		ch.space.index.add(o)
	}
}
