package coll

import (
	"cmp"
	"slices"

	"github.com/weft-fabric/weft/internal/element"
)

// This file checks the collectives whose blocks differ in length.

// A layout is how a caller cuts a buffer into a block for each member.
type layout struct{ counts, offsets []int }

// A block is one member's part of a buffer.
type block struct {
	span
	count int // of elements
}

func (g *Group) prepareUneven(op *operation, c *call) (err error) {
	p := &op.plan
	p.reset(g)
	// A buffer that is not cut is the caller's own block.
	in, out := block{dstSpan(len(c.dst)), c.dstLen}, block{srcSpan(len(c.src)), c.srcLen}
	isRoot := c.root == g.rank
	if c.kind == allgatherv || c.kind == alltoallv || c.kind == gatherv && isRoot {
		if p.in, err = g.cut(p.in[:0], c, dstBuffer); err != nil {
			return err
		}
		if a, b, found := p.overlapping(c.dstAt); found {
			return invalid("the blocks of %s and %s overlap in dst", g.name(a), g.name(b))
		}
		in = p.in[g.rank]
	}
	if c.kind == reduceScatter || c.kind == alltoallv || c.kind == scatterv && isRoot {
		if p.out, err = g.cut(p.out[:0], c, srcBuffer); err != nil {
			return err
		}
		out = p.out[g.rank]
	}
	switch {
	case c.kind.hasRoot() && !isRoot:
		err = checkCount(max(in.count, out.count))
	case in.count == out.count:
		if element.Overlap(c.dst, c.src) {
			err = checkInPlace(c, max(in.off, out.off))
		}
	case c.kind == alltoallv:
		err = invalid("dstCounts[%d] is %d; want %d, which this member sends to itself", g.rank, in.count, out.count)
	case c.kind == allgatherv || c.kind == gatherv:
		err = invalid("src has %d elements; want counts[%d], which is %d", out.count, g.rank, in.count)
	default:
		err = invalid("dst has %d elements; want the %d of this member's block of src", in.count, out.count)
	}
	if err != nil {
		return err
	}

	detail := uint64(c.root) << countBits
	switch c.kind {
	case allgatherv:
		detail = hashCounts(p.in)
		p.allgather()
	case reduceScatter:
		detail = hashCounts(p.out)
		p.reduceScatter(c)
	default:
		p.pairwise(c, in, out)
	}
	op.shape = shape{signature: c.sign(detail)}
	return nil
}

// cut appends the blocks of dst or src.
func (g *Group) cut(blocks []block, c *call, buffer uint8) ([]block, error) {
	name, l, room := "dst", c.dstAt, c.dstLen
	if buffer == srcBuffer {
		name, l, room = "src", c.srcAt, c.srcLen
	}
	equal := l.counts == nil && c.kind == reduceScatter
	switch {
	case equal && room%g.Size() != 0:
		return nil, invalid("src has %d elements; want a multiple of the %d members, or counts", room, g.Size())
	case !equal && len(l.counts) != g.Size() || l.offsets != nil && len(l.offsets) != g.Size():
		return nil, invalid("%d counts and %d offsets for %s; want one for each of %d members, or nil offsets", len(l.counts), len(l.offsets), name, g.Size())
	}
	off := 0
	for rank := range g.Size() {
		n := room / g.Size()
		if !equal {
			n = l.counts[rank]
		}
		if l.offsets != nil {
			off = l.offsets[rank]
		}
		switch {
		case l.offsets == nil && (n < 0 || n > room-off):
			return nil, invalid("counts[%d] is %d; want 0 to %d, which is what is left of %s", rank, n, room-off, name)
		case n < 0:
			return nil, invalid("counts[%d] is %d for %s; want 0 or more", rank, n, name)
		case off < 0 || off > room-n:
			return nil, invalid("%d elements at offsets[%d], which is %d, are outside the %d of %s", n, rank, off, room, name)
		case uint64(n) > maxCount:
			return nil, checkCount(n)
		}
		blocks = append(blocks, block{span{buffer: buffer, off: off * c.width, len: n * c.width}, n})
		off += n
	}
	if l.offsets == nil && off != room {
		return nil, invalid("%s has %d elements; want %d, the sum of counts", name, room, off)
	}
	return blocks, nil
}

// overlapping finds two ranks whose blocks share an element.
func (p *plan) overlapping(l layout) (a, b int, found bool) {
	p.order = p.order[:0]
	for rank := range l.offsets {
		if l.counts[rank] > 0 {
			p.order = append(p.order, rank)
		}
	}
	slices.SortFunc(p.order, func(a, b int) int { return cmp.Compare(l.offsets[a], l.offsets[b]) })
	for i := 1; i < len(p.order); i++ {
		if a, b := p.order[i-1], p.order[i]; l.offsets[a]+l.counts[a] > l.offsets[b] {
			return a, b, true
		}
	}
	return 0, 0, false
}
