package container

// Kept is the number of elements for which an idle container may keep room.
const Kept = 4096

// A Ring is a first-in, first-out queue that grows as it must. It starts again at
// the front of its memory whenever it is empty, so that a queue that keeps up stays
// in the same cache lines.
type Ring[T any] struct {
	cells []T // its values are those from head on
	head  int
}

// Len is the number of values.
func (r *Ring[T]) Len() int { return len(r.cells) - r.head }

// Push returns the place of a new last value. It holds stale contents.
func (r *Ring[T]) Push() *T {
	if r.Full() {
		r.makeRoom()
	}
	return r.PushIntoRoom()
}

// Full reports whether the next Push has to make room.
func (r *Ring[T]) Full() bool { return len(r.cells) == cap(r.cells) }

// PushIntoRoom is Push for a ring that is not Full. It needs no call.
func (r *Ring[T]) PushIntoRoom() *T {
	n := len(r.cells)
	r.cells = r.cells[:n+1]
	return &r.cells[n]
}

func (r *Ring[T]) makeRoom() {
	to := r.cells[:0]
	if room := max(16, 2*r.Len()); room > cap(to) {
		to = make([]T, 0, room)
	}
	r.cells, r.head = append(to, r.Values()...), 0
}

// Values returns them all, until the next change.
func (r *Ring[T]) Values() []T { return r.cells[r.head:] }

// At returns the value that is i places from the front.
func (r *Ring[T]) At(i int) *T { return &r.cells[r.head+i] }

// Drop removes the first n values.
func (r *Ring[T]) Drop(n int) {
	r.head += n
	if r.head < len(r.cells) {
		return
	}
	r.cells, r.head = r.cells[:0], 0
	if cap(r.cells) > Kept {
		r.cells = nil
	}
}
