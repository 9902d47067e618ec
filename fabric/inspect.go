package fabric

// An Inspector is a [Channel] from OpenChannel whose queues can be watched. Layers look for
// it by a type assertion.
type Inspector interface {
	// CountArrivals has a counter count each later message that arrives and finds no receive.
	// That is how to wait for something to Peek at.
	CountArrivals(Counter) error
	// Backlog lists what has not ended, at most limit of each kind, for a person to read.
	// It makes no progress.
	Backlog(limit int) Backlog
}

// A Backlog is a channel's unfinished work, in about the order in which it came.
type Backlog struct {
	Posts     []Pending
	Unmatched []Message
	More      int // of either kind, beyond the limit
}

// A Pending is a post that has not ended.
type Pending struct {
	Op          Op
	Peer        Peer
	Tag, Ignore uint64
	Data        uint64 // of a send, or what a [Guarded] receive wants
	Size        int    // of its buffers
}
