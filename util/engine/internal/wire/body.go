package wire

import (
	"math"

	"github.com/weft-fabric/weft/fabric"
)

// These are the payloads of control frames. Each Put fills the Length of its header.

const (
	sizePrefix   = 8
	accessSize   = 16
	atomicPrefix = 8
)

// PutAnnouncement writes the size of a message, and the key of its offer.
func PutAnnouncement(b []byte, size int, key []byte) {
	le.PutUint64(b, uint64(size))
	copy(b[sizePrefix:], key)
}

// ParseAnnouncement reads what PutAnnouncement wrote. The key is part of b.
func ParseAnnouncement(b []byte) (size int, key []byte, ok bool) {
	if len(b) < sizePrefix || len(b) > sizePrefix+MaxKey {
		return 0, nil, false
	}
	n := le.Uint64(b)
	return int(n), b[sizePrefix:], n <= math.MaxInt
}

// PutAccess writes the length of a remote access, and its data.
func PutAccess(b []byte, length int, data uint64) {
	le.PutUint64(b, uint64(length))
	le.PutUint64(b[8:], data)
}

// ParseAccess reads what PutAccess wrote.
func ParseAccess(b []byte) (length int, data uint64, ok bool) {
	if len(b) != accessSize {
		return 0, 0, false
	}
	n := le.Uint64(b)
	return int(n), le.Uint64(b[8:]), n <= math.MaxInt
}

// An AtomicBody is the payload of an atomic frame.
type AtomicBody struct {
	Kind             fabric.AtomicKind
	Type             fabric.DataType
	Operand, Compare []byte
}

// Len is the number of bytes that Put writes.
func (a AtomicBody) Len() int { return atomicPrefix + len(a.Operand) + len(a.Compare) }

// Put writes the payload.
func (a AtomicBody) Put(b []byte) {
	le.PutUint64(b, uint64(a.Kind)|uint64(a.Type)<<8)
	copy(b[atomicPrefix:], a.Operand)
	copy(b[atomicPrefix+len(a.Operand):], a.Compare)
}

// ParseAtomic reads what Put wrote. The slices are part of b, and the caller
// checks that they suit the kind and the type.
func ParseAtomic(b []byte) (a AtomicBody, ok bool) {
	if len(b) < atomicPrefix {
		return a, false
	}
	a = AtomicBody{Kind: fabric.AtomicKind(b[0]), Type: fabric.DataType(b[1]), Operand: b[atomicPrefix:]}
	if a.Kind == fabric.AtomicCompareSwap {
		half := len(a.Operand) / 2
		a.Operand, a.Compare = a.Operand[:half], a.Operand[half:]
	}
	return a, a.Kind <= fabric.AtomicCompareSwap
}
