package fabric

// Flags modify an operation. One that does not apply to it is an error.
type Flags uint32

// The flags.
const (
	// Untagged uses the untagged queue, which tagged messages and receives
	// never match. Tag and Ignore must be zero. For Send, Recv and Peek.
	Untagged Flags = 1 << iota
	// Quiet suppresses the completion, unless the operation fails.
	Quiet
	// Inject is Quiet, and gives the buffer back as soon as the post returns.
	// For a Send or Write of at most [Limits.InjectSize] bytes.
	Inject
	// Delivered completes a Send only when the peer has the whole message,
	// matched or not.
	Delivered
	// More hints that another post follows at once, so that this one may wait
	// for the next progress call. For all but Recv.
	More
	// Fence holds this operation, and all later ones to its peer on its channel,
	// until the earlier reads, writes and atomics there have ended and the
	// earlier messages are on their way. For all but Recv.
	Fence
	// WithData makes a Write raise an [OpRemoteWrite] completion with its Data
	// at the target, on the channel of the same number. On a Send it sets HasData
	// for the receiver, who can then tell a Data of 0 from none.
	WithData
	// Multi makes an Untagged Recv take many messages. Each has its own
	// completion, and starts at an Offset that is a multiple of 8. The buffer is
	// handed back by one [OpRelease], when less than MinFree is left, when the
	// next message does not fit, or with an error. Only a message that is
	// larger than a whole unused buffer is truncated.
	Multi
	// Claim makes Peek take the message out of matching, for a later Recv.
	Claim
	// NotifyReady asks that, if this post is refused with ErrAgain, an [OpReady]
	// completion follows when it is worth trying again. Several refusals may
	// share one. None follows if the cause was a full CQ.
	NotifyReady
	// Report gives a completion on success to an operation that has Inject or a
	// Counter. It excludes Quiet.
	Report
	// Ordered makes an Atomic take effect after the earlier atomics to its peer on
	// its channel. Unlike Fence it costs no round trip, unless a device does them.
	Ordered
	// Detach makes a post wait for room where it would get ErrAgain, and uses its
	// [Request] for that wait alone. Once it has room the request is done with it,
	// and it goes on as a post that named none. Later posts to the same queue wait
	// behind it or, with no request, are refused. The request gets a completion
	// only if a cancel or a close ends the post first, which then had no effect.
	// For channels from OpenChannel.
	Detach
	// Transmitted completes a Send only when the peer's host has it, and all that left
	// before it, so that this process may exit. Unlike [Delivered], it does not need
	// the peer's process to run, if the message is within the eager limit. With
	// [Fence] it also waits for the channel's earlier injects that had to be announced.
	Transmitted
	// Discard makes a Recv with no buffer drop every message that it matches and that
	// no other receive awaits, including those that wait now. Their senders succeed. It
	// stays until it is cancelled, and only then has a completion. A client that posts
	// a receive before each request uses it to be rid of replies that come too late.
	Discard
	// Guarded keeps a Recv's buffer from a message whose Data is not that of the RecvOp. The
	// receive takes such a message as if its buffer were empty. It needs a [Request], and excludes Detach.
	Guarded
)

// A SendOp describes a send.
type SendOp struct {
	To      Peer
	Tag     uint64
	Data    uint64 // appears in the receiver's completion
	Context uint64 // appears in the sender's completion, and names the send for Cancel
	Flags   Flags
	Counter Counter  // if set, counts the send, which is then Quiet
	Rest    [][]byte // further pieces of the message, after the first buffer
	Request Request  // if set, takes the send's completion
}

// A RecvOp describes a receive. It matches the earliest message from From whose
// tag equals Tag in every bit that is not set in Ignore.
type RecvOp struct {
	From    Peer
	Tag     uint64
	Ignore  uint64
	Context uint64
	Flags   Flags
	Counter Counter  // if set, counts the receive, which is then Quiet
	Rest    [][]byte // further pieces of the buffer
	MinFree int      // see Multi
	Claimed Ticket   // if set, receives that message, in place of matching
	Request Request  // if set, takes the receive's completion
	Data    uint64   // see Guarded
}

// A Ticket names a claimed message, for one [RecvOp].
type Ticket uint64

// A Message describes one that has arrived, and has not been received.
type Message struct {
	From    Peer
	Tag     uint64
	Data    uint64
	Size    int
	Ticket  Ticket // set if it was claimed
	HasData bool   // it was sent [WithData]
}
