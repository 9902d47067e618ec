package engine

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// MaxKey is the size of the longest key of an offer or a registration.
const MaxKey = wire.MaxKey

// An Offerer is a [Link] whose peer can pull a large message straight from the
// sender's buffer, with a [Mover].
type Offerer interface {
	// Offer lets the peer read the pieces, of which none is empty, and appends to
	// key what the peer needs for that. It returns nil to decline, and the
	// payload then goes through Send.
	Offer(pieces [][]byte, key []byte) []byte
	// Retract ends an offer that the peer has finished with.
	Retract(key []byte)
}

// A Revoker is an [Offerer] that can take an offer back without the peer's help. Over
// any other, a cancelled send waits for the peer's answer.
type Revoker interface {
	// TryRevoke is Retract for an offer that the peer may be pulling. After [Undecided] the
	// offer has not ended: the engine soon asks again, or calls Retract if the peer
	// has answered meanwhile.
	TryRevoke(key []byte) Revocation
}

// A Revocation is what became of an offer that was to be taken back.
type Revocation uint8

// The results of TryRevoke.
const (
	Undecided Revocation = iota // it is not known yet
	Revoked                     // no pull of the offer will ever be done
	Pulled                      // one has been
)

// A Stopper is a [Mover] that can give a transfer up. With any other, a cancelled
// operation waits for its transfer to end.
type Stopper interface {
	// Stop ends a transfer with no upcall, and reports whether it could. It cannot if
	// the buffers are still in use, or if a write or an atomic may have taken effect.
	// A read or a pull that it cannot end now may end early, in Decline. So may a write, in
	// Fail with [fabric.ErrUnconfirmed], if nothing that comes later can pass its remains.
	Stop(*Transfer) bool
}

// A Mover is a [Link] that moves data to or from a peer's memory by itself.
type Mover interface {
	// Start begins a transfer. It ends by exactly one call of Done, Decline or
	// Fail, now or in a later poll, or by the link's Close or Stop.
	Start(*Transfer)
}

// A TransferKind says what a [Transfer] does.
type TransferKind uint8

// The kinds of transfer. A [Mover] declines those that it does not know.
const (
	// Pull reads the first Len bytes of an offer. It is done only if the offer
	// still stood when the last byte was read.
	Pull TransferKind = iota + 1
	// Read reads from a registration.
	Read
	// Write writes to a registration. It is done only when the target's CPU can
	// see the bytes.
	Write
	// FetchAdd adds Operand to a 64-bit word of a registration.
	FetchAdd
	// CompareSwap stores Operand in such a word if it equals Compare.
	CompareSwap
)

// A Transfer is one direct movement of data. It belongs to the transport from
// Mover.Start until it ends. The engine has checked range, rights and alignment
// against the region's handle, but Key comes from a peer, and may be anything.
type Transfer struct {
	Kind   TransferKind
	Key    []byte   // from the peer's Offer, or its Registration
	Offset uint64   // from the start of the registered buffer
	Local  [][]byte // the caller's buffers, none empty; nil for an atomic
	Len    int      // their total length, above 0

	Operand, Compare uint64
	Old              uint64 // for an atomic, the transport stores the old value here

	// Own is the transport's, so that Stop can find its record of the transfer with no search.
	Own any

	op *operation
}

// Wanted reports whether Done would still complete the operation. It would not once the
// link has ended, and the sender of a pull must then not be told [Pulled].
func (t *Transfer) Wanted() bool { return t.op != nil && t.op.link.err == nil }

// A Registrar is a [Port] whose device needs memory registered. An endpoint uses
// the first that it has. With a remote right, Register and the registration's Close
// run without the engine's lock: they may be slow, and must be safe for concurrent use.
//
// A [Device] may be one too, for the regions of its domain. All of its calls are
// concurrent, and may follow its own Close, which ends the registrations that are left.
type Registrar interface {
	// Register registers buf, which is not empty. With no remote right it only
	// prepares buf for local use, and may use a cache. With any, it must not.
	// RemoteAtomic is the CPU's business, and is never passed. It returns nil if
	// the device has no use for the buffer.
	Register(buf []byte, access fabric.Access) (Registration, error)
}

// A Registration is memory that a device knows.
type Registration interface {
	// Key is what a peer's [Mover] needs to reach it.
	Key() []byte
	// Close revokes the key before it returns. The engine calls it once.
	Close() error
}
