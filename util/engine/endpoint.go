package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// An endpoint is guarded by its worker's lock.
type endpoint struct {
	channel // number 0, whose completions go to the CQ
	laterEndpointMethods

	peers   []*peer // by slot
	ops     opTable
	seq     uint64 // orders posts
	pending int    // unfinished sends and remote accesses
	stats   fabric.Stats
	budgets [2]budget // for messages that no receive awaits
	starved []*lane   // lanes that hold some beyond those
	spare   []*message

	cfg       fabric.EndpointConfig
	dom       *domain
	cq        *cq
	av        *addressVector
	log       *slog.Logger
	media     []medium // as in the domain, but with this endpoint's failures
	hosts     []*Host  // by medium; nil if it is unavailable
	self      *Host
	registrar *Host
	registers Registrar // its port

	name     fabric.Name
	identity handshake.Identity
	setup    endpointSetup
	conns    list[Conn] // all that are open

	spaces     []*space // by channel number
	claimed    map[fabric.Ticket]*message
	lastTicket fabric.Ticket
	regions    map[uint64]*region
	local      localRegions
	notices    []uint64 // writes whose completion has no place yet
	flushes    []*flush
	spareFlush []*flush
	barriers   []*barrier

	closing, closed bool
	closure         closure
	registering     sync.RWMutex // held for writing to close the ports; comes before the worker's lock
	portsClosed     bool         // guarded by registering
}

// laterEndpointMethods keeps the fallback methods deeper than those of channel.
type laterEndpointMethods struct{ fabric.UnsupportedEndpoint }

func (d *domain) OpenEndpoint(cfg fabric.EndpointConfig) (fabric.Endpoint, error) {
	ep, err := d.openEndpoint(cfg)
	if err != nil {
		return nil, failure("open endpoint", err)
	}
	return ep, nil
}

