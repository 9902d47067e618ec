// Package sendbuf holds the bytes that a transport has not taken yet, and knows
// when they are worth holding back.
package sendbuf

import (
	"slices"

	"github.com/weft-fabric/weft/util/engine/internal/container"
)

const (
	// ChunkSize is the size of the buffers that small pieces are copied to.
	ChunkSize = 32 << 10
	// MaxPieces bounds the pieces of one offer. It is the limit of writev.
	MaxPieces = 1024
)

// A Position counts the bytes of a link's stream.
type Position uint64

// A Buffer is the unsent end of a stream. Headers and small payloads are copied to
// chunks of its own; large payloads are lent, and stay where they are.
type Buffer struct {
	tail         []byte // the last piece, which can still grow
	queued, sent Position
	pieces       [][]byte
	first        int      // the first piece that is not all sent
	skip         int      // see Skip
	copied       Position // nothing before this is lent
	chunks       []chunk
	pool         *container.Buffers
}

type chunk struct {
	buf   []byte
	until Position // from which it is free, unless it is the last
}

// New returns an empty buffer that takes its chunks from the pool.
func New(pool *container.Buffers) Buffer { return Buffer{pool: pool} }

// End is the position after the last byte that was queued.
func (b *Buffer) End() Position { return b.queued }

// Sent reports whether the transport has all the bytes before a position.
func (b *Buffer) Sent(p Position) bool { return p <= b.sent }

// Given is the position up to which the transport has the bytes.
func (b *Buffer) Given() Position { return b.sent + Position(b.skip) }

// Pass counts n bytes that went to the transport past an empty buffer.
func (b *Buffer) Pass(n int) {
	b.queued += Position(n)
	b.sent = b.queued
}

// Len is the number of bytes that wait.
func (b *Buffer) Len() int { return int(b.queued - b.sent) }

// Idle reports whether the buffer holds no memory of the pool's.
func (b *Buffer) Idle() bool { return len(b.chunks) == 0 }

// Reserve queues n bytes, at most ChunkSize, and returns them to be filled in.
func (b *Buffer) Reserve(n int) []byte {
	b.MakeRoom(n)
	return b.Extend(n)
}

// Fits reports whether MakeRoom has nothing to do.
func (b *Buffer) Fits(n int) bool { return n <= cap(b.tail)-len(b.tail) }

// MakeRoom is the first half of Reserve.
func (b *Buffer) MakeRoom(n int) {
	if !b.Fits(n) {
		b.nextChunk()
	}
}

// Extend is the second half of Reserve, which needs no call.
func (b *Buffer) Extend(n int) []byte {
	start := len(b.tail)
	b.tail = b.tail[:start+n]
	b.queued += Position(n)
	return b.tail[start:]
}

func (b *Buffer) nextChunk() {
	b.seal()
	if n := len(b.chunks); n > 0 {
		b.chunks[n-1].until = b.queued
	}
	b.tail = b.pool.Get(ChunkSize)[:0]
	b.chunks = append(b.chunks, chunk{buf: b.tail})
}

func (b *Buffer) seal() {
	if len(b.tail) > 0 {
		b.pieces = append(b.pieces, b.tail)
		b.tail = b.tail[len(b.tail):]
	}
}

// Lend queues bytes without copying them. They must stay as they are until they
// are sent, or until CopyLent.
func (b *Buffer) Lend(piece []byte) {
	b.seal()
	b.pieces = append(b.pieces, piece)
	b.queued += Position(len(piece))
}

// CopyLent copies all that waits, so that those who lent it can have it back. No byte
// is copied twice.
func (b *Buffer) CopyLent() {
	end := b.queued - Position(len(b.tail))
	for i, at := len(b.pieces)-1, end; i >= b.first && at > b.copied; i-- {
		b.pieces[i] = slices.Clone(b.pieces[i])
		at -= Position(len(b.pieces[i]))
	}
	b.copied = end
}

// Skip says that the transport has the first n bytes of the frame that is queued
// next, as when it took a part of one that was sent past an empty buffer.
func (b *Buffer) Skip(n int) { b.skip = n }

// Offer returns the next pieces to send, and their length. Something must wait.
func (b *Buffer) Offer() (pieces [][]byte, length int) {
	b.seal()
	if n := b.skip; n > 0 {
		b.skip = 0
		b.Taken(n)
	}
	pieces = b.pieces[b.first:]
	if len(pieces) <= MaxPieces {
		return pieces, b.Len()
	}
	for _, piece := range pieces[:MaxPieces] {
		length += len(piece)
	}
	return pieces[:MaxPieces], length
}

// Taken drops the first n bytes of the last offer.
func (b *Buffer) Taken(n int) {
	b.sent += Position(n)
	for n > 0 {
		piece := b.pieces[b.first]
		if n < len(piece) {
			b.pieces[b.first] = piece[n:]
			break
		}
		n -= len(piece)
		b.pieces[b.first] = nil
		b.first++
	}
	for len(b.chunks) > 1 && b.Sent(b.chunks[0].until) {
		b.pool.Put(b.chunks[0].buf)
		b.chunks = slices.Delete(b.chunks, 0, 1)
	}
	switch {
	case b.Len() == 0:
		b.pieces, b.first = b.pieces[:0], 0
		if len(b.chunks) > 0 {
			b.tail = b.chunks[0].buf
		}
	case b.first >= MaxPieces && 2*b.first >= len(b.pieces):
		b.pieces, b.first = slices.Delete(b.pieces, 0, b.first), 0
	}
}

// Release gives the memory of an empty buffer back, so that an idle link holds none.
func (b *Buffer) Release() {
	if b.Len() > 0 || b.Idle() {
		return
	}
	b.pool.Put(b.chunks[0].buf)
	b.chunks[0], b.chunks, b.tail = chunk{}, b.chunks[:0], nil
	if cap(b.pieces) > MaxPieces {
		b.pieces = nil
	}
}
