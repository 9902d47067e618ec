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

// An Endpoint sends to and receives from any number of peers, itself included.
// Links are made on first use. Implementations embed [UnsupportedEndpoint].
//
// Close delivers what was sent or injected, for at most the linger time, and
// returns an error if it could not. It also reports, with [ErrUndelivered], earlier
// sends that may have been lost and that no Flush or completion has told of. A message
// above the eager limit is delivered only to a receive, so cancel one that will have none.
//
// Close ends all other operations with [ErrClosed], and closes the endpoint's channels,
// counters and regions. Their completions can still be read. After it returns, no buffer
// is touched.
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
