// Package netif ranks this host's network addresses by how likely other hosts
// are to reach them, chooses among them as the setting Interface says, and finds the
// way out by those.
package netif

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
)

// An Addr is one address of an interface that is up.
type Addr struct {
	IP        netip.Addr
	Subnet    netip.Prefix
	Interface string
	Index     int // of the interface
	rank      int
}

const (
	rankDefaultRoute = iota
	rankOrdinary
	rankNoCarrier // yet: the kernel reports one up to a second late
	rankHeld      // by the loopback interface, for routers to find
	rankBridge    // for containers or guests, perhaps
	rankStock     // such a bridge with the address that it has on every host
	rankLoopback
)

var bridges = []string{"docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "incusbr", "vboxnet"}

// stock are the default addresses of Docker, libvirt, Podman, LXC and VirtualBox.
var stock = []string{"172.17.0.1", "192.168.122.1", "10.88.0.1", "10.0.3.1", "192.168.56.1"}

// All returns the addresses, best first. Link-local IPv6 is left out, since it
// means nothing without the peer's name for the link.
func All() ([]Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	routed := defaultRoutes()
	var all []Addr
	for _, in := range interfaces {
		if in.Flags&net.FlagUp == 0 {
			continue
		}
		rank := rankOrdinary
		switch {
		case in.Flags&net.FlagLoopback != 0:
			rank = rankHeld
		case slices.Contains(routed, in.Name):
			rank = rankDefaultRoute
		case slices.ContainsFunc(bridges, func(b string) bool { return strings.HasPrefix(in.Name, b) }):
			rank = rankBridge
		case in.Flags&net.FlagRunning == 0:
			rank = rankNoCarrier
		}
		addrs, _ := in.Addrs() // an interface that has just gone has none
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && (prefix.Addr().Is4() || !prefix.Addr().IsLinkLocalUnicast()) {
				all = append(all, Addr{prefix.Addr(), prefix.Masked(), in.Name, in.Index, rankOf(prefix.Addr(), rank)})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Addr) int { return cmp.Or(a.rank-b.rank, a.IP.BitLen()-b.IP.BitLen()) })
	return all, nil
}

// rankOf ranks an address of an interface that has the given rank.
func rankOf(ip netip.Addr, rank int) int {
	switch {
	case ip.IsLoopback() || rank == rankHeld && ip.IsLinkLocalUnicast():
		return rankLoopback
	case rank == rankBridge && slices.Contains(stock, ip.String()):
		return rankStock
	}
	return rank
}

// defaultRoutes names the interfaces that have an IPv4 default route.
func defaultRoutes() []string {
	table, _ := os.ReadFile("/proc/thread-self/net/route") // without it, none is preferred
	var names []string
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) > 7 && f[1] == "00000000" && f[7] == "00000000" {
			names = append(names, f[0])
		}
	}
	return names
}

// reachable returns those of all that other hosts may be able to route to: one
// that every host has only if there is nothing else.
func reachable(all []Addr) []Addr {
	worst := rankBridge
	if len(all) > 0 && all[0].rank == rankStock {
		worst = rankStock
	}
	return slices.DeleteFunc(slices.Clone(all), func(a Addr) bool { return a.rank > worst })
}

// Spread keeps at most limit of the addresses, in their order. The interfaces take
// turns, so that one with many does not crowd the others out.
func Spread(addrs []Addr, limit int) []Addr {
	turns, seen := map[Addr]int{}, map[string]int{}
	for _, a := range addrs {
		turns[a] = seen[a.Interface]
		seen[a.Interface]++
	}
	kept := slices.SortedStableFunc(slices.Values(addrs), func(a, b Addr) int { return turns[a] - turns[b] })[:min(limit, len(addrs))]
	return slices.DeleteFunc(slices.Clone(addrs), func(a Addr) bool { return !slices.Contains(kept, a) })
}

// Owner returns the interface that has ip, or "" if this host does not.
func Owner(all []Addr, ip netip.Addr) string {
	for _, a := range all {
		if a.IP == ip || a.IP.IsLoopback() && ip.IsLoopback() {
			return a.Interface
		}
	}
	return ""
}

// Describe lists the addresses for people.
func Describe(all []Addr) string {
	var items []string
	for _, a := range all {
		items = append(items, fmt.Sprintf("%s (%v)", a.Interface, a.IP))
	}
	return cmp.Or(strings.Join(items, ", "), "none")
}
