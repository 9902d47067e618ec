package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
)

// maxAdvertised bounds the items of Advertise, and the addresses that they put in a name.
const maxAdvertised = 4

// errPortsTaken fails an endpoint, which would otherwise be left to shared memory alone.
var errPortsTaken = errors.New("every port is taken; widen PortRange, or WEFT_PORT_RANGE")

// A network is the settings of a domain that say where its endpoints are found. They
// are checked here, so that a wrong one is an error under every provider.
type network struct {
	firstPort, lastPort uint16 // or 0
	advertised          []advertised
}

type advertised struct {
	host string
	port uint16 // 0 for the one that is listened on
}

func parseNetwork(cfg fabric.DomainConfig) (n network, err error) {
	if n.firstPort, n.lastPort, err = parsePortRange(cfg.PortRange); err != nil {
		return n, err
	}
	if n.advertised, err = parseAdvertise(cfg.Advertise); err != nil {
		return n, err
	}
	if cfg.SharedDir != "" {
		// The dot fails for anything but a folder.
		if err := unix.Access(cfg.SharedDir+"/.", unix.R_OK|unix.W_OK|unix.X_OK); err != nil {
			return n, invalid("SharedDir, or WEFT_SHARED_DIR, is %q; want a folder that this process can write to (%v)",
				cfg.SharedDir, os.NewSyscallError("access", err))
		}
	}
	return n, nil
}

func parsePort(text string) (uint16, bool) {
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	return uint16(n), err == nil && n > 0
}

func parsePortRange(text string) (first, last uint16, err error) {
	if text == "" {
		return 0, 0, nil
	}
	from, to, isRange := strings.Cut(strings.NewReplacer(":", "-", "..", "-", "–", "-").Replace(text), "-")
	if !isRange {
		to = from
	}
	first, firstOK := parsePort(from)
	last, lastOK := parsePort(to)
	if !firstOK || !lastOK || first > last {
		return 0, 0, invalid("PortRange, or WEFT_PORT_RANGE, is %q; want one port, or a range such as 7000-7099, within 1-65535", text)
	}
	return first, last, nil
}

func parseAdvertise(text string) (list []advertised, err error) {
	items := env.Words(text)
	for _, item := range items {
		a, ok := advertised{host: item}, true
		if host, port, err := net.SplitHostPort(item); err == nil {
			a.host = host
			a.port, ok = parsePort(port)
		} else if strings.HasPrefix(item, "[") && strings.HasSuffix(item, "]") {
			a.host = item[1 : len(item)-1]
		}
		if ip, err := netip.ParseAddr(a.host); err == nil {
			ok = ok && !ip.IsUnspecified() && !ip.IsMulticast() && ip.Zone() == ""
		} else { // a host name, which is not a mistyped address
			ok = ok && len(a.host) < 250 && strings.Trim(a.host, "0123456789.") != "" &&
				strings.Trim(strings.ToLower(a.host), "abcdefghijklmnopqrstuvwxyz0123456789.-_") == ""
		}
		if ok {
			list = append(list, a)
		}
	}
	if len(list) < len(items) || len(list) > maxAdvertised || len(list) == 0 && text != "" {
		return nil, invalid("Advertise, or WEFT_ADVERTISE, is %q; want up to %d of host or host:port, such as 203.0.113.7:7000", text, maxAdvertised)
	}
	return list, nil
}

// An outside is an endpoint's advertised addresses, looked up. A port of 0 is yet to be filled in.
type outside []netip.AddrPort

// lookUpOutside fails only for an ephemeral name, which has to hold addresses. A well-known
// one holds the host name, which may be known only once the service is up.
func (d *domain) lookUpOutside(cfg fabric.EndpointConfig) (all outside, err error) {
	if cfg.DialOnly {
		return nil, nil
	}
	for _, a := range d.network.advertised {
		addrs, err := d.resolver().Resolve(context.Background(), a.hostPort(0))
		if err != nil && cfg.Listen == "" {
			return nil, fmt.Errorf("look up Advertise, or WEFT_ADVERTISE: %w", err)
		}
		all = append(all, addrs...)
	}
	return all[:min(len(all), maxAdvertised)], nil
}

func (a advertised) hostPort(listening uint16) string {
	return net.JoinHostPort(a.host, strconv.Itoa(int(cmp.Or(a.port, listening))))
}

// ahead returns a transport's own addresses, behind the advertised ones.
func (o outside) ahead(own []fabric.Address) (all []fabric.Address) {
	if len(own) == 0 {
		return nil
	}
	first, _ := netip.ParseAddrPort(own[0].Addr)
	for _, a := range o {
		at := netip.AddrPortFrom(a.Addr(), cmp.Or(a.Port(), first.Port()))
		if address := (fabric.Address{Transport: own[0].Transport, Addr: at.String()}); !slices.Contains(own, address) {
			all = append(all, address)
		}
	}
	return append(all, own...)
}

// TryPorts calls listen with the port of the well-known address, if that has one. Otherwise it
// tries those of the domain's PortRange while they are in use or, with no range, gives 0 for any.
func (h *Host) TryPorts(listen func(port uint16) error) error {
	n := h.ep.dom.network
	if h.Listen.Port() != 0 || n.firstPort == 0 {
		return listen(h.Listen.Port())
	}
	var start [2]byte // so that the ranks of a host do not all try the same ones
	h.ep.dom.world.random(start[:])
	count := int(n.lastPort-n.firstPort) + 1
	for i := range count {
		if err := listen(n.firstPort + uint16((int(le.Uint16(start[:]))+i)%count)); !errors.Is(err, unix.EADDRINUSE) {
			return err
		}
	}
	return fmt.Errorf("listen on %d-%d: %w: %w", n.firstPort, n.lastPort, unix.EADDRINUSE, errPortsTaken)
}
