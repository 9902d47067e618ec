// Package match pairs messages with receives, each in the order in which it came.
//
// Most traffic matches the oldest element of its queue, which is tried first. A
// short queue is then searched, and a long one is hashed: so nothing is hashed
// while all comes in order, and nothing costs more for a longer queue.
//
// What does cost is variety. A message takes one look-up for each distinct ignore
// mask among the posted receives. Waiting messages are hashed for the last
// [MaxMasks] masks that receives have asked for, and another hashes them anew.
// A mask with a sender and the same mask without count as two.
package match

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

const (
	// MaxMasks is the number of indexes that the waiting messages of one queue have.
	MaxMasks = 16
	// shortQueue is the length up to which a search is quicker than hashing.
	shortQueue = 8
)

// A Pattern is what a receive asks for.
type Pattern struct {
	Tag, Ignore uint64
	From        fabric.Peer // or AnyPeer
}

// Matches reports whether a message is one that p asks for.
func (p Pattern) Matches(tag uint64, from fabric.Peer) bool {
	return (p.Tag^tag)&^p.Ignore == 0 && (p.From == fabric.AnyPeer || p.From == from)
}

// A Queue holds the receives, of type R, that no message has matched, and the
// messages, of type M, that no receive has.
type Queue[R, M any] struct {
	Receives Receives[R]
	Messages Messages[M]
}

// Receives are posted receives. Those that a message has passed over are hashed, and
// matching goes on in order behind them. So a few that stay posted for long cost the
// other traffic next to nothing.
type Receives[R any] struct {
	log[R]
	hashed int     // the receives before covered, if that is not 0
	missed Pattern // the tag and sender of a message that matches none of those
}

// Post adds a receive.
func (q *Receives[R]) Post(p Pattern, r *R) Place { return q.add(p, r) }

// Reserve returns the place that Post would, for a receive that is matched at once.
func (q *Receives[R]) Reserve() Place {
	q.last++
	return q.last
}

// Restore posts a receive again at the place that it had. It costs as much as the queue is long.
func (q *Receives[R]) Restore(p Pattern, r *R, at Place) {
	position, isGap := q.positionFor(at)
	if !isGap {
		q.entries = slices.Insert(q.entries, position, entry[R]{})
	}
	q.entries[position] = entry[R]{p, at, r}
	q.live++
	q.head = min(q.head, position)
	q.next = q.head
	q.forgetPositions()
}

// Next is Find for a message that comes in order, and needs no call. It may return
// nil where Find would not.
func (q *Receives[R]) Next(tag uint64, from fabric.Peer) *R {
	if q.live > q.few && uint(q.next) < uint(len(q.entries)) && q.entries[q.next].Matches(tag, from) {
		return q.entries[q.next].value
	}
	return nil
}

// DropNext removes the receive that Next has just returned.
func (q *Receives[R]) DropNext() {
	q.entries[q.next].value = nil
	q.next++
	q.live--
}

// InOrder reports whether Next may be asked about a message: no receive that was
// passed over matches it.
func (q *Receives[R]) InOrder(tag uint64, from fabric.Peer) bool {
	return q.covered == 0 || q.missed.Tag == tag && q.missed.From == from
}

// Take removes and returns the oldest receive that a message matches, or nil.
func (q *Receives[R]) Take(tag uint64, from fabric.Peer) *R {
	position := q.search(tag, from)
	if position < 0 {
		return nil
	}
	r := q.entries[position].value
	q.removeAt(position)
	return r
}

// Remove takes out the receive at a place.
func (q *Receives[R]) Remove(p Place) { q.removeAt(q.positionOf(p)) }

func (q *Receives[R]) removeAt(position int) {
	if position == q.next {
		q.next++
	} else if position < q.covered {
		q.hashed--
		if q.hashed == 0 {
			q.forgetPositions()
		}
	}
	q.log.removeAt(position)
}

// Find is Take, but leaves the receive where it is.
func (q *Receives[R]) Find(tag uint64, from fabric.Peer) *R {
	if position := q.search(tag, from); position >= 0 {
		return q.entries[position].value
	}
	return nil
}

