package fabric

import (
	"context"
	"crypto/tls"
	"net/netip"
)

// EndpointConfig configures an endpoint. CQ and Addresses are required. A size
// of 0 takes its default, and one below the minimum is raised to it, so that 1
// always means the least.
type EndpointConfig struct {
	CQ        CQ
	Addresses AddressVector
	// RecvCQ, if set, takes the completions of receives, and [OpRemoteWrite], in
	// place of CQ. From then on the two queues share one lock, and progress on
	// either serves both. So they must agree in ManualProgress and, with it, SingleGoroutine,
	// and unless they share already, one of them must have no endpoint yet.
	RecvCQ CQ

	// Listen is a well-known address, host:port. Port 0 picks a free one, and an
	// empty host means all. Without Listen, the endpoint has an ephemeral name.
	Listen string
	// Key, with Listen, admits only peers whose name for this endpoint has the
	// same key. See [Name.WithKey].
	Key string
	// DialOnly opens no port, and so excludes Listen. Peers answer over the links
	// that this endpoint makes. They may insert its name, which has no address: while
	// there is no link, their posts to it fail at once.
	DialOnly bool
	// Datagram makes an unreliable endpoint, which has messages and no links. Each message, of up to
	// [Limits.DatagramSize] bytes, arrives whole or not at all, and perhaps twice or out of order. A send
	// completes when it has left. Its peers are datagram endpoints too. It needs [Datagram].
	Datagram bool
	// Connected makes an endpoint that talks only over connections: see [Connector]. Unless it is
	// DialOnly, it listens for them. It needs the capability [Connected].
	Connected bool
	// Backlog bounds the requests for a connection that await their answer. More are refused. Default 1024.
	Backlog int
	// ReportLoss raises an [OpPeerLost] completion whenever a link goes down.
	ReportLoss bool

	// SendQueue bounds the unfinished sends, reads, writes and atomics to each
	// peer on each channel. Default 16384.
	SendQueue int
	// RecvQueue bounds the unfinished receives on each channel. Default 65536.
	RecvQueue int
	// TriggerQueue bounds the unfinished [Triggered] posts on each channel. Default 65536.
	TriggerQueue int
	// EagerLimit is the size of the largest message that is sent before a
	// receive asks for it. Half of the peer's Window also bounds it. Default 16 KiB.
	// With the default, a larger message goes early too if there is credit for it: up to
	// 64 KiB over TCP, and 128 KiB there or over shm while such messages find their receives posted.
	EagerLimit int
	// Window is the credit, in bytes, that each peer has on each channel for
	// such messages. Transports size their buffers from it. Default 256 KiB,
	// minimum 1 KiB.
	Window int
	// LinkBuffer, if set, takes the place of Window in sizing a link's shared memory, for a
	// Window that is large for the sake of long paths.
	LinkBuffer int
	// Depth is the credit, in operations, that each peer has for announcing
	// larger messages on each channel, and for remote accesses. Transports size
	// their queues from it. Default 256.
	Depth int
	// Announcements caps the announced messages that no receive awaits, beyond
	// Depth for each peer and channel. Past it senders wait. Default 65536.
	Announcements int
}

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

