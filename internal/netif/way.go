package netif

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

// A Way is how to make a socket's packets leave by a chosen interface. The zero value needs nothing.
type Way struct {
	From netip.Addr // to bind it to
	// Device is set if the routing tables would pick another even so. A socket that is
	// bound to a device hears nothing from the others, so that is the last resort.
	Device string
}

// WayTo finds a way to another host by the chosen interfaces.
func (c Choice) WayTo(to netip.Addr) (Way, error) {
	if !c.Forced || Owner(c.All, to) != "" || to.IsLoopback() || to.Zone() != "" {
		return Way{}, nil
	}
	var near, far []Addr
	for _, a := range c.Chosen {
		switch {
		case a.IP.Is4() != to.Is4() || a.IP.IsLoopback():
		case a.Subnet.Contains(to):
			near = append(near, a)
		default:
			far = append(far, a)
		}
	}
	noWay := fmt.Errorf("no route to it leaves by the chosen interfaces (Interface, or WEFT_INTERFACE): %s", Describe(c.Chosen))
	if len(near)+len(far) == 0 {
		return Way{}, noWay
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return Way{}, os.NewSyscallError("socket", err)
	}
	defer sys.Close(fd)
	// Ways that need no device come first, within the subnet and then beyond it.
	for _, group := range [][]Addr{near, far} {
		group = slices.DeleteFunc(group, func(a Addr) bool { return !usable(a.IP) })
		for _, a := range group {
			if carriesNothing(fd, a) || routeOut(fd, to, unix.RTA_SRC, a.IP.AsSlice(), 0) == a.Index {
				return Way{From: a.IP}, nil
			}
		}
		for _, a := range group {
			if routeOut(fd, to, unix.RTA_OIF, native.AppendUint32(nil, uint32(a.Index)), unix.RTM_F_FIB_MATCH) == a.Index {
				return Way{a.IP, a.Interface}, nil
			}
		}
	}
	return Way{}, fmt.Errorf("%w: %w", unix.ENETUNREACH, noWay) // perhaps for now: an interface that is down has no routes
}

// usable is false for an address that has gone, or that IPv6 has not yet found to be unique.
func usable(ip netip.Addr) bool {
	family, at := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: ip.As16()})
	if ip.Is4() {
		family, at = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return true // the dial will say what is wrong
	}
	defer sys.Close(fd)
	return !errors.Is(unix.Bind(fd, at), unix.EADDRNOTAVAIL)
}

// carriesNothing reports whether an interface only holds the address, as on hosts that route for themselves.
func carriesNothing(fd int, a Addr) bool {
	info, err := unix.IoctlGetEthtoolDrvinfo(fd, a.Interface)
	return a.rank == rankHeld || err == nil && unix.ByteSliceToString(info.Driver[:]) == "dummy"
}

var native = binary.NativeEndian

// routeOut asks the kernel by which interface it would send to an address, given one
// more attribute. It returns 0 if there is no route. See rtnetlink(7).
func routeOut(fd int, to netip.Addr, attribute uint16, value []byte, flags uint32) int {
	message := make([]byte, unix.SizeofNlMsghdr+unix.SizeofRtMsg)
	native.PutUint16(message[4:], unix.RTM_GETROUTE)
	native.PutUint16(message[6:], unix.NLM_F_REQUEST)
	request := message[unix.SizeofNlMsghdr:]
	request[0], request[1] = unix.AF_INET6, byte(to.BitLen())
	if to.Is4() {
		request[0] = unix.AF_INET
	}
	if attribute == unix.RTA_SRC {
		request[2] = byte(to.BitLen())
	}
	native.PutUint32(request[8:], flags)
	add := func(attribute uint16, value []byte) {
		message = append(native.AppendUint16(native.AppendUint16(message, uint16(unix.SizeofRtAttr+len(value))), attribute), value...)
	}
	add(unix.RTA_DST, to.AsSlice())
	add(attribute, value)
	native.PutUint32(message, uint32(len(message)))
	if _, errno := sys.Send(fd, message); errno != 0 {
		return 0
	}

	message = make([]byte, 4096)
	n, _ := sys.Recv(fd, message) // the kernel has answered within the send
	replies, _ := syscall.ParseNetlinkMessage(message[:n])
	for _, reply := range replies {
		attributes, _ := syscall.ParseNetlinkRouteAttr(&reply) // an error has none
		for _, a := range attributes {
			if a.Attr.Type == unix.RTA_OIF {
				return int(native.Uint32(a.Value))
			}
		}
	}
	return 0
}

// Shadowed reports whether answers from a chosen address might leave by an interface that was not chosen.
func (c Choice) Shadowed(a Addr) bool {
	return c.Forced && slices.ContainsFunc(c.All, func(other Addr) bool {
		chosen := slices.ContainsFunc(c.Chosen, func(o Addr) bool { return o.Index == other.Index })
		return !chosen && (other.Subnet.Overlaps(a.Subnet) || other.rank == rankDefaultRoute && a.rank == rankDefaultRoute)
	})
}
