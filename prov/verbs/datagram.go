//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/util/engine"
)

// A datagram endpoint is one UD queue pair. An ephemeral name holds its GID, LID and number, which is
// also what a packet tells of its sender. An ip:port, of a well-known name or a group, has
// no queue: the connection manager finds the way there. See datagramway.go.

// closeWait bounds the time that Close gives to packets that the port has taken.
const closeWait = time.Second

type datagramPort struct {
	host     *engine.Host
	receive  engine.PacketReceiver
	writable func()
	arrived  func(ibv.Arrival) // p.arrival, made once
	from     engine.Destination

	manager  *ibv.Manager
	listener ibv.ID
	ip       netip.Addr
	ud       *ibv.UD
	broken   error
	blocked  bool

	ways    map[netip.AddrPort]*way // by GID and LID, or by ip:port
	byID    map[ibv.ID]*way
	retired []ibv.Handle // that sends may still be using
	held    []heldPacket
	groups  map[groupLabel]engine.PacketReceiver

	unreachable uint64 // packets that were dropped for want of a way
}

// packetSize is the least MTU of the ports, or 0 if an adapter has no datagrams.
func packetSize(adapters []adapter) int {
	var sizes []int
	for _, a := range adapters {
		if !ibv.HasDatagrams(a.Name) {
			return 0
		}
		for _, ad := range a.addresses {
			sizes = append(sizes, a.Ports[ad.port-1].MTU)
		}
	}
	return slices.Min(sizes)
}

// OpenDatagrams implements [engine.DatagramDevice].
func (d *device) OpenDatagrams(h *engine.Host, receive engine.PacketReceiver, writable func()) (engine.DatagramPort, error) {
	p := &datagramPort{
		host: h, receive: receive, writable: writable, ip: h.Listen.Addr().Unmap(),
		ways: map[netip.AddrPort]*way{}, byID: map[ibv.ID]*way{}, groups: map[groupLabel]engine.PacketReceiver{},
	}
	p.arrived = p.arrival
	if !p.ip.IsValid() || p.ip.IsUnspecified() {
		p.ip = d.adapters[0].addresses[0].Addr()
	} else if !slices.ContainsFunc(d.adapters, func(a adapter) bool { return a.has(p.ip) }) {
		return nil, fmt.Errorf("listen on %v: %w: %s", p.ip, syscall.EADDRNOTAVAIL, describe(d.adapters))
	}
	if err := p.open(); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *datagramPort) open() (err error) {
	if p.manager, err = ibv.OpenManager(); err != nil {
		return err
	}
	if p.listener, err = p.manager.NewID(true); err != nil {
		return err
	}
	if !p.host.Listen.IsValid() {
		err = p.listener.Bind(netip.AddrPortFrom(p.ip, 0))
	} else if err = p.host.TryPorts(func(number uint16) error { return p.listener.Bind(netip.AddrPortFrom(p.ip, number)) }); err == nil {
		err = p.listener.Listen(backlog)
	}
	if err != nil {
		return fmt.Errorf("listen on %v: %w", p.ip, err)
	}
	if p.ud, err = ibv.OpenUD(p.listener); err != nil {
		return err
	}
	return errors.Join(
		p.host.Watch(p.manager.FD(), unix.EPOLLIN, func(uint32) { p.takeEvents() }),
		p.host.Watch(p.ud.FD(), unix.EPOLLIN, func(uint32) { p.ud.TakeNotices() }),
	)
}

func (p *datagramPort) Addresses() []fabric.Address {
	if p.host.Listen.IsValid() {
		return []fabric.Address{{Addr: p.listener.Local().String()}}
	}
	return []fabric.Address{{Addr: fmt.Sprintf("%v/%d", p.ud.Own, p.ud.Number)}}
}

