package stream

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/weft-fabric/weft/fabric"
)

// Open opens an endpoint of the best provider that meets cfg.Hints, and a mux on
// it. The address is a host:port to listen on, where an empty host means all and
// port 0 a free one. An empty address gives the endpoint an ephemeral name.
func Open(address string, cfg Config) (*Mux, error) {
	m, err := open(address, cfg)
	if err != nil {
		return nil, opError("open", nil, nil, err)
	}
	m.ownsPort, m.detoursLeft = m.addr.Name.Parts().WellKnown != "", maxDetours
	return m, nil
}

func open(address string, cfg Config) (m *Mux, err error) {
	if cfg, err = cfg.complete(); err != nil {
		return nil, err
	}
	if cfg.DialOnly && address != "" {
		return nil, fmt.Errorf("%w: Config.DialOnly takes no address to listen on", fabric.ErrInvalid)
	}
	if address, err = numericPort(context.Background(), address); err != nil {
		return nil, err
	}
	infos, err := fabric.Discover(cfg.Hints)
	if err != nil {
		return nil, err
	}
	domain, err := infos[0].Open()
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, domain.Close())
		}
	}()
	ec := endpointConfig(address, cfg, infos[0].Caps)
	if ec.CQ, err = domain.OpenCQ(fabric.CQConfig{}); err != nil {
		return nil, err
	}
	if ec.Addresses, err = domain.OpenAddressVector(); err != nil {
		return nil, err
	}
	ep, err := domain.OpenEndpoint(ec)
	if err != nil {
		return nil, err
	}
	if m, err = NewMux(ep, ec.Addresses, cfg); err != nil {
		return nil, err
	}
	m.domain = domain
	if at, err := netip.ParseAddrPort(address); err == nil && !at.Addr().IsUnspecified() {
		if own, _ := netip.ParseAddrPort(m.addr.String()); own.Addr() == at.Addr() {
			m.bound = own
		}
	}
	return m, nil
}

// An endpoint gives credit back by halves, and all connections to a peer share it. So that of an
// endpoint that a mux opens is linkWindows times the connections' window: for half as many of them, the
// whole of it can be on the way.
const (
	linkWindows = 32
	linkBuffer  = 1 << 20 // the least credit, and all that shared memory can use
)

func endpointConfig(address string, cfg Config, caps fabric.Caps) fabric.EndpointConfig {
	ec := fabric.EndpointConfig{Listen: address, DialOnly: cfg.DialOnly && caps.Has(fabric.DialOnly)}
	if address != "" {
		ec.Key = cfg.Key
	}
	ec.Window = min(max(2*cfg.Window, linkBuffer), maxWindow)
	if caps.Has(fabric.Operations) { // an older provider might set that much memory aside
		ec.LinkBuffer, ec.Window = linkBuffer, min(max(linkWindows*cfg.Window, linkBuffer), maxWindow)
	}
	return ec
}
