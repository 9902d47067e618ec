package fabric

// A BarrierOffloader is a [Channel] whose provider may run a barrier by itself.
// Collectives look for it by a type assertion, and otherwise use messages.
type BarrierOffloader interface {
	// OffloadBarrier prepares a barrier. It does not block. The error is
	// [ErrNotSupported] if the provider cannot do it for these members. That may
	// differ between members, who must agree before any of them calls Start.
	OffloadBarrier(BarrierConfig) (Barrier, error)
}

// BarrierConfig describes a barrier. All members give the same, in their own handles.
type BarrierConfig struct {
	// Members includes the caller. The first member must already have a link to
	// every other, for instance from a message each way.
	Members []Peer
	// Rank is the caller's index in Members.
	Rank int
	// ID tells this barrier from all others, past or present, that have the same
	// first member and channel number.
	ID uint64
}

// A Barrier is an offloaded barrier. Implementations embed [UnsupportedBarrier].
type Barrier interface {
	// Start enters the barrier. An [OpCollective] completion on the channel
	// follows when all members have entered, or when a member is lost. One round
	// runs at a time: until then, another Start gives [ErrBusy].
	Start(context uint64) error
	// Absent returns the indexes of the members that have not entered the round in
	// progress. It makes no progress. The error is [ErrNotSupported] if the provider cannot tell.
	Absent() ([]int, error)
	// Close ends a round in progress with [ErrCanceled].
	Close() error

	embedsUnsupportedBarrier()
}
