package fabric

import "net/netip"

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
