package address

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// ThisHost identifies the boot and the network namespace. Without /proc it
// makes do with the host name: the handshake catches a wrong guess.
func ThisHost() [8]byte {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, err := os.Readlink("/proc/thread-self/ns/net")
	if err != nil {
		namespace, _ = os.Hostname()
	}
	sum := sha256.Sum256(append(boot, namespace...))
	return [8]byte(sum[:])
}

// A Resolver looks up the hosts of well-known names.
type Resolver struct {
	// Timeout bounds each look-up.
	Timeout time.Duration
	// LookupIP is like [net.Resolver.LookupNetIP]. Nil means the system's resolver.
	LookupIP func(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Resolve returns the addresses of a host:port: at least one, sorted, IPv4 first.
// An empty host gives the unspecified address. If ctx ends during a look-up, the
// error matches ctx.Err().
func (r Resolver) Resolve(ctx context.Context, hostPort string) ([]netip.AddrPort, error) {
	host, portText, err := net.SplitHostPort(hostPort)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil {
		return nil, fmt.Errorf("%w: %q is not an address: want host:port, with a port up to 65535", fabric.ErrInvalid, hostPort)
	}
	ips, err := r.lookup(ctx, host)
	if err != nil {
		return nil, fmt.Errorf("the host of %s: %w", hostPort, err)
	}
	addrs := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		addrs[i] = netip.AddrPortFrom(ip.Unmap(), uint16(port))
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare) // so that the first stands for the host
	return slices.Compact(addrs), nil
}

func (r Resolver) lookup(ctx context.Context, host string) ([]netip.Addr, error) {
	if host == "" {
		return []netip.Addr{netip.IPv6Unspecified()}, nil
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip}, nil
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	lookupIP := r.LookupIP
	if lookupIP == nil {
		lookupIP = net.DefaultResolver.LookupNetIP
	}
	limited, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	ips, err := lookupIP(limited, "ip", host)
	if err != nil && ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return ips, err
}

// entryFor prepares a name for a vector.
func (r Resolver) entryFor(ctx context.Context, name fabric.Name) (Entry, error) {
	hostPort := name.Parts().WellKnown
	if hostPort == "" {
		return Entry{Name: name}, nil
	}
	addrs, err := r.Resolve(ctx, hostPort)
	if err != nil {
		return Entry{}, err
	}
	if addrs[0].Addr().IsUnspecified() { // as in package net, it means this host
		addrs[0] = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), addrs[0].Port())
	}
	return Entry{Name: name, resolved: &addrs}, nil
}
