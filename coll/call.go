package coll

import (
	"reflect"
	"unsafe" // measures elements, and compares the addresses of buffers

	"github.com/weft-fabric/weft/internal/element"
)

// A call is the arguments of a collective, without their element type.
type call struct {
	kind           kind
	located        reflect.Kind // that of Value, if the elements are Located
	elem           element.Type
	badType        error
	width          int // bytes in an element, which may be 0
	root           int
	op             Op
	dst, src       []byte
	dstLen, srcLen int // in elements
	dstAt, srcAt   layout
}

// set fills in the part of c that depends on T.
func set[T any](c *call, dst, src []T) *call { // any: see the package comment
	c.elem, c.badType = element.Of[T]()
	c.width, c.dstLen, c.srcLen = int(unsafe.Sizeof(dst[0])), len(dst), len(src)
	c.dst, c.src = element.Bytes(dst), element.Bytes(src)
	if !isNumber(c.elem) && c.badType == nil {
		noteType(c.elem)
		c.located = locatedKind[T]()
	}
	return c
}

// A shape is all that a plan, and the validity of a call's lengths, depend on.
// A call with a layout is planned anew, and only has the signature.
type shape struct {
	signature signature
	dst, src  int
	inPlace   bool
}

// prepare checks a call, and gives op its plan.
func (g *Group) prepare(op *operation, c *call) error {
	if c.badType != nil {
		return c.badType
	}
	if uint(c.root) >= uint(g.Size()) {
		return invalid("root %d; want 0 to %d", c.root, g.Size()-1)
	}
	switch isRoot := c.root == g.rank; {
	case !isRoot && (c.kind == reduce || c.kind == gather || c.kind == gatherv), c.kind == exscan && g.rank == 0:
		c.dst, c.dstLen = nil, 0
	case !isRoot && (c.kind == scatter || c.kind == scatterv):
		c.src, c.srcLen = nil, 0
	}
	if c.kind.reduces() {
		var err error
		if op.combine, err = c.combiner(); err != nil {
			return err
		}
	}
	if c.kind.sharesCounts() || c.kind.pairwise() {
		return g.prepareUneven(op, c)
	}
	count := c.srcLen
	switch c.kind {
	case broadcast, scatter:
		count = c.dstLen
	case alltoall:
		count /= g.Size()
	}
	if err := checkCount(count); err != nil {
		return err
	}
	s := shape{c.sign(uint64(c.root)<<countBits | uint64(count)), c.dstLen, c.srcLen, element.Overlap(c.dst, c.src)}
	if s != op.shape {
		if err := g.checkLengths(c, count); err != nil {
			return err
		}
		op.shape = s
		g.makePlan(op, c, count*c.width)
	}
	if s.inPlace {
		return checkInPlace(c, g.rank*count*c.width)
	}
	return nil
}

func checkCount(count int) error {
	if uint64(count) > maxCount {
		return invalid("%d elements; the limit is %d", count, uint64(maxCount))
	}
	return nil
}

func (g *Group) checkLengths(c *call, count int) error {
	dst, src, all, isRoot := c.dstLen, c.srcLen, count*g.Size(), c.root == g.rank
	alike := c.kind == allreduce || c.kind == alltoall || c.kind == scan || c.kind == reduce && isRoot || c.kind == exscan && g.rank > 0
	switch {
	case c.kind == alltoall && src != all:
		return invalid("src has %d elements; want a multiple of the %d members", src, g.Size())
	case alike && dst != src:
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
	case allgather, allgatherv, gather, gatherv:
		dst = dst[own:]
	case scatter, scatterv:
		src = src[own:]
	case reduceScatter:
		if !same(dst, src) {
			src = src[own:]
		}
	}
	if !same(dst, src) {
		return invalid("dst and src overlap, and are not in place")
	}
	return nil
}

// same reports whether two buffers start at the same byte.
func same(a, b []byte) bool { return unsafe.SliceData(a) == unsafe.SliceData(b) }