func (q *Receives[R]) search(tag uint64, from fabric.Peer) int {
	if q.live == 0 {
		return -1
	}
	if !q.InOrder(tag, from) {
		if position := q.lookUp(tag, from); position >= 0 {
			return position
		}
	}
	position, passed := q.next, 0
	for ; position < len(q.entries); position++ {
		if e := &q.entries[position]; e.value == nil {
			if passed == 0 {
				q.next++
			}
		} else if e.Matches(tag, from) {
			break
		} else {
			passed++
		}
	}
	if passed > 0 && len(q.entries)-q.next > shortQueue {
		q.hashUpTo(position, passed)
	}
	q.steps += passed
	q.missed = Pattern{Tag: tag, From: from}
	if position == len(q.entries) {
		return -1
	}
	return position
}

func (q *Receives[R]) lookUp(tag uint64, from fabric.Peer) int {
	x := &q.indexes[0]
	var oldest link
	for _, s := range x.shapes {
		c := x.chain(s.pattern(tag, from))
		at := q.nextLive(x, c, 0)
		for at != 0 && !q.entries[at-1].Matches(tag, from) {
			at = q.nextLive(x, c, at)
		}
		if at != 0 && (oldest == 0 || at < oldest) {
			oldest = at
		}
	}
	return int(oldest) - 1
}

// hashUpTo adds so many receives, from next to end, to the one index. That has each
// under its own pattern.
func (q *Receives[R]) hashUpTo(end, count int) {
	if q.indexes == nil {
		q.indexes = make([]index, 1)
	}
	x := &q.indexes[0]
	if q.covered == 0 {
		x.shapes, q.hashed = x.shapes[:0], 0
	}
	q.skipGaps()
	for i := x.prepare(q.head, end); i < end; i++ {
		if e := &q.entries[i]; e.value != nil {
			if !slices.Contains(x.shapes, e.shape()) {
				x.shapes = append(x.shapes, e.shape())
			}
			x.add(e.Pattern, i)
		}
	}
	q.hashed += count
	q.covered, q.next = end, end
}

// Messages are those that came before their receives.
type Messages[M any] struct {
	log[M]
	evictions int
}

// Store adds a message.
func (q *Messages[M]) Store(tag uint64, from fabric.Peer, m *M) Place {
	return q.add(Pattern{Tag: tag, From: from}, m)
}

// Find returns the oldest message that matches, or nil. It leaves it where it is.
func (q *Messages[M]) Find(p Pattern) *M {
	if q.live == 0 {
		return nil
	}
	return q.search(p)
}

// Remove takes out the message at a place.
func (q *Messages[M]) Remove(p Place) { q.removeAt(q.positionOf(p)) }

func (q *Messages[M]) search(p Pattern) *M {
	if e := &q.entries[q.head]; p.Matches(e.Tag, e.From) {
		return e.value
	}
	if len(q.entries)-q.head <= shortQueue {
		for i := q.head + 1; i < len(q.entries); i++ {
			q.steps++
			if e := &q.entries[i]; e.value != nil && p.Matches(e.Tag, e.From) {
				return e.value
			}
		}
		return nil
	}
	x := q.index(p.shape())
	c := x.chain(p)
	for at := q.nextLive(x, c, 0); at != 0; at = q.nextLive(x, c, at) {
		if e := &q.entries[at-1]; p.Matches(e.Tag, e.From) {
			return e.value
		}
	}
	return nil
}

// index brings up to date the index that has each message under the pattern of
// that shape which it matches.
func (q *Messages[M]) index(s shape) *index {
	which := slices.IndexFunc(q.indexes, func(x index) bool { return x.shapes[0] == s })
	switch {
	case which >= 0:
	case len(q.indexes) < MaxMasks:
		which = len(q.indexes)
		q.indexes = append(q.indexes, index{shapes: []shape{s}})
	default:
		which = q.evictions % MaxMasks
		q.evictions++
		q.indexes[which].shapes[0] = s
		q.indexes[which].reset()
	}
	x := &q.indexes[which]
	for i := x.prepare(q.head, len(q.entries)); i < len(q.entries); i++ {
		q.steps++
		if e := &q.entries[i]; e.value != nil {
			x.add(s.pattern(e.Tag, e.From), i)
		}
	}
	q.covered = len(q.entries)
	return x
}
