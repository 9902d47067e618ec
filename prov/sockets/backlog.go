package sockets

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

// Backlogged implements [engine.Backlogger]. Only this host's kernel can be asked. If it
// will not say, the answer is yes: but for a firewall, nothing else silences it.
func (l *link) Backlogged() bool {
	if !l.onThisHost {
		return false
	}
	full, err := backlogFull(l.remote)
	if errors.Is(err, unix.ENOENT) { // either nothing listens, or the kernel knows of no listener at all
		if len(l.port.addresses) == 0 { // with no listener of its own to ask about, it cannot tell which
			return false
		}
		own, _ := netip.ParseAddrPort(l.port.addresses[0].Addr)
		_, err = backlogFull(own)
	}
	return full || err != nil
}

// The places of fields in struct inet_diag_req_v2 and struct inet_diag_msg. See sock_diag(7).
const (
	requestSize       = 56
	requestPort       = 8
	requestAddr       = 12
	requestCookie     = 48
	replyWaiting      = 56
	replyBacklog      = 60
	replySize         = 72
	allStates, anyone = ^uint32(0), ^uint64(0)
)

// backlogFull asks the kernel about the listener that a connection to at would reach.
func backlogFull(at netip.AddrPort) (bool, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return false, err
	}
	defer sys.Close(fd)

	native := binary.NativeEndian
	message := make([]byte, unix.SizeofNlMsghdr+requestSize)
	native.PutUint32(message, uint32(len(message)))
	native.PutUint16(message[4:], unix.SOCK_DIAG_BY_FAMILY)
	native.PutUint16(message[6:], unix.NLM_F_REQUEST)
	request := message[unix.SizeofNlMsghdr:]
	request[0], request[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if at.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	native.PutUint32(request[4:], allStates)
	binary.BigEndian.PutUint16(request[requestPort:], at.Port())
	copy(request[requestAddr:], at.Addr().AsSlice())
	native.PutUint64(request[requestCookie:], anyone)
	if _, errno := sys.Send(fd, message); errno != 0 {
		return false, errno
	}

	message = make([]byte, 4096)
	n, errno := sys.Recv(fd, message) // the kernel has answered within the send
	if errno != 0 {
		return false, errno
	}
	reply := message[unix.SizeofNlMsghdr:]
	if n >= unix.SizeofNlMsghdr+replySize && native.Uint16(message[4:]) == unix.SOCK_DIAG_BY_FAMILY {
		return native.Uint32(reply[replyWaiting:]) > native.Uint32(reply[replyBacklog:]), nil
	}
	return false, unix.ENOENT
}
