package engine

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/match"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A receive from any peer is unfilled from its match until its message is whole. If the
// sender pauses meanwhile and another peer's message waits, the first is put back.
//
// That must not show in the order of matching. So a match is final once a later one
// depends on it: once a later receive has a message that this one would have taken, or one
// from the same sender that has now passed this one's. The newest of a server's receives
// can never be in that state, so one at least keeps serving.
//
// A Multi buffer comes back only when all its parts have ended, so there a part that is
// whole is held, until the sender's earlier parts are.

const (
	// A sender has paused after this many ticks without payload, and twice as many for each
	// time that the message was put back. So one that is only slow gets through in the end.
	pausedTicks = 2
	pauseTick   = 25 * time.Millisecond
	maxPutBacks = 16

	// maxUnfilled bounds the work for a message. Beyond it the oldest matches are final.
	maxUnfilled = 256
)

// unfilled are those receives of one match queue whose match is not final, oldest match first.
type unfilled struct {
	container.List[operation]
	n     int
	timer *progress.Timer
}

func (o *operation) isPart() bool { return o.hasExtra && o.extra.parent != nil }

func (m *matched) unsettled() bool { return m.unfilled || m.part }

// A pairing is what decides whether one match depends on another.
type pairing struct {
	link   *link
	tag    uint64
	wanted match.Pattern
	place  match.Place
}

func (o *operation) pairing() pairing { return pairing{o.link, o.tag, o.match.wanted, o.place} }

// dependsOn reports whether undoing the earlier match of o would leave p out of order.
func (p pairing) dependsOn(o *operation) bool {
	passed := p.link == o.link && p.wanted.Matches(o.tag, o.peer)
	return passed || !o.isPart() && o.place < p.place && o.match.wanted.Matches(p.tag, p.link.from)
}

// noteMatch follows the match of any receive that is not ended on the spot.
func (q *matchQueue) noteMatch(o *operation) {
	u, m := &q.unfilled, &o.match
	if m.wanted.From != fabric.AnyPeer {
		q.fixBefore(o.pairing(), u.Last())
		return
	}
	m.unfilled, m.ticks, m.activity = true, 0, o.link.activity
	u.Push(&m.inUnfilled)
	u.n++
	if o.isPart() {
		m.part = true
		m.flow.parts.Push(&m.inParts)
	}
	if u.n > maxUnfilled {
		u.First().leaveUnfilled()
	}
	if q.Messages.Len() > 1 { // its own may still be there
		q.watchUnfilled()
	}
}

func (q *matchQueue) noteClaim(e envelope, wanted match.Pattern) {
	q.fixBefore(pairing{e.flow.link, e.header.Tag(), wanted, math.MaxUint64}, q.unfilled.Last())
}

// fixBefore makes final all that a final match depends on, from last back to the oldest.
func (q *matchQueue) fixBefore(p pairing, last *operation) {
	if last == nil {
		return
	}
	var few [4]pairing
	final := append(few[:0], p)
	for o := last; o != nil; {
		earlier := o.match.inUnfilled.Previous()
		if anyDependsOn(final, o) {
			final = append(final, o.pairing())
			o.leaveUnfilled()
		}
		o = earlier
	}
}

func anyDependsOn(later []pairing, o *operation) bool {
	for _, p := range later {
		if p.dependsOn(o) {
			return true
		}
	}
	return false
}

// settle is the first step of complete. It reports false if the receive is to be held.
func (o *operation) settle(err error) bool {
	m := &o.match
	q := m.matchQueue()
	if m.unfilled && err == nil && o.moved == o.size && o.link.err == nil && o.followsPart() {
		if q.fixPlainBefore(o); o.followsPart() {
			q.unfilled.remove(o)
			o.enter(&o.link.active, opHeld)
			return false
		}
	}
	if m.unfilled {
		q.fixBefore(o.pairing(), m.inUnfilled.Previous())
	}
	o.leaveUnfilled()
	return true
}

func (o *operation) followsPart() bool { return o.match.part && o.match.flow.parts.First() != o }

