package wire

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// The sizes of a board.
const (
	Places    = 256
	PlaceSize = 16
)

// A Board lies in the memory of a link's receiver, and the sender's device reaches it.
type Board [Places]Place

// BoardAt returns the board in buf, which is aligned and was zero at first.
func BoardAt(buf []byte) *Board {
	return (*Board)(unsafe.Pointer((*[Places * PlaceSize]byte)(buf))) // unsafe: atomics on memory that a device shares
}

// A Place settles the race for one offer at a time. Their IDs rise, from 1.
//
// The sender writes a revocation, and then reads the claim. The receiver, once it has the
// last byte, writes a claim, and then reads the revocation. So at least one sees the other.
// Nothing here needs a device to read or write a word in one step.
type Place struct {
	// revoked has the ID of the last offer that was revoked, twice. The halves
	// differ while the sender's device is writing them.
	revoked atomic.Uint64
	claimed atomic.Uint32 // 0 again if the receiver has given the offer up
	taken   atomic.Uint32
}

// Stands reports whether the offer is certainly not revoked. A later offer's revocation
// counts too, since the place was free by then.
func (p *Place) Stands(id uint32) bool {
	var b [8]byte
	binary.NativeEndian.PutUint64(b[:], p.revoked.Load())
	return le.Uint32(b[:]) == le.Uint32(b[4:]) && le.Uint32(b[:]) < id
}

// Take is the receiver's part, and reports whether the message is its own.
func (p *Place) Take(id uint32) bool {
	if !p.Stands(id) {
		return false // and the claim, which may be that of a later offer, is left alone
	}
	p.claimed.Swap(littleEndian(id)) // under the race detector, the next load could pass a Store
	if !p.Stands(id) {
		p.claimed.Store(0)
		return false
	}
	p.taken.Store(littleEndian(id))
	return true
}

func littleEndian(n uint32) uint32 {
	var b [4]byte
	le.PutUint32(b[:], n)
	return binary.NativeEndian.Uint32(b[:])
}

// PutRevocation fills the first half of the sender's copy of a place, which it then writes.
func PutRevocation(place []byte, id uint32) { le.PutUint64(place, uint64(id)<<32|uint64(id)) }

// ParseClaim takes the sender's copy once the second half has been read into it. An offer
// that is neither claimed nor taken is revoked. One that is only claimed needs another look.
func ParseClaim(place []byte, id uint32) (claimed, taken bool) {
	return le.Uint32(place[8:]) == id, le.Uint32(place[12:]) == id
}
