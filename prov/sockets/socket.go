package sockets

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

func newSocket(ip netip.Addr) (int, error) { return socketFor(ip, unix.SOCK_STREAM) }

func socketFor(ip netip.Addr, kind int) (int, error) {
	family := unix.AF_INET6
	if ip.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func bindToDevice(fd int, device string) error {
	if err := unix.BindToDevice(fd, device); err != nil {
		return fmt.Errorf("bind to interface %s, which the routing tables pass over: %w; before Linux 5.7 that takes CAP_NET_RAW", device, err)
	}
	return nil
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	sa := &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
	if zone := a.Addr().Zone(); zone != "" {
		if in, err := net.InterfaceByName(zone); err == nil { // or else the kernel refuses the address
			sa.ZoneId = uint32(in.Index)
		}
	}
	return sa
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return netip.AddrPort{}
}

func localAddr(fd int) netip.AddrPort {
	sa, _ := unix.Getsockname(fd) // nil gives the zero address
	return addrPort(sa)
}

// tcpRTOMax is TCP_RTO_MAX_MS, which Linux has had since 6.15.
const tcpRTOMax = 44

// tune sets a connection's options. One that the kernel lacks costs speed, or
// promptness in finding a lost peer, and no more.
func tune(fd int, onThisHost bool, peerTimeout time.Duration) {
	set := func(level, option, value int) { _ = unix.SetsockoptInt(fd, level, option, value) }
	set(unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	if onThisHost {
		// There is no network to model or pace for, and the peer's kernel is ours.
		_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		return
	}
	// An idle link is probed by the kernels, which answer for a stopped process.
	probing := probingFor(peerTimeout)
	set(unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
	set(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, int(probing.idle/time.Second))
	set(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, int(probing.interval/time.Second))
	set(unix.IPPROTO_TCP, unix.TCP_KEEPCNT, probing.count)
	set(unix.IPPROTO_TCP, tcpRTOMax, int(probing.backOff/time.Millisecond))
}
