package shm

import (
	"sync/atomic"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

// An offer's key is the address of the buffer, and a token. While the offer stands, one
// word of the segment holds that token. The sender clears it to take the offer back, and
// the receiver clears it once it has copied the last byte. Only one of them can, so both
// agree on whether the message was delivered, and neither waits for the other.

const (
	keySize = 16
	// maxOffers stand at once in each direction. Further messages go through the ring.
	maxOffers = (pageSize - offersStart) / 2 / 8
)

type offerWords [maxOffers]atomic.Uint64

type offerTable struct {
	own, theirs *offerWords
	serial      uint64
	used        int     // words of own that have ever been
	free        []uint8 // among those
}

// A token is a serial number above the index of its word.
type token uint64

func tokenOf(key []byte) token { return token(le.Uint64(key[8:])) }

func (w *offerWords) stands(t token) bool {
	return uint8(t) < maxOffers && w[uint8(t)].Load() == uint64(t)
}

// end reports whether the offer stood until now.
func (w *offerWords) end(t token) bool { return w[uint8(t)].CompareAndSwap(uint64(t), 0) }

func (l *link) Offer(pieces [][]byte, key []byte) []byte {
	o := &l.offers
	if len(pieces) != 1 || len(pieces[0]) < pullSize || len(o.free) == 0 && o.used == maxOffers {
		return nil
	}
	index := uint8(o.used)
	if last := len(o.free) - 1; last >= 0 {
		index, o.free = o.free[last], o.free[:last]
	} else {
		o.used++
	}
	o.serial++
	t := o.serial<<8 | uint64(index)
	o.own[index].Store(t)
	return le.AppendUint64(le.AppendUint64(key, sys.Address(pieces[0])), t)
}

func (l *link) Retract(key []byte) { l.offers.free = append(l.offers.free, uint8(tokenOf(key))) }

// TryRevoke implements [engine.Revoker]. Here the answer is always known.
func (l *link) TryRevoke(key []byte) engine.Revocation {
	l.Retract(key)
	if l.offers.own.end(tokenOf(key)) {
		return engine.Revoked
	}
	return engine.Pulled
}
