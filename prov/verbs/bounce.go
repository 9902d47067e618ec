//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/util/mrcache"
)

// A chunk is a part of a [mapping].
type chunk struct {
	buf  []byte
	addr uint64
	lkey uint32
	home *pool
}

func (c chunk) part(offset, n int) chunk {
	return chunk{c.buf[offset : offset+n : offset+n], c.addr + uint64(offset), c.lkey, c.home}
}

// release returns a chunk, which may be nil, to its pool.
func (c *chunk) release() {
	if c != nil {
		c.home.free = append(c.home.free, c)
	}
}

const (
	slabBytes = 136 << 10              // eight of the largest chunks
	growPause = 100 * time.Millisecond // after a failure, since each try empties the caches
)

// A pool has bounce buffers of one size, which the links of a port share. It grows when
// it is empty, up to its limit.
type pool struct {
	memory      *memory
	size, limit int
	free        []*chunk
	total       int
	slabs       []mapping

	shortage error // why it last failed to grow
	retryAt  time.Time
}

func (b *pool) inUse() int { return b.total - len(b.free) }
func (b *pool) room() int  { return b.limit - b.inUse() }

func (b *pool) grow() error {
	n := min(slabBytes/b.size, b.limit-b.total)
	slab, err := b.memory.allocate(n*b.size, ours|mrcache.LocalWrite)
	if err != nil {
		return fmt.Errorf("bounce buffers: %w", err)
	}
	all := slab.chunk()
	all.home = b
	for i := range n {
		new(all.part(i*b.size, b.size)).release()
	}
	b.slabs, b.total = append(b.slabs, slab), b.total+n
	return nil
}

// get returns nil if there is no chunk. Below the limit, b.shortage then says why.
func (b *pool) get() *chunk {
	if len(b.free) == 0 {
		if b.total == b.limit || time.Now().Before(b.retryAt) {
			return nil
		}
		if b.shortage = b.grow(); b.shortage != nil {
			b.retryAt = time.Now().Add(growPause)
			return nil
		}
	}
	c := b.free[len(b.free)-1]
	b.free = b.free[:len(b.free)-1]
	return c
}

func (b *pool) close() (err error) {
	for i := range b.slabs {
		err = errors.Join(err, b.slabs[i].free(b.memory))
	}
	return err
}

// A cursor walks through pieces without changing them.
type cursor struct{ piece, offset int }

// next returns up to n bytes, from one piece, and steps past them.
func (c *cursor) next(pieces [][]byte, n int) []byte {
	rest := pieces[c.piece][c.offset:]
	if n < len(rest) {
		c.offset += n
		return rest[:n]
	}
	*c = cursor{piece: c.piece + 1}
	return rest
}

func (c *cursor) gather(into []byte, pieces [][]byte) {
	for len(into) > 0 {
		into = into[copy(into, c.next(pieces, len(into))):]
	}
}

func (c *cursor) scatter(from []byte, pieces [][]byte) {
	for len(from) > 0 {
		from = from[copy(c.next(pieces, len(from)), from):]
	}
}