func (p *datagramPort) Choose(targets []engine.Target) (engine.Destination, error) {
	for _, t := range targets {
		text, number, _ := strings.Cut(t.Addr, "/")
		at, err := netip.ParseAddrPort(text)
		queue, _ := strconv.ParseUint(number, 10, 24) // 0 if there is none
		if err == nil && (t.WellKnown && at.Addr().Is4() == p.ip.Is4() || !t.WellKnown && queue != 0) {
			return engine.Destination{Remote: at, Queue: uint32(queue)}, nil
		}
	}
	return engine.Destination{}, fmt.Errorf("%w: no address in its name can be reached from %v", fabric.ErrInvalid, p.ip)
}

func (p *datagramPort) Send(data []byte, packets []engine.Packet) (sent int, err error) {
	if p.broken != nil {
		return 0, p.broken
	}
	for _, packet := range packets {
		var taken bool
		if taken, err = p.send(data[:packet.Size], packet.To); !taken {
			p.blocked = err == nil
			break
		}
		sent, data = sent+1, data[packet.Size:]
	}
	p.fail(p.ud.Post())
	return sent, err
}

func (p *datagramPort) send(packet []byte, to *engine.Destination) (taken bool, err error) {
	if p.ud.Full() || len(p.retired) > maxWays {
		return false, nil
	}
	w, err := p.wayTo(to)
	switch {
	case err != nil:
		return false, err
	case w.handle == ibv.Handle{} || w.held > 0:
		p.hold(w, packet)
	default:
		err = p.ud.Add(packet, w.handle, w.queueOf(to), w.label)
	}
	return err == nil, err
}

func (p *datagramPort) fail(err error) {
	if err != nil && p.broken == nil {
		p.broken = fmt.Errorf("the queue pair has failed; open a new endpoint: %w", err)
		p.host.Log.Error("a datagram endpoint has failed", "error", err)
	}
}

func (p *datagramPort) arrival(a ibv.Arrival) {
	receive := p.receive
	if a.Label != 0 {
		receive = p.groups[groupLabel{a.To, a.Label}]
	}
	if receive != nil { // or else it is for another port at a group's address
		p.from = engine.Destination{Remote: a.From, Queue: a.Queue}
		receive(a.Packet, &p.from)
	}
}

func (p *datagramPort) Poll(thorough bool) (busy bool) {
	const thoroughPolls = 8 // which empty the completion queue
	for range thoroughPolls {
		n, err := p.ud.Poll(p.arrived)
		p.fail(err)
		if busy = busy || n > 0; n == 0 || !thorough {
			break
		}
	}
	if len(p.held) > 0 {
		p.release()
	}
	if len(p.retired) > 0 && p.ud.Sending() == 0 {
		p.destroyRetired()
	}
	if p.blocked && (p.broken != nil || !p.ud.Full() && len(p.retired) <= maxWays) {
		p.blocked = false
		p.writable()
	}
	return busy
}

func (p *datagramPort) Arm() bool { return p.ud.Arm() && (!p.blocked || p.ud.Sending() > 0) }

func (p *datagramPort) Report(add func(string, uint64)) { add("unreachable", p.unreachable) }

// pump serves the connection manager until done, for at most a time. It is for calls that may take a while.
func (p *datagramPort) pump(limit time.Duration, done func() bool) {
	for start := time.Now(); !done() && time.Since(start) < limit; p.takeEvents() {
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(p.manager.FD()), Events: unix.POLLIN}}, 1) // only a pause
	}
}

func (p *datagramPort) Close() (err error) {
	if p.ud != nil {
		p.pump(min(closeWait, p.host.Domain.Linger), func() bool {
			_, err := p.ud.Poll(func(ibv.Arrival) {})
			p.fail(err)
			p.release()
			return p.broken != nil || len(p.held)+p.ud.Sending() == 0
		})
		p.host.Unwatch(p.ud.FD())
		for at, w := range p.ways {
			if w.joined {
				p.Leave(at)
			}
			p.forget(w)
		}
		err = p.ud.Halt()
		p.destroyRetired()
		err = errors.Join(err, p.ud.Close())
	}
	if p.listener != (ibv.ID{}) {
		p.listener.Destroy()
	}
	if p.manager != nil {
		p.host.Unwatch(p.manager.FD())
		p.manager.Close()
	}
	return err
}
