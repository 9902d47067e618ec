package fabric

import "net/netip"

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

// Traffic counts what has passed between an endpoint and a peer.
type Traffic struct {
	Sends, BytesSent     uint64 // messages accepted for sending
	Recvs, BytesReceived uint64 // receives that got a message
	RemoteAccesses       uint64 // reads, writes and atomics accepted for posting
	// Served counts the peer's reads, writes and atomics that succeeded here, and Denied those
	// that were refused. One that an RDMA device does by itself is seen only if
	// its region has a counter, or if it is a write with data.
	Served, BytesServed, Denied uint64
	Errors                      uint64 // operations that failed
	LinksMade, LinksLost        uint64
}

// Add adds the counts of other to t.
func (t *Traffic) Add(other Traffic) {
	t.Sends += other.Sends
	t.BytesSent += other.BytesSent
	t.Recvs += other.Recvs
	t.BytesReceived += other.BytesReceived
	t.RemoteAccesses += other.RemoteAccesses
	t.Served += other.Served
	t.BytesServed += other.BytesServed
	t.Denied += other.Denied
	t.Errors += other.Errors
	t.LinksMade += other.LinksMade
	t.LinksLost += other.LinksLost
}

// PeerStats are the counts for one handle. They hold no secret.
type PeerStats struct {
	Peer   Peer
	Name   string         // as [Name.String] gives it; empty for a sender that was not inserted
	Path   string         // the transport in use; empty unless the link is up
	Remote netip.AddrPort // as in [PeerInfo]
	Traffic
}
