package coll

import (
	"cmp"
	"reflect"
	"slices"
	"unsafe" // views numbers as bytes, and compares the addresses of buffers

	"github.com/weft-fabric/weft/coll/internal/kernel"
)

// A call is the arguments of a collective, without their element type.
type call struct {
	kind     kind
	elem     reflect.Kind
	width    int // bytes in an element
	root     int
	op       Op
	dst, src []byte
	layout   layout // for allgatherv
}

type layout struct{ counts, offsets []int }

// set fills in the part of c that depends on T.
func set[T Number](c *call, dst, src []T) *call {
	c.elem, c.width = reflect.TypeFor[T]().Kind(), int(unsafe.Sizeof(dst[0]))
	c.dst, c.src = kernel.Bytes(dst), kernel.Bytes(src)
	return c
}

// A shape is all that a plan, and the validity of a call's lengths, depend on.
type shape struct {
	signature signature
	dst, src  int
	inPlace   bool
}

// prepare checks a call, and gives op its plan.
func (g *Group) prepare(op *operation, c *call) error {
	if uint(c.root) >= uint(g.Size()) {
		return invalid("root %d; want 0 to %d", c.root, g.Size()-1)
	}
	if c.root != g.rank {
		switch c.kind {
		case reduce, gather:
			c.dst = nil
		case scatter:
			c.src = nil
		}
	}
	if c.kind.reduces() {
		var err error
		if op.combine, err = c.op.combiner(c.elem, len(c.src)); err != nil {
			return err
		}
	}
	if c.kind == allgatherv {
		return g.prepareAllgatherv(op, c)
	}
	block := len(c.src)
	switch c.kind {
	case broadcast, scatter:
		block = len(c.dst)
	case alltoall:
		block /= g.Size()
	}
	count := c.elements(block)
	if uint64(count) > maxCount {
		return invalid("%d elements; the limit is %d", count, uint64(maxCount))
	}
	s := shape{c.sign(uint64(c.root)<<countBits | uint64(count)), len(c.dst), len(c.src), overlap(c.dst, c.src)}
	if s != op.shape {
		if err := g.checkLengths(c, count); err != nil {
			return err
		}
		op.shape = s
		g.makePlan(op, c, block)
	}
	if s.inPlace {
		return checkInPlace(c, g.rank*block)
	}
	return nil
}

// elements converts from bytes. Widths are powers of two, and a shift is
// cheaper than a division.
func (c *call) elements(bytes int) int { return bytes >> log2(c.width) }

func (g *Group) checkLengths(c *call, count int) error {
	dst, src, all := c.elements(len(c.dst)), c.elements(len(c.src)), count*g.Size()
	switch isRoot := c.root == g.rank; {
	case c.kind == alltoall && src != all:
		return invalid("src has %d elements; want a multiple of the %d members", src, g.Size())
	case (c.kind == allreduce || c.kind == alltoall || c.kind == reduce && isRoot) && dst != src:
		return invalid("dst has %d elements; want %d, as in src", dst, src)
	case (c.kind == allgather || c.kind == gather && isRoot) && dst != all:
		return invalid("dst has %d elements; want %d, which is %d from each of %d members", dst, all, count, g.Size())
	case c.kind == scatter && isRoot && src != all:
		return invalid("src has %d elements; want %d, which is %d for each of %d members", src, all, count, g.Size())
	}
	return nil
}

// checkInPlace checks buffers that overlap. own is the offset of the caller's
// block in a buffer that holds one for each member.
func checkInPlace(c *call, own int) error {
	dst, src := c.dst, c.src
	switch c.kind {
	case allgather, allgatherv, gather:
		dst = dst[own:]
	case scatter:
		src = src[own:]
	}
	if !same(dst, src) {
		return invalid("dst and src overlap, and are not in place")
	}
	return nil
}

func (g *Group) prepareAllgatherv(op *operation, c *call) error {
	counts, offsets, room := c.layout.counts, c.layout.offsets, c.elements(len(c.dst))
	if len(counts) != g.Size() || offsets != nil && len(offsets) != g.Size() {
		return invalid("%d counts and %d offsets; want one for each of %d members, or nil offsets", len(counts), len(offsets), g.Size())
	}
	if n := c.elements(len(c.src)); n != counts[g.rank] {
		return invalid("src has %d elements; want counts[%d], which is %d", n, g.rank, counts[g.rank])
	}
	p := &op.plan
	op.shape = shape{signature: c.sign(hashCounts(counts))}
	p.reset(g)
	total := 0
	for rank, n := range counts {
		if n < 0 || n > room-total {
			return invalid("counts[%d] is %d; want 0 to %d, which is what is left of dst", rank, n, room-total)
		}
		total += n
		p.bounds = append(p.bounds, total*c.width)
	}
	own := p.bounds[g.rank]
	if offsets != nil {
		if err := p.checkOffsets(counts, offsets, room); err != nil {
			return err
		}
		own = offsets[g.rank] * c.width
	} else if total != room {
		return invalid("dst has %d elements; want %d, the sum of counts", room, total)
	}
	if overlap(c.dst, c.src) {
		if err := checkInPlace(c, own); err != nil {
			return err
		}
	}
	p.allgatherv(offsets, c.width)
	return nil
}

func (p *plan) checkOffsets(counts, offsets []int, room int) error {
	p.order = p.order[:0]
	for rank, off := range offsets {
		if off < 0 || off > room-counts[rank] {
			return invalid("%d elements at offsets[%d], which is %d, are outside the %d of dst", counts[rank], rank, off, room)
		}
		if counts[rank] > 0 {
			p.order = append(p.order, rank)
		}
	}
	slices.SortFunc(p.order, func(a, b int) int { return cmp.Compare(offsets[a], offsets[b]) })
	for i := 1; i < len(p.order); i++ {
		if a, b := p.order[i-1], p.order[i]; offsets[a]+counts[a] > offsets[b] {
			return invalid("the blocks of ranks %d and %d overlap in dst", a, b)
		}
	}
	return nil
}

// same reports whether two buffers start at the same byte.
func same(a, b []byte) bool { return unsafe.SliceData(a) == unsafe.SliceData(b) }

func overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 &&
		uintptr(unsafe.Pointer(&a[0])) <= uintptr(unsafe.Pointer(&b[len(b)-1])) &&
		uintptr(unsafe.Pointer(&b[0])) <= uintptr(unsafe.Pointer(&a[len(a)-1]))
}
