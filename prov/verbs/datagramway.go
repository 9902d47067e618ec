//go:build verbs && cgo

package verbs

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/util/engine"
)

const (
	maxWays = 1024 // that are cached, beside those of the groups that have been joined
	maxHeld = 256  // packets that wait for their ways
	// A well-known address is looked up again this often while it is used, to follow a restart.
	lookAgain = time.Second
)

// A way is a cached address handle.
type way struct {
	at     netip.AddrPort
	handle ibv.Handle // none until it is found
	found  ibv.Way
	err    error // of the last look-up
	held   int

	// Only for an ip:port.
	id      ibv.ID // during a look-up, and for as long as the port is in a group
	queue   uint32
	askedAt time.Duration
	label   uint32 // a group's port, which the device knows nothing of
	joined  bool
}

type heldPacket struct {
	way    *way
	packet []byte
}

type groupLabel struct {
	gid   netip.Addr
	label uint32
}

func (w *way) queueOf(to *engine.Destination) uint32 { return cmp.Or(to.Queue, w.queue) }

// wayTo returns a way, which may be yet to be found.
func (p *datagramPort) wayTo(to *engine.Destination) (_ *way, err error) {
	w := p.ways[to.Remote]
	if w == nil {
		p.evict()
		if w = (&way{at: to.Remote}); to.Queue != 0 {
			w.handle, err = p.ud.NewHandle(p.ud.WayTo(to.Remote))
		} else {
			err = p.lookUp(w)
		}
		if err == nil {
			p.ways[w.at] = w
		}
	} else if to.Queue == 0 && w.id == (ibv.ID{}) && p.host.Now()-w.askedAt > lookAgain {
		err = p.lookUp(w)
	}
	return w, err
}

func (p *datagramPort) evict() {
	for _, w := range p.ways { // in no order
		if len(p.ways) < maxWays+len(p.groups) {
			return
		}
		if !w.joined {
			p.forget(w)
		}
	}
}

func (p *datagramPort) forget(w *way) {
	p.endLookUp(w)
	delete(p.ways, w.at)
	p.retired, w.handle, w.err = append(p.retired, w.handle), ibv.Handle{}, cmp.Or(w.err, fabric.ErrClosed)
}

func (p *datagramPort) destroyRetired() {
	for _, h := range p.retired {
		h.Destroy()
	}
	p.retired = p.retired[:0]
}

func (p *datagramPort) lookUp(w *way) (err error) {
	if w.id, err = p.manager.NewID(true); err != nil {
		return err
	}
	p.byID[w.id], w.askedAt = w, p.host.Now()
	if !w.at.Addr().IsMulticast() {
		err = w.id.ResolveAddr(p.ip, w.at, p.host.Domain.ConnectTimeout)
	} else if err = w.id.Bind(netip.AddrPortFrom(p.ip, 0)); err == nil {
		err, w.label = w.id.Join(w.at.Addr()), uint32(w.at.Port())
	}
	if err != nil {
		p.endLookUp(w)
	}
	return err
}

func (p *datagramPort) endLookUp(w *way) {
	if w.id == (ibv.ID{}) {
		return
	}
	if w.label != 0 {
		w.id.Leave(w.at.Addr())
	}
	delete(p.byID, w.id)
	w.id.Destroy()
	w.id = ibv.ID{}
}

func (p *datagramPort) takeEvents() {
	for e, ok := p.manager.NextUD(); ok; e, ok = p.manager.NextUD() {
		if w := p.byID[e.ID]; w != nil {
			if w.err = p.follow(w, e); w.err != nil {
				p.host.Log.Info("found no way for datagrams", "to", w.at, "error", w.err)
				p.forgetUnlessJoined(w)
			}
		} else if e.Step == ibv.Requested {
			_ = e.ID.Accept(p.ud.Number, nil) // if it fails, the peer's packets are lost
			e.ID.Destroy()
		}
	}
	p.release()
}

// forgetUnlessJoined leaves a member's way to Leave, which needs it.
func (p *datagramPort) forgetUnlessJoined(w *way) {
	if !w.joined {
		p.forget(w)
	}
}

func (p *datagramPort) follow(w *way, e ibv.UDEvent) error {
	switch e.Step {
	case ibv.AddrResolved:
		return w.id.ResolveRoute(p.host.Domain.ConnectTimeout)
	case ibv.RouteResolved:
		return w.id.Connect(0, nil)
	case ibv.Established, ibv.Joined:
		handle, err := p.ud.NewHandle(e.Way)
		p.retired, w.handle, w.found, w.queue = append(p.retired, w.handle), handle, e.Way, e.Queue
		if e.Step == ibv.Established {
			p.endLookUp(w)
		}
		return err
	}
	return fmt.Errorf("%v, with status %d", e.Step, e.Status)
}

// hold keeps a packet until its way is found, so that other peers need not wait.
func (p *datagramPort) hold(w *way, packet []byte) {
	if len(p.held) == maxHeld {
		p.unreachable++
		p.held[0].way.held--
		p.held = p.held[1:]
	}
	p.held = append(p.held, heldPacket{w, bytes.Clone(packet)})
	w.held++
}

func (p *datagramPort) release() {
	p.held = slices.DeleteFunc(p.held, func(h heldPacket) bool {
		w := h.way
		if w.err == nil && (w.handle == ibv.Handle{} || p.ud.Full()) {
			return false
		}
		if w.held--; w.err != nil || p.ud.Add(h.packet, w.handle, w.queue, w.label) != nil {
			p.unreachable++
		}
		return true
	})
	p.fail(p.ud.Post())
}

// Join implements [engine.MulticastPort]. It waits for the subnet's manager, so that the group is heard when it returns.
func (p *datagramPort) Join(group netip.AddrPort, receive engine.PacketReceiver) error {
	if group.Addr().Is4() != p.ip.Is4() {
		return fmt.Errorf("%w: the endpoint is at %v, and the group is of the other IP version", fabric.ErrInvalid, p.ip)
	}
	w, err := p.wayTo(&engine.Destination{Remote: group})
	if err != nil {
		return err
	}
	p.pump(p.host.Domain.ConnectTimeout, func() bool { return w.err != nil || w.handle != ibv.Handle{} })
	if w.handle == (ibv.Handle{}) {
		err = cmp.Or(w.err, errors.New("rdma_join_multicast: no answer within ConnectTimeout; is a subnet manager running?"))
	} else if !p.attached(w) {
		err = p.ud.Attach(w.found)
	}
	if err != nil {
		p.forget(w)
		return err
	}
	w.joined, p.groups[groupLabel{w.found.GID(), w.label}] = true, receive
	return nil
}

// attached reports whether some group that has been joined has a way's address.
func (p *datagramPort) attached(w *way) bool {
	for g := range p.groups {
		if g.gid == w.found.GID() {
			return true
		}
	}
	return false
}

// Leave implements [engine.MulticastPort].
func (p *datagramPort) Leave(group netip.AddrPort) {
	w := p.ways[group]
	delete(p.groups, groupLabel{w.found.GID(), w.label})
	if w.joined = false; !p.attached(w) {
		p.ud.Detach(w.found)
	}
	p.forget(w)
}
