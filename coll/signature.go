package coll

import (
	"fmt"
	"reflect"
	"sync"

	"github.com/weft-fabric/weft/coll/internal/kernel"
	"github.com/weft-fabric/weft/internal/element"
)

// A kind is one of the collectives.
type kind uint8

const (
	barrier kind = iota + 1
	broadcast
	reduce
	allreduce
	allgather
	allgatherv
	gather
	scatter
	alltoall
	gatherv
	scatterv
	alltoallv
	reduceScatter
	scan
	exscan
)

var kindNames = [1 << 4]string{
	"an unknown collective", "barrier", "broadcast", "reduce", "allreduce", "allgather", "allgatherv", "gather", "scatter",
	"alltoall", "gatherv", "scatterv", "alltoallv", "reduce-scatter", "scan", "exscan",
}

func (k kind) String() string { return kindNames[k] }

func (k kind) hasRoot() bool {
	return (1<<broadcast|1<<reduce|1<<gather|1<<scatter|1<<gatherv|1<<scatterv)>>k&1 != 0
}

func (k kind) reduces() bool { return k == reduce || k == allreduce || k >= reduceScatter }

// sharesCounts reports whether all members give the same list of counts.
func (k kind) sharesCounts() bool { return k == allgatherv || k == reduceScatter }

// pairwise reports whether each count is known only to a block's sender and its receiver.
func (k kind) pairwise() bool { return k >= gatherv && k <= alltoallv }

// A signature is all that members must agree on in one collective. Every
// message carries its sender's, as the sender's data. From the top: 4 bits each
// for the kind, the element type and the operation, then the detail. That is the root
// and the count, or a hash of all counts. In a pairwise collective only messages
// have a count, which is their own.
//
// The 4 bits can name only numbers. The detail of any other type is xored with a hash of the type.
type signature uint64

const (
	countBits = 36
	rootBits  = 16
	opShift   = countBits + rootBits
	elemShift = opShift + 4
	kindShift = elemShift + 4

	detailMask = 1<<opShift - 1
	noNumber   = 15

	// maxCount is the most elements in one member's block.
	maxCount = 1<<countBits - 1
)

func isNumber(t element.Type) bool { return t-element.Type(reflect.Int) < noNumber }

func (c *call) sign(detail uint64) signature {
	elem := uint64(c.elem) - uint64(reflect.Int)
	if !isNumber(c.elem) {
		if c.kind.sharesCounts() {
			detail &= maxCount // so that the root's bits show the type
		}
		elem, detail = noNumber, detail^mix(uint64(c.elem))
	}
	return signature(uint64(c.kind)<<kindShift | elem<<elemShift | uint64(c.op.code)<<opShift | detail&detailMask)
}

func mix(h uint64) uint64 {
	h *= 0x9e3779b97f4a7c15
	return h ^ h>>29
}

func hashCounts(blocks []block) (h uint64) {
	for _, b := range blocks {
		h = mix(h + uint64(b.count) + 1)
	}
	return h
}

func (s signature) kind() kind { return kind(s >> kindShift) }

// usedTypes has as its keys the types, other than numbers, of this process's collectives.
var usedTypes sync.Map

func noteType(t element.Type) {
	if _, ok := usedTypes.Load(t); !ok {
		usedTypes.Store(t, nil)
	}
}

// decode returns the element type and the detail. A type that is no number is known only if
// this process has used it: its hash leaves a root that can be, and the least count.
func (s signature) decode(members int) (elem element.Type, detail uint64, known bool) {
	if code := s >> elemShift & 15; code != noNumber {
		return element.Type(reflect.Int) + element.Type(code), uint64(s & detailMask), true
	}
	if !s.kind().hasRoot() {
		members = 1
	}
	for key := range usedTypes.Range {
		t := key.(element.Type)
		d := (uint64(s) ^ mix(uint64(t))) & detailMask
		if d>>countBits < uint64(members) && (!known || d&maxCount < detail&maxCount) {
			elem, detail, known = t, d, true
		}
	}
	return elem, detail, known
}

// describe words a call in a group of so many members.
func (s signature) describe(members int) string {
	k := s.kind()
	elem, detail, known := s.decode(members)
	text := k.String()
	switch {
	case k == barrier:
	case !known:
		text += " of another type"
	case k.sharesCounts():
		text += fmt.Sprintf(" of %v with counts that hash to %x", elem, detail)
	case k.pairwise():
		text += fmt.Sprintf(" of %v", elem)
	default:
		text += fmt.Sprintf(" of %d %v", detail&maxCount, elem)
	}
	if k.reduces() {
		text += fmt.Sprintf(" by %v", kernel.Op(s>>opShift&15))
	}
	if k.hasRoot() && known {
		text += fmt.Sprintf(" with root %d", detail>>countBits)
	}
	return text
}
