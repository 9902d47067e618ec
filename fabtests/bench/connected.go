package bench

import "github.com/weft-fabric/weft/fabric"

// reach returns the handle to post to, for an inserted server. A connection serves
// later cases too, for as long as it is up.
func (n *Node) reach(server fabric.Peer) (fabric.Peer, error) {
	if !n.cfg.Connected {
		return server, nil
	}
	if conn, known := n.connections[server]; known {
		if info, _ := n.ep.PeerInfo(conn); info.State == fabric.LinkUp {
			return conn, nil
		}
		_ = n.ep.Shutdown(conn) // its event may have led to that already
	}
	conn, err := n.ep.Connect(server, nil)
	n.connections[server] = conn
	return conn, err
}

// noteConnection accepts every client, and frees each connection that has ended.
// The calls fail only for one that has been freed.
func (n *Node) noteConnection(c *fabric.Completion) {
	switch {
	case c.Op == fabric.OpConnectRequest:
		_ = n.ep.Accept(c.Peer, nil)
	case c.Op == fabric.OpShutdown || c.Op == fabric.OpConnect && c.Err != nil:
		_ = n.ep.Shutdown(c.Peer)
	}
}
