package container

// Kept is the number of elements for which an idle container may keep room.
const Kept = 4096

// A Queue is a first-in, first-out queue that grows as it must. It starts again at
// the front of its memory whenever it is empty, so that a queue that keeps up stays
// in the same cache lines.
type Queue[T any] struct {
	cells []T // its values are those from head on
	head  int
}

// Len is the number of values.
func (q *Queue[T]) Len() int { return len(q.cells) - q.head }

// Push returns the place of a new last value. It holds stale contents.
func (q *Queue[T]) Push() *T {
	if q.Full() {
		q.makeRoom()
	}
	return q.PushIntoRoom()
}

// Full reports whether the next Push has to make room.
func (q *Queue[T]) Full() bool { return len(q.cells) == cap(q.cells) }

// PushIntoRoom is Push for a queue that is not Full. It needs no call.
func (q *Queue[T]) PushIntoRoom() *T {
	n := len(q.cells)
	q.cells = q.cells[:n+1]
	return &q.cells[n]
}

func (q *Queue[T]) makeRoom() {
	to := q.cells[:0]
	if room := max(16, 2*q.Len()); room > cap(to) {
		to = make([]T, 0, room)
	}
	q.cells, q.head = append(to, q.Values()...), 0
}

// Values returns them all, until the next change.
func (q *Queue[T]) Values() []T { return q.cells[q.head:] }

// At returns the value that is i places from the front.
func (q *Queue[T]) At(i int) *T { return &q.cells[q.head+i] }

// Drop removes the first n values.
func (q *Queue[T]) Drop(n int) {
	q.head += n
	if q.head < len(q.cells) {
		return
	}
	q.cells, q.head = q.cells[:0], 0
	if cap(q.cells) > Kept {
		q.cells = nil
	}
}
