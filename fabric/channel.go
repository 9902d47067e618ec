package fabric

// A Channel is a space of messages that no wildcard crosses, with credits of
// its own. An endpoint is channel 0, whose completions go to its CQ.
// Implementations embed [UnsupportedChannel].
//
// A post is refused with [ErrAgain], or for a fault of the caller's: a closed
// object, a stale handle, a wrong argument. Trouble with a peer always comes as
// a completion.
type Channel interface {
	// Send sends buf, followed by op.Rest, as one message.
	Send(buf []byte, op SendOp) error
	// Recv receives one message into buf, followed by op.Rest. A receive from one
	// peer makes a link to it, and fails if that peer is lost before a match.
	Recv(buf []byte, op RecvOp) error
	// Peek makes progress, and reports the message that op would match now.
	// If there is none and op.From has been lost, it returns that error.
	Peek(op RecvOp) (m Message, found bool, err error)
	// Cancel asks that the operations with this context end soon, and returns
	// [ErrNotFound] if there is none. Each still ends exactly once, within about
	// 15 ms whatever the peer does: normally, in [ErrCanceled], or in [ErrUnconfirmed].
	// A message is received only if its send does not end in ErrCanceled, and a
	// cancelled receive leaves its message for the next. A small inject counts as sent
	// once it is posted.
	//
	// Without [PausedPeers], and with a peer of the first release, one that has started may
	// need the peer. If it stalls for the peer timeout, it ends by breaking the link.
	Cancel(context uint64) error

	// Read copies from a peer's region to buf, followed by op.Rest.
	Read(buf []byte, op RMAOp) error
	// Write copies buf, followed by op.Rest, to a peer's region. It completes
	// when the target's CPU can see the bytes. Remote accesses are not ordered,
	// among themselves or with messages, except by [Fence] and [Ordered].
	Write(buf []byte, op RMAOp) error
	// Atomic applies each element of operand to the matching element in a peer's
	// region. The operand and op.Compare are copied by the post. An [AtomicRead]
	// has no operand, and reads as many elements as op.Result holds.
	Atomic(operand []byte, op AtomicOp) error

	Triggered

	// NewRequest returns a request for this channel's posts.
	NewRequest() (Request, error)

	// Post queues c as it is, as a completion of this channel. It is never
	// refused for lack of room: it is how a layer ends work of its own.
	Post(c Completion) error

	// Close, on a channel from OpenChannel, cancels its operations, drops its
	// unreceived messages and frees its number. It does not wait: the handler
	// is still called for each operation. Injected messages are still sent.
	// For an endpoint, see [Endpoint].
	Close() error

	embedsUnsupportedChannel()
}

// ChannelConfig configures a channel.
type ChannelConfig struct {
	// Number pairs the channel with those of the same number on peers. Messages
	// that come before it is open wait for it. Number 0 shares the messages of
	// the endpoint itself, and takes over its [OpRemoteWrite] completions.
	Number int
	// Handler gets the channel's completions, from inside any progress call and
	// never from inside a post. The handlers of one CQ run one at a time, in
	// completion order. A handler may post, cancel, add to a counter and close a
	// channel. It must not block, wait or close the endpoint.
	Handler func(Completion)
	// ReportLoss gives the handler an [OpPeerLost] whenever a link goes down,
	// and one with AnyPeer and [ErrClosed] when the endpoint is closed.
	ReportLoss bool
	// Expendable keeps the channel's failures and losses out of the results of the
	// endpoint's Flush and Close. It is for a layer that confirms delivery by itself,
	// or whose messages mean nothing to a peer that has left.
	Expendable bool
}
