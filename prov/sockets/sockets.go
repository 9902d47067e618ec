// Package sockets is the provider for TCP over IPv4 and IPv6. Importing it
// registers it as "sockets".
//
// It owns its sockets: every call on them is a raw, non-blocking system call,
// and payloads are read straight into the caller's buffer.
package sockets

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/util/engine"
)

func init() { fabric.Register(Provider()) }

// Provider returns the provider.
func Provider() fabric.Provider { return engine.NewProvider("sockets", 10, Transport()) }

// Transport returns its transport, for a provider that has several.
func Transport() engine.Transport { return transport{} }

// maxAdvertised bounds the addresses in a name, beside loopback.
const maxAdvertised = 6

// The round trip of an announcement takes as long as sending about 100 KiB does.
const (
	eagerLimit   = 64 << 10
	awaitedLimit = 128 << 10
)

type transport struct{}

// A device is this host's addresses, as they were when the domain was opened.
type device struct {
	all    []netif.Addr
	chosen []netif.Addr // to tell peers of, with loopback
	forced bool         // and to listen on alone
}

func (transport) Name() string { return "sockets" }

func survey(cfg fabric.DomainConfig) (*device, error) {
	all, err := netif.All()
	if err != nil {
		return nil, err
	}
	d := &device{all: all, chosen: netif.Reachable(all), forced: cfg.Interface != ""}
	if d.forced {
		var unknown []string
		if d.chosen, unknown = netif.Select(all, cfg.Interface); len(unknown) > 0 || len(d.chosen) == 0 {
			return nil, fmt.Errorf("%w: wanted interface %q (Interface, or WEFT_INTERFACE), but those that are up with an address are: %s",
				fabric.ErrInvalid, strings.Join(unknown, ","), netif.Describe(all))
		}
	}
	d.chosen = d.chosen[:min(len(d.chosen), maxAdvertised)]
	loopback := func(a netif.Addr) bool { return a.IP.IsLoopback() }
	if i := slices.IndexFunc(all, loopback); i >= 0 && !slices.ContainsFunc(d.chosen, loopback) {
		d.chosen = append(d.chosen, all[i])
	}
	if len(d.chosen) == 0 {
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
	for _, a := range d.chosen {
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
	return d, nil
}

func (*device) Close() error { return nil }
