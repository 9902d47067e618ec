package engine

import (
	"fmt"
	"net/netip"

	"github.com/weft-fabric/weft/fabric"
)

// A Relistener is a [Port] that can give its address up, and keep its links.
type Relistener interface {
	// StopListening frees the address. It may be called when the port does not listen.
	StopListening()
	// ListenAgain follows StopListening, and takes Host.Listen, which has a port by now.
	// What Addresses returns must not change.
	ListenAgain() error
}

func (ep *endpoint) SetListening(on bool) error {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	if err := ep.setListening(on); err != nil {
		return failure("set listening", err)
	}
	return nil
}

func (ep *endpoint) setListening(on bool) error {
	switch {
	case ep.closing:
		return fabric.ErrClosed
	case on && ep.cfg.DialOnly:
		return invalid("the endpoint is DialOnly")
	case on != ep.deaf:
		return nil
	case on && ep.cfg.Listen == "":
		return invalid("only a well-known address can be taken again")
	}
	ports := map[*Host]Relistener{}
	for _, h := range ep.hosts {
		if h == nil {
			continue
		}
		port, ok := h.port.(Relistener)
		if !ok {
			return fmt.Errorf("%w by the transport %s", fabric.ErrNotSupported, h.name)
		}
		ports[h] = port
	}
	var err error
	for i := len(ep.hosts) - 1; on && err == nil && i >= 0; i-- { // in the order of openPorts
		if h := ep.hosts[i]; h != nil {
			h.settlePort()
			err = ports[h].ListenAgain()
		}
	}
	if ep.deaf = !on || err != nil; ep.deaf { // so that the address is never split between two owners
		for _, port := range ports {
			port.StopListening()
		}
		ep.dropIncoming()
	}
	return err
}

// settlePort replaces a port of 0 with the one that the transport picked.
func (h *Host) settlePort() {
	for _, a := range h.port.Addresses() {
		if at, err := netip.ParseAddrPort(a.Addr); err == nil {
			h.Listen = netip.AddrPortFrom(h.Listen.Addr(), at.Port())
			return
		}
	}
}
