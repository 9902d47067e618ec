package netif

import (
	"fmt"
	"net"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
)

// A Choice is what the setting Interface makes of this host's addresses.
type Choice struct {
	All    []Addr
	Chosen []Addr   // in the order of the setting
	Forced bool     // there is a setting
	Idle   []string // its items that name an interface which is down, or has no address
}

// Choose applies the setting: a list of interfaces, RDMA devices and their ports, patterns of
// those, IP addresses and subnets, and then exclusions. An error in it matches [fabric.ErrInvalid].
func Choose(setting string) (Choice, error) {
	all, err := All()
	if err != nil || setting == "" {
		return Choice{All: all, Chosen: reachable(all)}, err
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return Choice{}, fmt.Errorf("list network interfaces: %w", err)
	}
	h := host{addrs: all, rdma: sysInfiniband}
	for _, in := range interfaces {
		h.interfaces = append(h.interfaces, in.Name)
	}
	return h.choose(setting)
}

// A host is what there is to choose from.
type host struct {
	addrs      []Addr
	interfaces []string // up or not
	rdma       rdmaDevices
}

func (h host) choose(setting string) (Choice, error) {
	wrong := func(what string, why error) (Choice, error) {
		return Choice{}, fmt.Errorf("%w: wanted interface %q (Interface, or WEFT_INTERFACE), but %w", fabric.ErrInvalid, what, why)
	}
	absent := fmt.Errorf("those that are up with an address are: %s", Describe(h.addrs))
	wanted, unwanted, err := env.ParseChoice(setting)
	if err != nil {
		return wrong(setting, fmt.Errorf("%w; %w", err, absent))
	}
	c, rest := Choice{All: h.addrs, Forced: true}, slices.Clone(h.addrs)
	for _, item := range unwanted { // one may match nothing, so that a setting serves hosts with and without a bridge
		matches, _, err := h.matcher(item)
		if err != nil {
			return wrong("^"+item, err)
		}
		rest = slices.DeleteFunc(rest, matches)
	}
	for _, item := range wanted {
		matches, named, err := h.matcher(item)
		if err != nil {
			return wrong(item, err)
		}
		if !slices.ContainsFunc(h.addrs, matches) {
			if !named {
				return wrong(item, absent)
			}
			c.Idle = append(c.Idle, item)
		}
		for _, a := range rest {
			if matches(a) && !slices.Contains(c.Chosen, a) {
				c.Chosen = append(c.Chosen, a)
			}
		}
	}
	if len(wanted) == 0 {
		if c.Chosen = reachable(rest); len(c.Chosen) == 0 {
			c.Chosen = rest // loopback, if anything
		}
	}
	if len(c.Chosen) == 0 {
		return wrong(setting, fmt.Errorf("that leaves none; %w", absent))
	}
	return c, nil
}

// matcher returns the test for one item, and reports whether that names an interface that exists.
func (h host) matcher(item string) (matches func(Addr) bool, named bool, err error) {
	if ip, err := netip.ParseAddr(strings.Trim(item, "[]")); err == nil {
		return func(a Addr) bool { return a.IP == ip.Unmap() }, false, nil
	}
	if strings.Contains(item, "/") {
		subnet, err := netip.ParsePrefix(item)
		if err != nil {
			return nil, false, fmt.Errorf("that is no subnet such as 10.1.0.0/16: %w", err)
		}
		return func(a Addr) bool { return subnet.Contains(a.IP) }, false, nil
	}
	pattern := strings.ToLower(item)
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, false, fmt.Errorf("that is no pattern such as ib*: %w", err)
	}
	fits := func(name string) bool {
		ok, _ := path.Match(pattern, strings.ToLower(name))
		return ok
	}
	names := slices.DeleteFunc(slices.Clone(h.interfaces), func(name string) bool { return !fits(name) })
	names = append(names, h.rdma.interfaces(fits)...)
	return func(a Addr) bool { return slices.Contains(names, a.Interface) }, len(names) > 0, nil
}
