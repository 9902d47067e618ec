//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// An adapter is a device with the IP addresses that lead to it.
type adapter struct {
	ibv.Device
	addresses []address
}

type address struct {
	netip.Prefix // with the host's bits kept
	port         int
}

func probe(domain fabric.DomainConfig) (engine.Traits, error) {
	adapters, err := survey(domain.Interface)
	if err != nil {
		return engine.Traits{}, err
	}
	traits := engine.Traits{OtherHosts: true, Coalesce: true, DeviceAtomics: true, Batch: maxSends * (maxChunk - wire.HeaderSize), HeadStart: headStart}
	for _, a := range adapters {
		traits.DeviceAtomics = traits.DeviceAtomics && a.Atomics && !a.IWARP
		for _, p := range a.Ports {
			if ips := a.addressesOn(p.Number); len(ips) > 0 {
				medium := "InfiniBand"
				if a.IWARP {
					medium = "iWARP"
				} else if p.Ethernet {
					medium = "RoCE"
				}
				traits.Devices = append(traits.Devices, fabric.Device{Name: a.Name, Addresses: ips, Detail: fmt.Sprintf(
					"port %d, %s, MTU %d, %d completion vectors, CQs of up to %d entries", p.Number, medium, p.MTU, a.Vectors, a.MaxCQ)})
			}
		}
	}
	traits.PacketSize, traits.Multicast = packetSize(adapters), true
	return traits, nil
}

// survey returns the usable adapters, by name, each with the addresses that the
// list of interfaces allows. There is at least one.
func survey(interfaces string) ([]adapter, error) {
	all, err := findAdapters()
	if err != nil {
		return nil, err
	}
	choice, err := netif.Choose(interfaces)
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, describe(all))
	}
	var usable []adapter
	for _, a := range all {
		a.addresses = slices.DeleteFunc(slices.Clone(a.addresses), func(ad address) bool {
			named := !choice.Forced || netif.Owner(choice.Chosen, ad.Addr()) != ""
			return !named || !a.Ports[ad.port-1].Active
		})
		if len(a.addresses) > 0 && a.flaw() == "" {
			usable = append(usable, a)
		}
	}
	switch {
	case len(usable) > 0:
		return usable, nil
	case choice.Forced:
		return nil, fmt.Errorf("the interface %q (Interface, or WEFT_INTERFACE) is not an active RDMA port with an IP address: %s", interfaces, describe(all))
	}
	return nil, fmt.Errorf("no RDMA port is active and has an IP address: %s; bring a port up, and give its network interface an address", describe(all))
}

func (a *adapter) flaw() string {
	switch {
	case !a.Connections:
		return "has no reliable connections (EFA is such a device)"
	case a.MaxRequests <= wire.FirstCredits:
		return fmt.Sprintf("has queues of only %d requests (max_qp_wr)", a.MaxRequests)
	case a.MaxReadsOut < 1 || a.MaxReadsIn < 1:
		return "has no RDMA read"
	}
	return ""
}

func (a *adapter) addressesOn(port int) (ips []string) {
	for _, ad := range a.addresses {
		if ad.port == port {
			ips = append(ips, ad.Addr().String())
		}
	}
	return ips
}

func (a *adapter) has(ip netip.Addr) bool {
	return slices.ContainsFunc(a.addresses, func(ad address) bool { return ad.Addr() == ip })
}

func describe(adapters []adapter) string {
	var parts []string
	for _, a := range adapters {
		if flaw := a.flaw(); flaw != "" {
			parts = append(parts, a.Name+" "+flaw)
			continue
		}
		for _, p := range a.Ports {
			has := "no IP address"
			if ips := a.addressesOn(p.Number); len(ips) > 0 {
				has = strings.Join(ips, ", ")
			}
			parts = append(parts, fmt.Sprintf("%s port %d is %s and has %s", a.Name, p.Number, p.State, has))
		}
	}
	return strings.Join(parts, "; ")
}

func findAdapters() ([]adapter, error) {
	if err := ibv.Load(); err != nil {
		return nil, fmt.Errorf("cannot load the RDMA libraries (%w): install rdma-core (on Debian libibverbs1, librdmacm1 and ibverbs-providers)", err)
	}
	names := ibv.Names()
	if len(names) == 0 {
		return nil, errors.New("no RDMA device found: load its kernel driver and ib_uverbs, and install ibverbs-providers; " +
			"without hardware, add Soft-RoCE with: rdma link add rxe0 type rxe netdev INTERFACE")
	}
	unusable := func(err error) error {
		return fmt.Errorf("cannot use %s (%w): load the module rdma_ucm, and check the rights on /dev/infiniband", strings.Join(names, ", "), err)
	}
	devices, err := ibv.Devices()
	if err == nil && len(devices) == 0 {
		err = errors.New("no device opens")
	}
	if err != nil {
		return nil, unusable(err)
	}
	manager, err := ibv.OpenManager()
	if err != nil {
		return nil, unusable(err)
	}
	defer manager.Close()
	byDevice, err := addressesByDevice(manager)
	if err != nil {
		return nil, err
	}
	var adapters []adapter
	for _, d := range devices {
		own := slices.DeleteFunc(byDevice[d.Name], func(ad address) bool { return ad.port < 1 || ad.port > len(d.Ports) })
		slices.SortStableFunc(own, func(a, b address) int { return a.Addr().BitLen() - b.Addr().BitLen() })
		adapters = append(adapters, adapter{d, own})
	}
	slices.SortFunc(adapters, func(a, b adapter) int { return strings.Compare(a.Name, b.Name) })
	return adapters, nil
}

// addressesByDevice lets the connection manager say where each of the host's
// addresses leads, which covers IPoIB, VLANs and bonds alike.
func addressesByDevice(manager *ibv.Manager) (map[string][]address, error) {
	netdevs, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	found := map[string][]address{}
	for _, netdev := range netdevs {
		addrs, err := netdev.Addrs()
		if err != nil {
			return nil, err
		}
		for _, addr := range addrs {
			prefix, err := netip.ParsePrefix(addr.String())
			// A link-local IPv6 address means nothing to a peer without its own zone.
			if ip := prefix.Addr(); err != nil || ip.IsLoopback() || ip.Is6() && ip.IsLinkLocalUnicast() {
				continue
			}
			id, err := manager.NewID(false)
			if err != nil {
				return nil, err
			}
			if id.Bind(netip.AddrPortFrom(prefix.Addr(), 0)) == nil {
				device, port := id.Device()
				found[device] = append(found[device], address{prefix, port})
			}
			id.Destroy()
		}
	}
	return found, nil
}
