//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

const (
	backlog      = 1024 // the kernel's default cap
	maxHalfOpen  = 4096
	maxAddresses = 8
	bindAttempts = 8
)

// listen listens on the adapter's addresses that Host.Listen allows, all on one port. The
// connection manager has no loopback, so there an address of the adapter stands
// in, and other hosts are refused.
func (p *port) listen() (err error) {
	if p.host.Endpoint.DialOnly {
		return nil
	}
	ip := p.host.Listen.Addr().Unmap()
	p.localOnly = ip.IsLoopback()
	var ips []netip.Addr
	for _, ad := range p.adapter.addresses {
		if !ip.IsValid() || ip.IsUnspecified() || p.localOnly && len(ips) == 0 || ip == ad.Addr() {
			ips = append(ips, ad.Addr())
		}
	}
	err = p.host.TryPorts(func(number uint16) (err error) {
		// A port that is free on the first address may be taken on another.
		for range bindAttempts {
			p.closeListeners()
			if err = p.listenOn(ips, number); number != 0 || !errors.Is(err, syscall.EADDRINUSE) {
				break
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, id := range p.listeners[:min(len(p.listeners), maxAddresses)] {
		local := id.Local()
		if p.localOnly {
			local = netip.AddrPortFrom(ip, local.Port())
		}
		p.addresses = append(p.addresses, fabric.Address{Addr: local.String()})
	}
	return nil
}

// listenOn leaves out an address that cannot be used, as long as another can.
func (p *port) listenOn(ips []netip.Addr, number uint16) (failure error) {
	for _, ip := range ips {
		id, err := p.manager.NewID(false)
		if err != nil {
			return err
		}
		at := netip.AddrPortFrom(ip, number)
		if err = errors.Join(p.classify(id), id.Bind(at)); err == nil {
			err = id.Listen(backlog)
		}
		if err == nil {
			p.listeners, number = append(p.listeners, id), id.Local().Port()
			continue
		}
		id.Destroy()
		if failure = fmt.Errorf("listen on %v: %w%s", at, err, p.portTrouble()); errors.Is(err, syscall.EADDRINUSE) {
			return failure
		}
		p.host.Log.Warn("left an address out", "error", failure)
	}
	if len(p.listeners) > 0 {
		return nil
	}
	return failure
}

func (p *port) closeListeners() {
	for _, id := range p.listeners {
		id.Destroy()
	}
	p.listeners = nil
}

// portTrouble names the ports in use that are down now, for the end of an error.
func (p *port) portTrouble() (text string) {
	for _, was := range p.adapter.Ports {
		if len(p.adapter.addressesOn(was.Number)) == 0 {
			continue
		}
		if now := p.memory.ctx.Port(was.Number); !now.Active {
			text += fmt.Sprintf("; %s port %d is %s", p.adapter.Name, was.Number, now.State)
		}
	}
	return text
}

func (p *port) hello(refusal wire.Refusal) []byte {
	h := wire.Hello{Version: wire.Version, Refusal: refusal, Buffer: uint16(p.sizes.chunk)}
	if m := p.memory; refusal == 0 {
		h.Scopes, h.Beacon, h.BeaconKey = [2]uint32{p.scope, m.scope}, m.beacon.Addr, m.beacon.RKey
	}
	return h.Bytes()
}

// accept answers a request. The engine hears of the link once it is established.
func (p *port) accept(e ibv.CMEvent) {
	refuse := func(refusal wire.Refusal, why error) {
		p.host.Refused(e.ID.Remote().String(), why)
		e.ID.Reject(p.hello(refusal))
	}
	hello, ok := wire.ParseHello(e.Data)
	if !ok || !hello.Usable() {
		refuse(wire.WrongVersion, errors.New("it does not speak this version of the protocol"))
		return
	}
	if device, _ := e.ID.Device(); device != p.adapter.Name {
		refuse(wire.NoResources, fmt.Errorf("it came through %s, not %s", device, p.adapter.Name))
		return
	}
	if p.halfOpen >= maxHalfOpen {
		e.ID.Reject(p.hello(wire.Busy))
		return
	}
	var path *ibv.Path
	var pairing ibv.Pairing
	var err error
	local := e.ID.Local().Addr() == e.ID.Remote().Addr()
	if !p.adapter.IWARP { // Elsewhere the addresses are only the peer's word.
		path, pairing, err = e.ID.Settled()
		local = err == nil && path.GID == path.RemoteGID
	}
	if err == nil && p.localOnly && !local {
		refuse(wire.LocalOnly, errors.New("the endpoint listens on loopback"))
		return
	}
	var l *link
	if err == nil {
		l, err = p.newLink()
	}
	if err != nil {
		refuse(wire.NoResources, err)
		return
	}
	l.local, l.remote = e.ID.Local(), e.ID.Remote()
	l.greet(hello)
	if err = l.openInbox(e.ID); err == nil && path != nil {
		err = l.connect(path, pairing)
	}
	if err == nil {
		err = e.ID.Accept(l.qp.Number, p.hello(0))
	}
	if err != nil {
		refuse(wire.NoResources, err)
		l.Close()
		return
	}
	l.id, l.halfOpen = e.ID, true
	p.handlers[e.ID] = l.onEvent
	p.halfOpen++
}

// StopListening implements [engine.Relistener].
func (p *port) StopListening() { p.closeListeners() }

// ListenAgain implements [engine.Relistener].
func (p *port) ListenAgain() error {
	addresses := p.addresses
	defer func() { p.addresses = addresses }()
	p.addresses = nil
	return p.listen()
}

// Ends implements [engine.Locator].
func (l *link) Ends() (local, remote netip.AddrPort) { return l.local, l.remote }
