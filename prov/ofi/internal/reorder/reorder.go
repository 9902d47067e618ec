// Package reorder puts numbered packets in order, and drops those that come twice.
package reorder

import "github.com/weft-fabric/weft/prov/internal/card"

// A Buffer holds the packets that have come early. Numbers wrap round.
type Buffer struct {
	// Room returns a chunk of n bytes or more, or nil.
	Room func(n int) *card.Chunk
	// Deliver gets each packet when it is due, after Next has counted it.
	Deliver func([]byte)
	// Next is the number of the packet that is due.
	Next uint32

	early map[uint32]copied
	bytes int
}

type copied struct {
	chunk *card.Chunk
	size  int
}

// Add takes a packet. An early one is copied, but is dropped if it is window ahead, would make the
// copies exceed limit bytes, or finds no room.
func (b *Buffer) Add(seq uint32, packet []byte, window uint32, limit int) {
	if seq != b.Next {
		if _, has := b.early[seq]; !has && seq-b.Next < window && b.bytes+len(packet) <= limit {
			b.keep(seq, packet)
		}
		return
	}
	b.Next++
	b.Deliver(packet)
	for c, has := b.early[b.Next]; has; c, has = b.early[b.Next] {
		delete(b.early, b.Next)
		b.Next, b.bytes = b.Next+1, b.bytes-c.size
		b.Deliver(c.chunk.Buf[:c.size])
		c.chunk.Release()
	}
}

func (b *Buffer) keep(seq uint32, packet []byte) {
	if b.early == nil {
		b.early = map[uint32]copied{}
	}
	if c := b.Room(len(packet)); c != nil {
		b.early[seq], b.bytes = copied{c, copy(c.Buf, packet)}, b.bytes+len(packet)
	}
}

// Close gives the chunks back.
func (b *Buffer) Close() {
	for _, c := range b.early {
		c.chunk.Release()
	}
	b.early, b.bytes = nil, 0
}
