// Package sockets is the provider for TCP and, for datagrams, UDP over IPv4 and IPv6. Importing it
// registers it as "sockets".
//
// It owns its sockets: every call on them is a raw, non-blocking system call,
// and payloads are read straight into the caller's buffer.
package sockets

import (
	"errors"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/util/engine"
)

func init() { fabric.Register(Provider()) }

// Provider returns the provider.
func Provider() fabric.Provider { return engine.NewProvider("sockets", 10, Transport()) }

// Transport returns its transport, for a provider that has several.
func Transport() engine.Transport { return transport{} }

// maxOffered bounds the addresses in a name, beside loopback.
const maxOffered = 16

// The round trip of an announcement takes as long as sending about 100 KiB does.
const (
	eagerLimit   = 64 << 10
	awaitedLimit = 128 << 10
)

type transport struct{}

// A device is this host's addresses, as they were when the domain was opened.
type device struct {
	netif.Choice
	offered []netif.Addr // to tell peers of, with loopback
}

func (transport) Name() string { return "sockets" }

func survey(cfg fabric.DomainConfig) (*device, error) {
	choice, err := netif.Choose(cfg.Interface)
	if err != nil {
		return nil, err
	}
	d := &device{choice, netif.Spread(choice.Chosen, maxOffered)}
	loopback := func(a netif.Addr) bool { return a.IP.IsLoopback() }
	if i := slices.IndexFunc(d.All, loopback); i >= 0 && !slices.ContainsFunc(d.offered, loopback) {
		d.offered = append(d.offered, d.All[i])
	}
	if len(d.offered) == 0 {
		return nil, errors.New("no network interface is up with an address; for this host alone, run: ip link set lo up")
	}
	return d, nil
}

func (transport) Probe(cfg fabric.DomainConfig) (engine.Traits, error) {
	d, err := survey(cfg)
	if err != nil {
		return engine.Traits{}, err
	}
	traits := engine.Traits{OtherHosts: true, Coalesce: true, EagerLimit: eagerLimit, AwaitedLimit: awaitedLimit}
	traits.PacketSize, traits.Multicast = d.packetSize(), true
	for _, a := range d.offered {
		i := slices.IndexFunc(traits.Devices, func(d fabric.Device) bool { return d.Name == a.Interface })
		if i < 0 {
			i, traits.Devices = len(traits.Devices), append(traits.Devices, fabric.Device{Name: a.Interface, Detail: "TCP"})
		}
		traits.Devices[i].Addresses = append(traits.Devices[i].Addresses, a.IP.String())
	}
	return traits, nil
}

func (transport) Open(cfg fabric.DomainConfig) (engine.Device, error) {
	d, err := survey(cfg)
	if err != nil {
		return nil, err
	}
	for _, item := range d.Idle {
		cfg.Logger.Warn("a chosen interface is down, or has no address", "interface", item)
	}
	return d, nil
}

func (*device) Close() error { return nil }
