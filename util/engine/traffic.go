package engine

import (
	"net/netip"

	"github.com/weft-fabric/weft/fabric"
)

// Traffic is counted once, in the peer, which the message path has at hand. The endpoint's
// totals are summed on demand. A peer that is forgotten leaves its counts in endpoint.departed.

// A Locator is a [Link] that has IP addresses, for [fabric.PeerInfo].
type Locator interface {
	Ends() (local, remote netip.AddrPort)
}

func (p *peer) countSend(size int) {
	p.traffic.Sends++
	p.traffic.BytesSent += uint64(size)
}

// trafficOf takes any handle: an operation may outlast its peer, or name none.
func (ep *endpoint) trafficOf(h fabric.Peer) *fabric.Traffic {
	if p := ep.knownPeer(h); p != nil {
		return &p.current().traffic
	}
	return &ep.departed
}

func countRecvs(t *fabric.Traffic, count, bytes int) {
	t.Recvs += uint64(count)
	t.BytesReceived += uint64(bytes)
}

// handOver moves the peer's counts to another total.
func (p *peer) handOver(to *fabric.Traffic) {
	to.Add(p.traffic)
	p.traffic = fabric.Traffic{}
}

func (ep *endpoint) sumTraffic(s *fabric.Stats) {
	t := ep.departed
	for _, p := range ep.peers {
		if p != nil {
			t.Add(p.traffic)
		}
	}
	s.Sends, s.BytesSent, s.Recvs, s.BytesReceived = t.Sends, t.BytesSent, t.Recvs, t.BytesReceived
	s.RemoteAccesses, s.Served, s.BytesServed, s.Denied = t.RemoteAccesses, t.Served, t.BytesServed, t.Denied
	s.Errors, s.LinksMade, s.LinksLost = t.Errors, t.LinksMade, t.LinksLost
}

func (ep *endpoint) PeerStats() []fabric.PeerStats {
	ep.loop.Lock()
	all := append(make([]fabric.PeerStats, 0, len(ep.peers)+1), fabric.PeerStats{Traffic: ep.departed})
	for _, p := range ep.peers {
		if p == nil || p.mergedInto != nil {
			continue
		}
		s := fabric.PeerStats{Peer: p.handle, Traffic: p.traffic}
		if l := p.link; l != nil && l.up {
			s.Path = l.conn.host.name
			_, s.Remote = l.conn.ends()
		}
		all = append(all, s)
	}
	ep.loop.Unlock()
	for i := range all { // messages need not wait for this
		if e, _ := ep.av.table.Lookup(all[i].Peer); !e.Name.IsZero() {
			all[i].Name = e.Name.String()
		}
	}
	return all
}

// ends returns zero addresses unless the transport is a [Locator].
func (c *Conn) ends() (local, remote netip.AddrPort) {
	if w, ok := c.transport().(Locator); ok {
		return w.Ends()
	}
	return local, remote
}
