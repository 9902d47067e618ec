//go:build ofi && cgo

package ofi

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// habits are what libfabric does not say of a provider.
type habits struct {
	// packet is the size of the largest send that needs no answer from the receiver's process.
	packet int
	// onDevice says that reads and writes need no process at the target, and that closing a
	// registration stops them. EFA says so itself.
	onDevice bool
	// oneHost is for shm, whose initiator reaches memory by itself. Nothing could revoke a region.
	oneHost bool
}

// candidates are tried in turn, each only if the kernel shows such a device. Loading
// libfabric can take a fifth of a second, which a host with no card is spared.
var candidates = []struct{ provider, device string }{
	{"efa", "/sys/bus/pci/drivers/efa/*:*"},
	{"cxi", "/sys/class/cxi/*"},
	{"opx", "/sys/bus/pci/drivers/hfi1/*:*"},
	{"verbs", "/sys/class/infiniband/*"},
}

func habitsOf(o *fi.Offer) habits {
	h := habits{packet: 8 << 10}
	switch o.Core() {
	case "efa":
		h.packet, h.onDevice = 32<<10, true
	case "cxi":
		h.packet, h.onDevice = 16<<10, true
	case "verbs":
		h.onDevice = true
	case "tcp":
		h.packet = wire.MaxPacket
	case "shm":
		h.packet, h.oneHost = 4<<10, true
	}
	if strings.HasSuffix(o.Provider, ";ofi_rxm") {
		h.packet = 16 << 10
	} else if o.Provider == fi.EFADirect {
		h.packet = 8 << 10
	}
	return h
}

// survey returns the devices that the settings allow, of one provider. The first is the one to use.
func survey(s settings, interfaces string) ([]*fi.Offer, error) {
	if s.Provider != "" {
		offers, err := devicesOf(s.Provider, s.Device, interfaces)
		if errors.As(err, new(fi.Lack)) {
			err = fmt.Errorf("libfabric %s has no provider that fits: %s: %w", fi.Version(), s.Provider, err)
		}
		return offers, err
	}
	var lacks []string
	for _, c := range candidates {
		var lack error = fi.Lack("the kernel shows no such device")
		if found, _ := filepath.Glob(c.device); len(found) > 0 {
			offers, err := devicesOf(c.provider, s.Device, interfaces)
			if lack = err; !errors.As(err, new(fi.Lack)) {
				return offers, err
			}
		}
		lacks = append(lacks, fmt.Sprintf("%s: %v", c.provider, lack))
	}
	return nil, fmt.Errorf("no provider of libfabric fits (%s); %s names any other, such as tcp", strings.Join(lacks, "; "), env.OFIProvider)
}

func devicesOf(provider, device, interfaces string) ([]*fi.Offer, error) {
	all, err := fi.Survey(provider)
	if err != nil {
		return nil, err
	}
	choice, err := netif.Choose(interfaces)
	if err != nil {
		return nil, err
	}
	rank := func(o *fi.Offer) int {
		return slices.IndexFunc(choice.Chosen, func(a netif.Addr) bool { return a.IP == o.IP })
	}
	var usable []*fi.Offer
	var names []string
	for _, o := range all {
		if o.Provider != all[0].Provider || o.IP.IsValid() != all[0].IP.IsValid() || slices.Contains(names, o.String()) { // a worse way to the same device
			continue
		}
		names = append(names, o.String())
		if device != "" && strings.EqualFold(o.Device, device) && !o.IP.IsLinkLocalUnicast() || device == "" && (!o.IP.IsValid() || rank(o) >= 0) {
			usable = append(usable, o)
		}
	}
	switch {
	case len(usable) == 0 && device != "":
		return nil, fmt.Errorf("%w: ofi.Config.Device, or %s, is %q, and libfabric has: %s", fabric.ErrInvalid, env.OFIDevice, device, strings.Join(names, ", "))
	case len(usable) == 0:
		return nil, fi.Lack("none of its devices is on a chosen interface (Interface, or WEFT_INTERFACE): " + strings.Join(names, ", "))
	case !usable[0].IP.IsValid():
		turn := os.Getpid() % len(usable)
		return slices.Concat(usable[turn:], usable[:turn]), nil
	}
	slices.SortStableFunc(usable, func(a, b *fi.Offer) int { return cmp.Compare(uint(rank(a)), uint(rank(b))) })
	return usable, nil
}

func probe(s settings, domain fabric.DomainConfig) (engine.Traits, error) {
	offers, err := survey(s, domain.Interface)
	if err != nil {
		return engine.Traits{}, err
	}
	traits := engine.Traits{
		OtherHosts: !habitsOf(offers[0]).oneHost, Coalesce: true, PullsNeedSender: true,
		Batch: windowBytes / 2, EagerLimit: 64 << 10, AwaitedLimit: 128 << 10,
	}
	traits.EagerLimit, traits.AwaitedLimit = min(traits.EagerLimit, s.CopyLimit), min(traits.AwaitedLimit, s.CopyLimit)
	for _, o := range offers {
		d := fabric.Device{Name: o.Device, Detail: fmt.Sprintf("%s of libfabric %s", o.Provider, fi.Version())}
		if o.IP.IsValid() {
			d.Addresses = []string{o.IP.String()}
		}
		traits.Devices = append(traits.Devices, d)
	}
	return traits, nil
}
