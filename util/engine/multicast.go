package engine

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/address"
)

// A MulticastPort is a [DatagramPort] that can join groups, and that takes a group as a
// well-known [Target]. Its Traits have Multicast. Closing it leaves them all.
type MulticastPort interface {
	// Join has receive called with the packets that are sent to a group which it has not joined.
	Join(group netip.AddrPort, receive PacketReceiver) error
	// Leave undoes Join.
	Leave(group netip.AddrPort)
}

func (ep *endpoint) Join(group fabric.Name) (fabric.Peer, error) {
	at, err := netip.ParseAddrPort(group.Parts().WellKnown)
	if at = netip.AddrPortFrom(at.Addr().Unmap(), at.Port()); err != nil || !at.Addr().IsMulticast() {
		return fabric.AnyPeer, failure("join", invalid("%v is not a group: want a multicast address and a port, such as 239.1.2.3:7000", group))
	}
	h, err := ep.av.Insert(group)
	if err != nil {
		return fabric.AnyPeer, err
	}
	ep.loop.Lock()
	err = ep.join(h, at, address.DatagramKey(group.Parts().Secret))
	ep.loop.Unlock()
	if err != nil {
		return fabric.AnyPeer, &fabric.OpError{Op: "join", Addr: group.String(), Err: errors.Join(err, ep.av.Remove(h))}
	}
	return h, nil
}

func (ep *endpoint) join(h fabric.Peer, at netip.AddrPort, key uint64) error {
	d := ep.datagrams
	if d == nil {
		return fmt.Errorf("%w by a reliable endpoint; open one with Datagram", fabric.ErrNotSupported)
	}
	port, ok := d.port.(MulticastPort)
	switch {
	case ep.closing:
		return fabric.ErrClosed
	case !ok:
		return fmt.Errorf("%w: the provider lacks the capability %v", fabric.ErrNotSupported, fabric.Multicast)
	case ep.peer(h) == nil: // this also makes the state by which Remove finds the group
		return fabric.ErrBadPeer
	}
	for _, joined := range d.groups {
		if joined == at {
			return fmt.Errorf("%w: the endpoint has joined it already", fabric.ErrBusy)
		}
	}
	if err := port.Join(at, func(packet []byte, from *Destination) { d.receive(&key, packet, from) }); err != nil {
		return err
	}
	if d.groups == nil {
		d.groups = map[fabric.Peer]netip.AddrPort{}
	}
	d.groups[h] = at
	ep.loop.WakePoller()
	return nil
}

func (ep *endpoint) Leave(group fabric.Peer) error {
	var err error
	ep.loop.Lock()
	ep.loop.FlushDeferred() // or else the removal would fail sends to the group that wait in a burst
	if ep.closing {
		err = fabric.ErrClosed
	} else if ep.datagrams == nil || !ep.datagrams.leave(group) {
		err = fmt.Errorf("%w: the endpoint has not joined it", fabric.ErrBadPeer)
	}
	ep.loop.Unlock()
	if err != nil {
		return &fabric.OpError{Op: "leave", Peer: group, Err: err}
	}
	return ep.av.Remove(group)
}

// leave reports whether the endpoint was a member.
func (d *datagrams) leave(group fabric.Peer) bool {
	at, joined := d.groups[group]
	if joined {
		d.port.(MulticastPort).Leave(at)
		delete(d.groups, group)
	}
	return joined
}
