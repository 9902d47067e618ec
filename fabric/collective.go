package fabric

// An Offloader runs collectives by some means of its own, such as multicast or a switch. Package
// coll takes one in its Config. A provider's own barrier is a [BarrierOffloader] instead.
type Offloader interface {
	// Accepts reports whether it wants the collectives of a kind, whose blocks have so many bytes,
	// among so many members. All members must answer alike, and no for a kind that they do not know.
	Accepts(kind CollectiveKind, block, members int) bool
	// Offload prepares one member's part, and does not wait for the others. If that or the
	// [CollectiveTrial] fails on any member, all close theirs, and use messages.
	Offload(OffloadConfig) (Offload, error)
}

// OffloadConfig describes a group, and lends the means to reach its members.
type OffloadConfig struct {
	Members []Peer // the caller too
	Rank    int    // its index in Members
	// ID is random, the same on all members, and known to no others.
	ID [16]byte
	// Channel takes the offload's posts, which name Request and the collective's Tag.
	Channel Channel
	Request Request
	// Context is for an [OpCollective] completion that the offload posts to Channel: see [Offload].
	Context uint64
}

// A CollectiveKind says what a [Collective] does. More may be added.
type CollectiveKind uint8

// The kinds. All but the first are as in package coll.
const (
	// CollectiveTrial comes first, and moves no data. It ends in [ErrNotSupported] on
	// a member that finds the offload's means out of order.
	CollectiveTrial CollectiveKind = iota
	CollectiveBarrier
	CollectiveBroadcast
	CollectiveReduce
	CollectiveAllreduce
	CollectiveAllgather
	CollectiveGather
	CollectiveScatter
	CollectiveAlltoall
	CollectiveScan
	CollectiveExscan
)

// A Collective is one member's part in a collective operation. Unless that is a barrier,
// all members have entered it, and agree on it.
type Collective struct {
	Kind     CollectiveKind
	Root     int
	Dst, Src []byte // a broadcast has only Dst
	// Combine sets each element of dst to that of a combined with that of b, in a reduction.
	Combine     func(dst, a, b []byte)
	ElementSize int
	Tag         uint64
}

// An Offload runs a group's collectives, one at a time. Its calls never overlap, may come
// from a handler, and do not wait for other members. Implementations embed [UnsupportedOffload].
type Offload interface {
	// Start takes the next collective. Advance follows.
	Start(Collective) error
	// Advance goes on as far as it can. After [OffloadPosted] it is called again with the
	// completions of its posts, once those have all succeeded, and after [OffloadWaiting]
	// once it has posted the Context.
	Advance(ended []Completion) (Advanced, error)
	// Close gives back the buffers of a collective in progress, but for those of posts
	// to the Channel, which the caller cancels.
	Close() error

	embedsUnsupportedOffload()
}

// Advanced says how far an [Offload] has come.
type Advanced uint8

// The results of Advance.
const (
	OffloadEnded   Advanced = iota // the collective has ended
	OffloadPosted                  // it waits for its posts
	OffloadWaiting                 // it waits for something else
)
