package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// An endpoint has a port on each transport, and its name comes from theirs.

// debianHost is the address that Debian's /etc/hosts gives a host's own name. No interface lists it.
var debianHost = netip.AddrFrom4([4]byte{127, 0, 1, 1})

// openPorts goes from the last medium to the first. The last is the most general,
// so it settles a well-known address's free port for the others.
func (ep *endpoint) openPorts(listen netip.AddrPort) error {
	ep.hosts = make([]*Host, len(ep.media))
	var addresses []fabric.Address
	advertises := false // which only the most general medium does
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
			if listen.IsValid() && len(addresses) == 0 || errors.Is(m.err, fabric.ErrInvalid) || errors.Is(m.err, errPortsTaken) {
				return m.err
			}
			level := slog.LevelWarn
			if errors.Is(m.err, syscall.EADDRNOTAVAIL) { // the well-known address is not on this medium
				level = slog.LevelInfo
			}
			h.Log.Log(context.Background(), level, "transport is unavailable", "error", m.err)
			continue
		}
		ep.hosts[i] = h
		ep.loop.Add(h.port)
		if r, ok := h.port.(Registrar); ok && !h.demandsEncryption() {
			ep.registrar, ep.registers = h, r
		}
		if ep.cfg.DialOnly {
			continue
		}
		own := slices.Clone(h.port.Addresses())
		for j := range own {
			own[j].Transport = m.name
		}
		if i == len(ep.media)-1 && m.traits.OtherHosts && !listen.Addr().IsLoopback() {
			own, advertises = ep.outside.ahead(own), len(ep.dom.network.advertised) > 0
		}
		if !listen.IsValid() {
			addresses = append(own, addresses...)
		} else if addresses = append(addresses, own...); len(own) > 0 {
			if last, err := netip.ParseAddrPort(own[len(own)-1].Addr); err == nil {
				listen = netip.AddrPortFrom(listen.Addr(), last.Port())
			}
		}
	}
	if err := noneAvailable(ep.media); err != nil {
		return err
	}
	if listen.IsValid() {
		return ep.nameWellKnown(listen, addresses, advertises)
	}
	ep.dom.world.random(ep.identity.Secret[:])
	ep.identity.Claims = []handshake.NameClaim{ep.identity.Secret.Claim()}
	name, err := fabric.NameParts{Secret: ep.identity.Secret, Host: ep.av.table.Host, Addresses: addresses}.Name()
	ep.name.Store(&name)
	return err
}

// nameWellKnown names the endpoint by its best address, and has it answer to all.
func (ep *endpoint) nameWellKnown(listen netip.AddrPort, addresses []fabric.Address, advertises bool) error {
	if len(addresses) == 0 {
		return errors.New("the transport has no address")
	}
	best := addresses[max(0, slices.IndexFunc(addresses, func(a fabric.Address) bool { return !a.Local }))].Addr
	if advertises {
		best = ep.dom.network.advertised[0].hostPort(listen.Port())
	}
	name, err := fabric.NameParts{WellKnown: best}.Name()
	if err != nil {
		return fmt.Errorf("a transport that is given Host.Listen must report a host and port, or refuse: %w", err)
	}
	if listen.Addr().IsUnspecified() {
		addresses = slices.Insert(addresses, 1, fabric.Address{Addr: netip.AddrPortFrom(debianHost, listen.Port()).String()})
	}
	ep.answersAt = addresses
	ep.useKeys(name, ep.cfg.Key, nil)
	return nil
}

func (ep *endpoint) closePorts() error {
	var errs []error
	for _, h := range append(ep.hosts, ep.self) {
		if h != nil {
			ep.loop.Remove(h.port)
			errs = append(errs, h.port.Close())
		}
	}
	return errors.Join(errs...)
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
