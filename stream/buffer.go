package stream

import (
	"bytes"
	"sync"
)

// A chunk is a slice of frameSize capacity, from this pool.
var chunks = sync.Pool{New: func() any { return new([frameSize]byte) }} // any: as in sync

func newChunk() []byte       { return chunks.Get().(*[frameSize]byte)[:0] }
func freeChunk(chunk []byte) { chunks.Put((*[frameSize]byte)(chunk[:frameSize])) }

// A fifo is a queue that reuses its array.
type fifo[T any] struct { // any: it never looks at its items
	items []T
	head  int
}

func (q *fifo[T]) len() int { return len(q.items) - q.head }
func (q *fifo[T]) first() T { return q.items[q.head] }

func (q *fifo[T]) push(item T) {
	if len(q.items) == cap(q.items) && q.head >= len(q.items)/2 {
		n := copy(q.items, q.items[q.head:])
		clear(q.items[n:])
		q.items, q.head = q.items[:n], 0
	}
	q.items = append(q.items, item)
}

func (q *fifo[T]) pop() T {
	var item T
	item, q.items[q.head] = q.items[q.head], item
	q.head++
	if q.head == len(q.items) {
		q.items, q.head = q.items[:0], 0
	}
	return item
}

// A buffer holds bytes in chunks, and no memory when it is empty.
type buffer struct{ fifo[[]byte] }

// spare is the room in the last chunk.
func (b *buffer) spare() int {
	if b.len() == 0 {
		return 0
	}
	return frameSize - len(b.items[len(b.items)-1])
}

func (b *buffer) write(p []byte) {
	for len(p) > 0 {
		if b.spare() == 0 {
			b.push(newChunk())
		}
		n, last := min(len(p), b.spare()), &b.items[len(b.items)-1]
		*last, p = append(*last, p[:n]...), p[n:]
	}
}

const (
	// maxSlack is the unused room in an inbox past which it packs what comes.
	maxSlack = 4 * frameSize
	// maxEarly bounds the frames that have overtaken another.
	maxEarly = 1 << 15
)

// An inbox puts a stream's frames in order, and holds them for the reader.
// Offsets keep the order consumed <= arrived <= limit.
type inbox struct {
	buffer
	skip     int // bytes of the first chunk that were read
	consumed uint64
	arrived  uint64
	limit    uint64 // the credit that the peer was given
	ended    bool   // the stream's length is known, and limit is that

	early      map[uint64][]byte // by offset
	earlyBytes uint64
}

// put takes a chunk of payload, and reports whether it kept the chunk itself.
func (in *inbox) put(offset uint64, chunk []byte) (kept bool, err error) {
	size := uint64(len(chunk))
	if offset < in.arrived || offset > in.limit || size > in.limit-offset {
		return false, violation("stream data is outside the window")
	}
	if offset > in.arrived {
		in.earlyBytes += size
		if in.earlyBytes > in.limit-in.arrived || len(in.early) == maxEarly {
			return false, violation("too much stream data is out of order")
		}
		if in.early == nil {
			in.early = map[uint64][]byte{}
		}
		in.early[offset] = bytes.Clone(chunk)
		return false, nil
	}
	slack := in.len()*frameSize - int(in.arrived-in.consumed)
	kept = len(chunk) > in.spare() && slack <= maxSlack
	if kept {
		in.push(chunk)
	} else {
		in.write(chunk)
	}
	in.arrived += size
	for len(in.early) > 0 {
		next, ok := in.early[in.arrived]
		if !ok {
			break
		}
		if uint64(len(next)) > in.limit-in.arrived {
			return kept, violation("stream data is past the end")
		}
		delete(in.early, in.arrived)
		in.write(next)
		in.earlyBytes -= uint64(len(next))
		in.arrived += uint64(len(next))
	}
	if len(in.early) == 0 {
		in.early = nil // a map never gives back its memory
	}
	return kept, nil
}

// end records the stream's length.
func (in *inbox) end(length uint64) error {
	if length < in.arrived || length > in.limit || in.ended && length != in.limit {
		return violation("a stream's length does not fit its data")
	}
	in.limit, in.ended = length, true
	return nil
}

func (in *inbox) atEOF() bool { return in.ended && in.consumed == in.limit }

// read copies from the first chunk, which must exist.
func (in *inbox) read(p []byte) int {
	first := in.first()
	n := copy(p, first[in.skip:])
	in.consumed += uint64(n)
	in.skip += n
	if in.skip == len(first) {
		freeChunk(in.pop())
		in.skip = 0
	}
	return n
}

// drop counts all that has arrived as read.
func (in *inbox) drop() {
	for in.len() > 0 {
		freeChunk(in.pop())
	}
	in.consumed, in.skip = in.arrived, 0
}
