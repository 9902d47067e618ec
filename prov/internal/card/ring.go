package card

import "math/bits"

// A Ring mirrors a queue of requests: it holds what each unfinished one owns.
// Sequence numbers wrap round.
type Ring[T any] struct {
	slots      []T // a power of two
	Depth      int
	Head, Tail uint32 // the oldest request, and the next
}

// NewRing returns an empty ring.
func NewRing[T any](depth int) Ring[T] {
	return Ring[T]{slots: make([]T, 1<<bits.Len(uint(depth-1))), Depth: depth}
}

// Len counts the unfinished requests.
func (r *Ring[T]) Len() int { return int(r.Tail - r.Head) }

// Room counts those that can be added.
func (r *Ring[T]) Room() int { return r.Depth - r.Len() }

// At returns what an unfinished request owns.
func (r *Ring[T]) At(seq uint32) T { return r.slots[seq&uint32(len(r.slots)-1)] }

// Push returns the request's sequence number.
func (r *Ring[T]) Push(v T) uint32 {
	r.slots[r.Tail&uint32(len(r.slots)-1)] = v
	r.Tail++
	return r.Tail - 1
}

// Pop removes the oldest request.
func (r *Ring[T]) Pop() (v T) {
	at := &r.slots[r.Head&uint32(len(r.slots)-1)]
	v, *at = *at, v
	r.Head++
	return v
}

// Before counts the requests ahead of seq, and reports whether seq is unfinished.
func (r *Ring[T]) Before(seq uint32) (int, bool) {
	return int(seq - r.Head), seq-r.Head < r.Tail-r.Head
}
