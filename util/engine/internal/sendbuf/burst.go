package sendbuf

import "time"

const (
	burstGap    = 20 * time.Microsecond // sends further apart are not a burst
	memoryBurst = 880                   // bytes that are enough, where a send is cheap

	// CostlyBurst is enough anywhere.
	CostlyBurst = 128 << 10
)

// A Burst tells which sends on one link should leave together.
//
// A lone send leaves at once. Those that follow it with no poll between are a
// burst, and leave at the next poll, or when there are enough of them. Where a send
// costs a system call that goes for all frames. In memory it costs a cache miss,
// and only small injects are worth holding.
type Burst struct {
	poll   uint64 // the loop's count of polls at the last send
	sentAt time.Duration
	enough int
	costly bool
	now    func() time.Duration
}

// NewBurst returns the state for a link. Costly says that a send costs much more
// than a small copy.
func NewBurst(costly bool, now func() time.Duration) Burst {
	b := Burst{enough: memoryBurst, costly: costly, now: now, sentAt: -burstGap}
	if costly {
		b.enough = CostlyBurst
	}
	return b
}

// Costly is as given to NewBurst.
func (b *Burst) Costly() bool { return b.costly }

// Enough reports whether so many bytes should leave without waiting for more.
func (b *Burst) Enough(waiting int) bool { return waiting >= b.enough }

// Sent notes that a post has handed bytes to the transport.
func (b *Burst) Sent(poll uint64) {
	b.poll = poll
	if b.costly {
		b.sentAt = b.now()
	}
}

// Follows reports whether a send now would follow the last one closely.
func (b *Burst) Follows(poll uint64) bool { return b.poll == poll && b.soon() }

// NoPollSince is the first half of Follows.
func (b *Burst) NoPollSince(poll uint64) bool { return b.poll == poll }

func (b *Burst) soon() bool {
	now, last := b.now(), b.sentAt
	if !b.costly { // where a lone send has no time to read the clock, the second does
		b.sentAt = now
	}
	return now-last < burstGap
}
