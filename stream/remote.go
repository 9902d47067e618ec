package stream

import "github.com/weft-fabric/weft/fabric"

// A remote is a peer that has connections, or that was dialed.
type remote struct {
	peer     fabric.Peer
	conns    map[connID]*Conn
	linked   map[*Conn]struct{} // those that the next loss of its link ends
	lost     []*Conn            // those that were ended ahead of the report of that loss
	resets   int                // connections that are resetting
	ends     uint64             // frames that were posted to end a stream
	arrived  uint64             // the last of those that its host is known to have
	overdue  int                // connections whose Close has returned ahead of their end
	inserted bool               // the mux holds one insert of its name
	down     bool               // its link was lost, and no connection was made since
}

func (r *remote) remove(c *Conn) {
	delete(r.conns, c.id)
	delete(r.linked, c)
	if len(r.conns) == 0 { // a map never gives back its memory
		r.conns, r.linked, r.lost = map[connID]*Conn{}, nil, nil
	}
}

func (m *Mux) remote(peer fabric.Peer) *remote {
	r := m.remotes[peer]
	if r == nil {
		r = &remote{peer: peer, conns: map[connID]*Conn{}}
		m.remotes[peer] = r
	}
	return r
}

// tidy forgets a remote that is not needed. Removing a name ends its link, so
// that waits until the link is down: dialing again is then cheap too.
func (m *Mux) tidy(r *remote) {
	if len(r.conns) > 0 || r.inserted && !r.down || m.remotes[r.peer] != r {
		return
	}
	delete(m.remotes, r.peer)
	if r.inserted {
		go m.uninsert(r.peer)
	}
}

func (m *Mux) uninsert(peer fabric.Peer) {
	_ = m.av.Remove(peer) // fails only if the vector was closed
}
