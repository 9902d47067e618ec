package container

import (
	"math/bits"
	"slices"
)

// A Pool keeps up to [Kept] records for reuse.
type Pool[T any] struct {
	free []*T
}

// Get returns a record as it was put, or nil if there is none.
func (p *Pool[T]) Get() *T {
	last := len(p.free) - 1
	if last < 0 {
		return nil
	}
	v := p.free[last]
	p.free = p.free[:last]
	return v
}

// Put takes back a record.
func (p *Pool[T]) Put(v *T) {
	if len(p.free) < Kept {
		p.free = append(p.free, v)
	}
}

const (
	smallestBuffer = 64
	smallAtOnce    = 128     // of the smallest buffers are made together, since a burst needs many
	keptBytes      = 4 << 20 // in the free buffers of one Buffers
)

// BufferSize is the memory that a buffer of n bytes takes.
func BufferSize(n int) int {
	if n <= smallestBuffer {
		return smallestBuffer
	}
	return 1 << (bits.Len(uint(n-1)) & 63)
}

// Buffers recycles byte slices, by powers of two.
type Buffers struct {
	free [bits.UintSize][][]byte
	kept int
}

// Get returns n bytes with stale contents.
func (p *Buffers) Get(n int) []byte {
	size := BufferSize(n)
	free := &p.free[bits.TrailingZeros(uint(size))]
	if *free == nil && size == smallestBuffer {
		p.makeRoom(smallAtOnce * size)
		for b := range slices.Chunk(make([]byte, smallAtOnce*size), size) {
			p.Put(b)
		}
	}
	last := len(*free) - 1
	if last < 0 {
		p.makeRoom(size)
		return make([]byte, n, size)
	}
	b := (*free)[last]
	(*free)[last] = nil
	*free = (*free)[:last]
	p.kept -= size
	return b[:n]
}

// makeRoom drops buffers of the size that has most bytes, until n more can be kept.
// Without it, what a flood left would crowd out the sizes that are used afterwards.
func (p *Buffers) makeRoom(n int) {
	for n <= keptBytes && p.kept+n > keptBytes {
		most := 0
		for i := range bits.Len(keptBytes) {
			if len(p.free[i])<<i > len(p.free[most])<<most {
				most = i
			}
		}
		last := len(p.free[most]) - 1
		p.free[most] = slices.Delete(p.free[most], last, last+1)
		p.kept -= 1 << most
	}
}

// Put takes back a buffer from Get, or nil.
func (p *Buffers) Put(b []byte) {
	size := cap(b)
	if size == 0 || p.kept+size > keptBytes {
		return
	}
	if free := &p.free[bits.TrailingZeros(uint(size))]; len(*free) < Kept {
		*free = append(*free, b)
		p.kept += size
	}
}