// fixPlainBefore is fixBefore for a part that is to be held, and so passes no other part.
func (q *matchQueue) fixPlainBefore(part *operation) {
	for o := part.match.inUnfilled.Previous(); o != nil; o = o.match.inUnfilled.Previous() {
		if !o.isPart() && part.pairing().dependsOn(o) {
			q.fixBefore(part.pairing(), o)
			return
		}
	}
}

func (u *unfilled) remove(o *operation) {
	o.match.unfilled = false
	u.Remove(&o.match.inUnfilled)
	u.n--
	if u.n == 0 {
		u.timer.Stop()
	}
}

// leaveUnfilled makes a match final, or follows its undoing.
func (o *operation) leaveUnfilled() {
	m := &o.match
	if m.unfilled {
		m.matchQueue().unfilled.remove(o)
	}
	if m.part {
		m.part = false
		m.flow.parts.Remove(&m.inParts)
		if next := m.flow.parts.First(); next != nil && next.state == opHeld {
			o.link.loop.Later(m.flow.releaseParts)
		}
	}
}

func (f *flow) releaseParts() {
	for o := f.parts.First(); o != nil && o.state == opHeld; o = f.parts.First() {
		o.match.part = false
		f.parts.Remove(&o.match.inParts)
		o.complete(nil)
	}
}

// watchUnfilled starts the ticks, now that a message may be waiting for one of these receives.
func (q *matchQueue) watchUnfilled() {
	u := &q.unfilled
	if u.timer == nil {
		u.timer = u.First().link.loop.NewTimer(q.tick)
	}
	if !u.timer.Running() {
		u.timer.Reset(pauseTick)
	}
}

func (o *operation) senderPaused() bool { return o.match.ticks >= pausedTicks<<o.match.putBacks }

// tick goes on for as long as more time may change something.
func (q *matchQueue) tick() {
	wanted, undecided := false, false
	for o := range q.unfilled.All() {
		m := &o.match
		m.ticks++
		if m.activity != o.link.activity || o.link.err != nil {
			m.ticks, m.activity = 0, o.link.activity
		}
		undecided = undecided || !o.senderPaused()
		wanted = wanted || o.senderPaused() && q.othersWaitFor(o)
	}
	if wanted {
		q.freeFromPaused()
	}
	if undecided && !q.unfilled.Empty() && q.Messages.Len() > 0 {
		q.watchUnfilled()
	}
}

// othersWaitFor reports whether a receive matches a stored message of another peer's.
func (q *matchQueue) othersWaitFor(o *operation) bool {
	if m := q.Messages.Find(o.match.wanted); m == nil || m.flow.link != o.link {
		return m != nil
	}
	for m := range q.Messages.Backward() {
		if m.flow.link != o.link && o.match.wanted.Matches(m.header.Tag(), m.flow.link.from) {
			return true
		}
	}
	return false
}

// freeFromPaused puts back the messages of all paused senders, but for those that a match
// which stays depends on.
func (q *matchQueue) freeFromPaused() {
	var (
		staying     []pairing
		freed, full []*operation
	)
	for o := range q.unfilled.Backward() {
		if o.senderPaused() {
			o.link.fetchInstead(o)
		}
		switch {
		case o.senderPaused() && o.canPutBack() && !anyDependsOn(staying, o):
			freed = append(o.appendHeldAfter(freed), o)
		case o.senderPaused() && o.state == opArriving && !o.canPutBack():
			full = append(full, o)
			fallthrough
		default:
			staying = append(staying, o.pairing())
		}
	}
	for _, o := range freed {
		o.link.putBack(o)
		o.leaveUnfilled()
	}
	for _, o := range full {
		o.link.finishTruncated(o)
	}
	slices.SortStableFunc(freed, func(a, b *operation) int { return cmp.Compare(a.place, b.place) })
	for _, o := range freed {
		o.postAgain()
	}
}

// appendHeldAfter appends the held parts that follow o directly.
func (o *operation) appendHeldAfter(to []*operation) []*operation {
	for o.match.part {
		if o = o.match.inParts.Next(); o == nil || o.state != opHeld {
			break
		}
		to = append(to, o)
	}
	return to
}
