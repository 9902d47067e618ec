package container

// Kept is the number of elements for which an idle container may keep room.
const Kept = 4096

// A Ring is a first-in, first-out queue that grows as it must.
type Ring[T any] struct {
	cells   []T // a power of two
	head, n int
}

// Len is the number of values.
func (r *Ring[T]) Len() int { return r.n }

// Push returns the place of a new last value. It holds stale contents.
func (r *Ring[T]) Push() *T {
	if r.n == len(r.cells) {
		r.grow()
	}
	r.n++
	return &r.cells[(r.head+r.n-1)&(len(r.cells)-1)]
}

func (r *Ring[T]) grow() {
	cells := make([]T, max(16, 2*len(r.cells)))
	copy(cells[copy(cells, r.cells[r.head:]):], r.cells[:r.head])
	r.cells, r.head = cells, 0
}

// At returns the value that is i places from the front.
func (r *Ring[T]) At(i int) *T { return &r.cells[(r.head+i)&(len(r.cells)-1)] }

// Drop removes the first n values.
func (r *Ring[T]) Drop(n int) {
	r.n -= n
	r.head = (r.head + n) & (len(r.cells) - 1)
	if r.n == 0 {
		r.head = 0 // a queue that keeps up stays in the same cache lines
		if len(r.cells) > Kept {
			r.cells = nil
		}
	}
}
