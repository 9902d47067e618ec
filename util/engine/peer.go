package engine

import (
	"errors"
	"fmt"
	"iter"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/address"
	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// A peer is what one endpoint keeps for one handle that it has used.
type peer struct {
	handle   fabric.Peer
	link     *link
	traffic  fabric.Traffic
	messages container.List[message] // that await a receive, in the order in which they came
	orphans  int                     // sends and remote accesses that wait for an earlier link to drain, or datagrams that wait to leave
	mailing  *mailing                // on a datagram endpoint
	lost     error                   // why its last link went down

	connection *connection // nil unless the handle is one

	// See merge.go.
	mergedInto *peer
	merged     []*peer
}

// knownPeer returns the state for a handle, or nil if there is none yet.
func (ep *endpoint) knownPeer(h fabric.Peer) *peer {
	if slot := uint(address.Slot(h)); slot < uint(len(ep.peers)) {
		if p := ep.peers[slot]; p != nil && p.handle == h {
			return p
		}
	}
	return nil
}

// linkOf returns the link to a handle's peer, or nil.
func (ep *endpoint) linkOf(h fabric.Peer) *link {
	if p := ep.knownPeer(h); p != nil {
		return p.link
	}
	return nil
}

// peer returns the state for a handle, or nil if the handle is stale.
func (ep *endpoint) peer(h fabric.Peer) *peer {
	if p := ep.knownPeer(h); p != nil {
		return p.current()
	}
	if !ep.av.table.Hold(h) {
		return nil
	}
	return ep.addPeer(h)
}

// addPeer takes over one hold of the handle.
func (ep *endpoint) addPeer(h fabric.Peer) *peer {
	if p := ep.knownPeer(h); p != nil {
		ep.av.table.Release(h)
		return p
	}
	slot := int(address.Slot(h))
	if more := slot + 1 - len(ep.peers); more > 0 {
		ep.peers = append(ep.peers, make([]*peer, more)...)
	}
	ep.peers[slot] = &peer{handle: h}
	return ep.peers[slot]
}

// reclaim forgets a stranger that has no link and nothing queued.
func (ep *endpoint) reclaim(p *peer) {
	if p.link != nil || !p.messages.Empty() || ep.knownPeer(p.handle) != p || p.mergedInto != nil || p.connection != nil {
		return
	}
	ep.releaseMerged(p)
	if ep.av.table.ReleaseStranger(p.handle) {
		ep.forget(p)
	}
}

func (ep *endpoint) forget(p *peer) {
	p.handOver(&ep.departed)
	ep.peers[address.Slot(p.handle)] = nil
	ep.mergeReport(p.handle)
}

// links returns the peers' links, up or not.
func (ep *endpoint) links() iter.Seq[*link] {
	return func(yield func(*link) bool) {
		for _, p := range ep.peers {
			if p != nil && p.link != nil && !yield(p.link) {
				return
			}
		}
	}
}

var errRemoved = fmt.Errorf("%w: it was removed", fabric.ErrBadPeer)

func (ep *endpoint) removePeer(h fabric.Peer) {
	loop := ep.loop
	loop.Lock()
	defer loop.Unlock()
	p := ep.knownPeer(h)
	if p == nil {
		return
	}
	if p.link != nil {
		p.link.end(errRemoved)
		loop.Settle()
	}
	if ep.datagrams != nil {
		ep.datagrams.drop(p, errRemoved)
	}
	ep.dropFrom(p)
	ep.releaseMerged(p)
	ep.forget(p)
}

func (ep *endpoint) Disconnect(h fabric.Peer) error {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	p, err := ep.visit("disconnect", h)
	if p != nil && p.link != nil {
		l := p.link
		ep.takeIn(func() uint64 { return l.in.received }) // its sender may have left in the belief that it arrived
		l.end(lost(errors.New("this side disconnected")))
	}
	return err
}

// isPeer reports whether a handle is good. It makes no state for it.
func (ep *endpoint) isPeer(h fabric.Peer) bool {
	if ep.knownPeer(h) != nil {
		return true
	}
	_, err := ep.av.table.Lookup(h)
	return err == nil
}

// visit checks a handle, and returns its state if there is any.
func (ep *endpoint) visit(op string, h fabric.Peer) (*peer, error) {
	var err error
	p := ep.knownPeer(ep.current(h))
	if ep.closing {
		err = fabric.ErrClosed
	} else if p == nil {
		_, err = ep.av.table.Lookup(h)
	}
	if err != nil {
		return nil, &fabric.OpError{Op: op, Peer: h, Err: err}
	}
	return p, nil
}

func (ep *endpoint) PeerInfo(h fabric.Peer) (fabric.PeerInfo, error) {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	p, err := ep.visit("describe", h)
	var info fabric.PeerInfo
	if e, _ := ep.av.table.Lookup(h); err == nil && ep.isSelf(e) {
		info.Path = selfPath
	}
	if p == nil {
		return info, err
	}
	info.Err = p.lost
	switch l := p.link; {
	case l != nil && l.up:
		info.State, info.Path, info.Reason, info.Detail = fabric.LinkUp, l.conn.host.name, l.setup.reason, l.via.String()
		info.Local, info.Remote = l.conn.ends()
		info.TLS = l.conn.tls.state()
	case p.mailing != nil:
		info.Path, info.Remote = ep.datagrams.path, p.mailing.to.Remote
	case l != nil:
		info.State = fabric.LinkConnecting
		p.connection.describe(&info)
	case p.lost != nil:
		info.State = fabric.LinkDown
	}
	return info, nil
}
