package match

import (
	"cmp"
	"iter"
	"slices"

	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// A Place names an element of a queue for as long as it is there. Later elements
// have higher places.
type Place uint64

// A log holds elements in the order in which they came. One that is removed leaves
// a gap, so that positions stay good for the indexes until the log is compacted.
type log[T any] struct {
	entries []entry[T]
	head    int // no element is before this position
	live    int
	few     int // with no more elements than this, the log has too much room
	last    Place
	next    int // from covered up to here there are only gaps
	indexes []index
	covered int // no index knows a position from here on
	steps   int // entries that searches have looked at or indexed
}

type entry[T any] struct {
	Pattern
	place Place
	value *T // nil in a gap
}

// Len is the number of elements.
func (l *log[T]) Len() int { return l.live }

// Steps counts the work of all loops, and of searches that the oldest element did not satisfy.
func (l *log[T]) Steps() int { return l.steps }

func (l *log[T]) add(p Pattern, v *T) Place {
	if l.Full() {
		l.compact()
	}
	return l.AddIntoRoom(p, v)
}

// Full reports whether adding an element takes more than AddIntoRoom.
func (l *log[T]) Full() bool { return len(l.entries) == cap(l.entries) }

// AddIntoRoom adds an element to a queue that is not Full. It needs no call.
func (l *log[T]) AddIntoRoom(p Pattern, v *T) Place {
	entries, place := l.entries, l.last+1
	l.entries, l.last = entries[:len(entries)+1], place
	l.live++
	e := &entries[:len(entries)+1][len(entries)]
	e.Pattern, e.place, e.value = p, place, v
	return place
}

// compact closes gaps, and leaves room for at least as many elements again.
func (l *log[T]) compact() {
	old, to := l.entries, l.entries[:0]
	if gaps := l.next - l.covered; 2*gaps >= cap(old) && gaps > 0 && !l.oversized() {
		// Closing only these leaves the indexes as they are.
		l.entries = slices.Delete(old, l.covered, l.next)
		l.head, l.next = min(l.head, l.covered), l.covered
		return
	}
	if room := max(64, 2*l.live); room > cap(to) || l.oversized() {
		to = make([]entry[T], 0, room)
		l.indexes = nil
	}
	for position := l.head; len(to) < l.live; position++ {
		if e := old[position]; e.value != nil {
			old[position].value = nil // or the old copy would keep it alive
			to = append(to, e)
		}
	}
	l.entries, l.head, l.few, l.next = to, 0, 0, 0
	if cap(to) > container.Kept {
		l.few = cap(to) / 8
	}
	l.forgetPositions()
}

func (l *log[T]) oversized() bool { return l.few > 0 && l.live <= l.few }

func (l *log[T]) forgetPositions() {
	for i := range l.indexes {
		l.indexes[i].reset()
	}
	l.covered = 0
}

func (l *log[T]) removeAt(position int) {
	l.entries[position].value = nil
	l.live--
	switch {
	case l.oversized():
		l.compact()
	case l.live == 0:
		l.entries, l.head, l.next = l.entries[:0], 0, 0
		if l.covered > 0 {
			l.forgetPositions()
		}
	default:
		l.skipGaps()
		for n := len(l.entries); n > max(l.covered, l.next) && l.entries[n-1].value == nil; n-- {
			l.entries = l.entries[:n-1]
		}
	}
}

// skipGaps moves head to the oldest element, of which there must be one.
func (l *log[T]) skipGaps() {
	for l.entries[l.head].value == nil {
		l.head++
	}
}

func (l *log[T]) positionOf(p Place) int {
	position := l.head
	if l.entries[position].place != p {
		position, _ = l.positionFor(p)
	}
	return position
}

func (l *log[T]) positionFor(p Place) (position int, found bool) {
	return slices.BinarySearchFunc(l.entries, p, func(e entry[T], p Place) int { return cmp.Compare(e.place, p) })
}

// Backward goes from the newest element to the oldest. The loop must not change the queue.
func (l *log[T]) Backward() iter.Seq[*T] { return l.BackwardTo(0) }

// BackwardTo is Backward for the elements that came after a place. A caller that
// goes on from the Newest of its last visit passes no gap twice.
func (l *log[T]) BackwardTo(p Place) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for i := len(l.entries) - 1; i >= l.head && l.entries[i].place > p; i-- {
			l.steps++
			if v := l.entries[i].value; v != nil && !yield(v) {
				return
			}
		}
	}
}

// Newest is the last place that was given out, or 0.
func (l *log[T]) Newest() Place { return l.last }