// An Endpoint sends to and receives from any number of peers, itself included.
// Links are made on first use. Implementations embed [UnsupportedEndpoint].
//
// Close delivers what was sent or injected, for at most the linger time, and
// returns an error if it could not. It also reports, with [ErrUndelivered], earlier
// sends that may have been lost and that no Flush or completion has told of. A message above the eager limit is delivered
// only to a receive, so cancel one that will have none. Close ends all other
// operations with [ErrClosed], and closes the endpoint's channels, counters and
// regions. Their completions can still be read. After it returns, no buffer is
// touched.
type Endpoint interface {
	Channel
	Joiner
	Connector

	// Name is what peers insert to reach this endpoint.
	Name() Name
	// SetKeys replaces [EndpointConfig.Key], and so changes Name. Up to three other keys
	// admit too, for as long as peers may have them. Links that are up stay up.
	SetKeys(key string, others ...string) error
	// OpenChannel opens a channel. A number that is open gives [ErrBusy].
	OpenChannel(ChannelConfig) (Channel, error)
	// OpenCounter opens a counter for this endpoint's operations and regions.
	OpenCounter() (Counter, error)
	// Register makes a region of buf, which may be empty. For local use it costs
	// what a post of buf would, and holds up the CQ's other calls as long.
	Register(buf []byte, cfg RegionConfig) (Region, error)

	// Progress moves data and runs handlers, without blocking.
	Progress() error
	// Flush waits until every send, inject, read, write and atomic posted so far
	// to the peer has ended, on all channels. AnyPeer means all peers. It
	// returns ctx.Err(), or the first error among those and the ones that have failed since
	// the last Flush, unless that was read from the CQ or a request already. In the same
	// way it reports, with [ErrUndelivered], sends that had succeeded and may be lost.
	Flush(ctx context.Context, peer Peer) error
	// Disconnect ends the link to a peer, if there is one. What was sent has
	// the linger time to arrive, or is reported as lost. Both sides fail their operations with [ErrPeerLost], and the next
	// post makes a new link.
	Disconnect(Peer) error
	// SetListening(false) frees the endpoint's ports, so that a successor can take its
	// address while its own links go on. Dials to it are then refused, and it can still dial.
	// With true it takes a well-known address again, unless that is in use. It needs [Operations].
	SetListening(on bool) error

	// PeerInfo describes the link to a peer. It makes none.
	PeerInfo(Peer) (PeerInfo, error)
	// Stats returns the endpoint's counts, also after Close.
	Stats() Stats
	// PeerStats returns the counts of each handle that the endpoint has used, and that is
	// not stale. The first entry, for AnyPeer, has all the rest, so the entries add up to Stats.
	// Without [Operations] there are none.
	PeerStats() []PeerStats

	embedsUnsupportedEndpoint()
}

// A LinkState is the state of the link to a peer.
type LinkState uint8

// The states of a link.
const (
	LinkNone       LinkState = iota // none was needed yet
	LinkConnecting                  // dialing, or in the handshake
	LinkUp
	LinkDown // it broke or could not be made; the next post tries again
)

func (s LinkState) String() string {
	if s > LinkDown {
		return "unknown"
	}
	return [...]string{"none", "connecting", "up", "down"}[s]
}

// PeerInfo describes the link to a peer.
type PeerInfo struct {
	State  LinkState
	Path   string // the transport in use, such as "shm", or "self"
	Reason string // why that one, and not a better one
	Detail string // the transport's own account, such as the addresses in use
	Err    error  // why the last link went down
	// TLS is nil unless the link is up and encrypted. Only its VerifiedChains say who
	// the peer is. It is shared, so do not change it.
	TLS *tls.ConnectionState `json:"-"`

	// Local and Remote are the two ends of a link that is up, if its transport has IP addresses.
	Local, Remote netip.AddrPort
}

// Stats are an endpoint's counts since it was opened, and its present load.
type Stats struct {
	Sends, Recvs             uint64 // messages accepted for sending; receives that got a message
	BytesSent, BytesReceived uint64 // of those
	Rendezvous               uint64 // messages that were announced ahead of their payload
	Direct                   uint64 // payloads and remote accesses that a transport moved by itself
	Unexpected               uint64 // messages that came before their receive
	Discarded                uint64 // messages that a receive with [Discard] dropped
	Unmatched                uint64 // matches that were undone, by a cancel or because the sender had paused
	RemoteAccesses           uint64 // reads, writes and atomics accepted for posting
	Served, BytesServed      uint64 // peers' accesses to regions; see [Traffic]
	Denied                   uint64 // those that were refused
	Errors                   uint64 // operations that failed
	Refused                  uint64 // posts refused with ErrAgain
	LinksMade, LinksLost     uint64
	Rejected                 uint64 // incoming connections and datagrams that were malformed or not admitted
	Dropped                  uint64 // datagrams that no receive awaited, and that there was no room to keep
	Fallbacks                uint64 // dials that took a slower transport, because a better one failed or was unavailable here

	Links         int // links that are up now
	Regions       int // regions that are open now
	QueuedBytes   int // memory charged now for messages that no receive awaits
	Announcements int // announced messages that no receive awaits now

	// Transport holds the transports' own counts, by names like "shm.pulls".
	Transport map[string]uint64
}
