// Package credit bounds the memory for messages that no receive awaits.
//
// A sender spends bytes on each eager message, and a slot on each announcement.
// The receiver gives them back once the message is matched, or charged to its
// endpoint's budget. When the budget is spent it withholds them instead. While
// it withholds bytes it tells the sender so, who then announces; while it
// withholds all slots, the sender waits. Control frames need no credit.
package credit

import (
	"math/bits"

	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// A Kind is one of the two currencies.
type Kind uint8

// The kinds of credit.
const (
	Bytes Kind = iota
	Slots
)

// Amounts holds a number for each kind.
type Amounts [2]int

// overhead covers a message's record and its places in the indexes.
const overhead = 384

// Cost is the bytes that an eager message of this size spends.
func Cost(size int) int { return overhead + container.BufferSize(size) }

// LargestEager keeps a message within half of the window, since the receiver
// may sit on just under the other half.
func LargestEager(window int) int { return 1 << (bits.Len(uint(window/2-overhead)) - 1) }

// A Sender is the credit that one flow may spend. The zero value has none.
type Sender struct {
	InHand   Amounts
	granted  Amounts
	PeerFull bool // the peer is past its cap, so do not wait for bytes
}

// NewSender returns a sender that has all that its peer grants.
func NewSender(granted Amounts) Sender { return Sender{InHand: granted, granted: granted} }

// Has reports whether that much is in hand.
func (s *Sender) Has(k Kind, n int) bool { return n <= s.InHand[k] }

// Spend uses credit that is in hand.
func (s *Sender) Spend(k Kind, n int) { s.InHand[k] -= n }

// Earn takes credit back from the peer. It refuses more than was spent.
func (s *Sender) Earn(bytes, slots uint64) bool {
	if bytes > uint64(s.granted[Bytes]-s.InHand[Bytes]) || slots > uint64(s.granted[Slots]-s.InHand[Slots]) {
		return false
	}
	s.InHand[Bytes] += int(bytes)
	s.InHand[Slots] += int(slots)
	return true
}
