package engine

import (
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/address"
)

// A peer is what one endpoint keeps for one handle that it has used.
type peer struct {
	handle   fabric.Peer
	link     *link
	directed int   // posted receives that name it
	queued   int   // its messages that await a receive
	lost     error // why its last link went down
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

// linked returns the link to a handle's peer, or nil.
func (ep *endpoint) linked(h fabric.Peer) *link {
	if p := ep.knownPeer(h); p != nil {
		return p.link
	}
	return nil
}

// peer returns the state for a handle, or nil if the handle is stale.
func (ep *endpoint) peer(h fabric.Peer) *peer {
	if p := ep.knownPeer(h); p != nil {
		return p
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
	if p.link == nil && p.queued == 0 && ep.knownPeer(p.handle) == p && ep.av.table.ReleaseStranger(p.handle) {
		ep.peers[address.Slot(p.handle)] = nil
	}
}

func (ep *endpoint) removePeer(h fabric.Peer) {
	w := ep.w
	w.lock()
	defer w.leave()
	p := ep.knownPeer(h)
	if p == nil {
		return
	}
	if p.link != nil {
		p.link.end(fmt.Errorf("%w: it was removed", fabric.ErrBadPeer))
		w.settle()
	}
	ep.dropMessages(func(m *message) bool { return m.peer == p }, p)
	ep.peers[address.Slot(h)] = nil
}

func (ep *endpoint) Disconnect(h fabric.Peer) error {
	ep.w.lock()
	defer ep.w.leave()
	p, err := ep.visit("disconnect", h)
	if p != nil && p.link != nil {
		p.link.end(lost(errors.New("this side disconnected")))
	}
	return err
}

// visit checks a handle, and returns its state if there is any.
func (ep *endpoint) visit(op string, h fabric.Peer) (*peer, error) {
	var err error
	p := ep.knownPeer(h)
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
	ep.w.lock()
	defer ep.w.unlock()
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
		info.State, info.Path, info.Reason, info.Detail = fabric.LinkUp, l.conn.host.name, l.setup.reason, l.wire.String()
	case l != nil:
		info.State = fabric.LinkConnecting
	case p.lost != nil:
		info.State = fabric.LinkDown
	}
	return info, nil
}