func (d *domain) openEndpoint(cfg fabric.EndpointConfig) (*endpoint, error) {
	cfg.Listen = strings.TrimSpace(cfg.Listen)
	if err := completeEndpoint(&cfg); err != nil {
		return nil, err
	}
	q, _ := cfg.CQ.(*cq)
	if q == nil || q.dom != d {
		return nil, invalid("CQ must be a completion queue of this domain")
	}
	av, _ := cfg.Addresses.(*addressVector)
	if av == nil || av.dom != d {
		return nil, invalid("Addresses must be an address vector of this domain")
	}
	var listen netip.AddrPort
	if cfg.Listen != "" {
		addrs, err := d.resolver().Resolve(context.Background(), cfg.Listen)
		if err != nil {
			return nil, fmt.Errorf("listen: %w", err)
		}
		listen = addrs[0]
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	w := &q.worker
	w.lock()
	defer w.leave()
	if d.closed || w.closed || av.closed {
		return nil, fmt.Errorf("its domain, queue or address vector is %w", fabric.ErrClosed)
	}
	ep := &endpoint{
		cfg: cfg, dom: d, cq: q, av: av, log: d.cfg.Logger, media: slices.Clone(d.media),
		claimed: map[fabric.Ticket]*message{}, regions: map[uint64]*region{},
	}
	ep.channel = channel{w: w, ep: ep, space: ep.spaceFor(0), reportLoss: cfg.ReportLoss, queue: &w.done}
	ep.budgets[forBytes].limit, ep.budgets[forSlots].limit = d.cfg.UnexpectedBytes, cfg.Announcements
	ep.identity.Realm = av.realm
	d.world.random(ep.identity.Instance[:])
	if err := ep.openPorts(listen); err != nil {
		_ = ep.closePorts() // the first error says more
		return nil, err
	}

	q.users++
	d.endpoints = append(d.endpoints, ep)
	w.endpoints = append(w.endpoints, ep)
	av.bind(ep)
	w.poke()
	ep.log.Debug("endpoint open", "name", ep.name.String())
	return ep, nil
}

// openPorts goes from the last medium to the first. The last is the most general,
// so it settles a well-known address's free port for the others.
func (ep *endpoint) openPorts(listen netip.AddrPort) error {
	ep.hosts = make([]*Host, len(ep.media))
	var addresses []fabric.Address
	for i := len(ep.media) - 1; i >= 0; i-- {
		m := &ep.media[i]
		if m.err != nil {
			continue
		}
		h := &Host{
			Endpoint: ep.cfg, Domain: ep.dom.cfg, Listen: listen, Log: ep.log.With("transport", m.name),
			ep: ep, name: m.name, traits: m.traits,
		}
		if h.port, m.err = m.device.OpenPort(h); m.err != nil {
			// Going on would split a well-known address between two owners.
			if listen.IsValid() && len(addresses) == 0 {
				return m.err
			}
			h.Log.Info("transport is unavailable", "error", m.err)
			continue
		}
		ep.hosts[i] = h
		ep.w.ports = append(ep.w.ports, h.port)
		if r, ok := h.port.(Registrar); ok {
			ep.registrar, ep.registers = h, r
		}
		own := slices.Clone(h.port.Addresses())
		for j := range own {
			own[j].Transport = m.name
		}
		if !listen.IsValid() {
			addresses = append(own, addresses...)
		} else if addresses = append(addresses, own...); len(own) > 0 {
			if first, err := netip.ParseAddrPort(own[0].Addr); err == nil {
				listen = netip.AddrPortFrom(listen.Addr(), first.Port())
			}
		}
	}
	if err := noneAvailable(ep.media); err != nil {
		return err
	}
	if listen.IsValid() {
		return ep.nameWellKnown(addresses)
	}
	ep.dom.world.random(ep.identity.Secret[:])
	ep.identity.Claims = []handshake.NameClaim{ep.identity.Secret.Claim()}
	var err error
	ep.name, err = fabric.NameParts{Secret: ep.identity.Secret, Host: ep.av.table.Host, Addresses: addresses}.Name()
	return err
}

// nameWellKnown names the endpoint by its best address, and has it answer to all.
func (ep *endpoint) nameWellKnown(addresses []fabric.Address) error {
	if len(addresses) == 0 {
		return errors.New("the transport has no address")
	}
	best := max(0, slices.IndexFunc(addresses, func(a fabric.Address) bool { return !a.Local }))
	name, err := fabric.NameParts{WellKnown: addresses[best].Addr}.Name()
	if err != nil {
		return err
	}
	ep.name = name.WithKey(ep.cfg.Key)
	ep.identity.Secret = ep.name.Parts().Secret
	for _, a := range addresses {
		if addr, err := netip.ParseAddrPort(a.Addr); err == nil && len(ep.identity.Claims) < handshake.MaxClaims {
			if c := ep.identity.Secret.ClaimAt(addr, ep.av.table.Host); !slices.Contains(ep.identity.Claims, c) {
				ep.identity.Claims = append(ep.identity.Claims, c)
			}
		}
	}
	return nil
}

func (ep *endpoint) closePorts() error {
	var errs []error
	for _, h := range append(ep.hosts, ep.self) {
		if h != nil {
			ep.w.ports = without(ep.w.ports, h.port)
			errs = append(errs, h.port.Close())
		}
	}
	return errors.Join(errs...)
}

func (ep *endpoint) Name() fabric.Name { return ep.name }

func (ep *endpoint) Progress() error {
	w := ep.w
	w.lock()
	if ep.closing {
		w.unlock()
		return failure("progress", fabric.ErrClosed)
	}
	w.poll()
	w.unlock()
	return nil
}

func (ep *endpoint) Stats() fabric.Stats {
	ep.w.lock()
	defer ep.w.unlock()
	s := ep.stats
	s.Regions = len(ep.regions) + ep.local.open
	s.Transport = map[string]uint64{}
	for name, value := range ep.stats.Transport {
		s.Transport[name] = value
	}
	if !ep.closed {
		ep.report(s.Transport)
	}
	return s
}

// report adds the ports' counts, each under its transport's name.
func (ep *endpoint) report(into map[string]uint64) {
	for _, h := range ep.hosts {
		if h == nil {
			continue
		}
		if r, ok := h.port.(Reporter); ok {
			r.Report(func(name string, value uint64) {
				into[h.name+"."+strings.TrimPrefix(name, h.name+".")] = value
			})
		}
	}
}
