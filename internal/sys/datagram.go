package sys

import (
	"encoding/binary"
	"net/netip"
	"unsafe" // system calls take addresses, and these take structures of C

	"golang.org/x/sys/unix"
)

// Datagrams is reusable room for the arguments of sendmmsg(2) or recvmmsg(2) on UDP sockets.
type Datagrams struct {
	headers []mmsghdr
	slots   []datagramSlot
	added   int
}

type mmsghdr struct {
	unix.Msghdr
	size uint32
}

type datagramSlot struct {
	iov     unix.Iovec
	control [128]byte // aligned by what it follows
	address [unix.SizeofSockaddrInet6]byte
}

// A Datagram is one message of such a call: a packet or, with a Segment, several end to end.
type Datagram struct {
	Data    []byte
	Remote  netip.AddrPort // without a zone
	Scope   uint32         // the index of the interface, for an IPv6 address that needs one
	Local   netip.Addr     // to send from, or that was sent to, if the socket tells
	Segment int            // the size of each packet but the last, or 0
	Drops   uint32         // the socket's so far, if it tells
}

var native = binary.NativeEndian

// NewDatagrams returns room for n messages.
func NewDatagrams(n int) *Datagrams {
	d := &Datagrams{headers: make([]mmsghdr, n), slots: make([]datagramSlot, n)}
	for i := range d.headers {
		s := &d.slots[i]
		d.headers[i].Msghdr = unix.Msghdr{Name: &s.address[0], Iov: &s.iov, Iovlen: 1, Control: &s.control[0]}
	}
	return d
}

// Add appends a message for Send. Its Data is not empty.
func (d *Datagrams) Add(m *Datagram) {
	h, s := &d.headers[d.added], &d.slots[d.added]
	d.added++
	s.iov, h.Controllen = unix.Iovec{Base: &m.Data[0], Len: uint64(len(m.Data))}, 0
	clear(s.address[:])
	binary.BigEndian.PutUint16(s.address[2:], m.Remote.Port())
	if ip := m.Remote.Addr().As16(); m.Remote.Addr().Is4() { // which a socket of IPv6 takes too
		native.PutUint16(s.address[:], unix.AF_INET)
		copy(s.address[4:], ip[12:])
		h.Namelen = unix.SizeofSockaddrInet4
	} else {
		native.PutUint16(s.address[:], unix.AF_INET6)
		copy(s.address[8:], ip[:])
		native.PutUint32(s.address[24:], m.Scope)
		h.Namelen = unix.SizeofSockaddrInet6
	}
	control := func(level, kind int32, size int) []byte {
		b := s.control[h.Controllen:][:unix.CmsgSpace(size)]
		clear(b)
		*(*unix.Cmsghdr)(start(b)) = unix.Cmsghdr{Len: uint64(unix.CmsgLen(size)), Level: level, Type: kind}
		h.Controllen += uint64(len(b))
		return b[unix.SizeofCmsghdr:]
	}
	if m.Segment != 0 {
		native.PutUint16(control(unix.SOL_UDP, unix.UDP_SEGMENT, 2), uint16(m.Segment))
	}
	if ip := m.Local.As16(); m.Local.Is4() {
		copy(control(unix.SOL_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)[4:], ip[12:])
	} else if m.Local.IsValid() {
		copy(control(unix.SOL_IPV6, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo), ip[:])
	}
}

// Send sends leading ones of the messages that were added, and forgets them all.
func (d *Datagrams) Send(fd int) (int, unix.Errno) {
	n, h, s := d.added, &d.headers[0], &d.slots[0]
	d.added = 0
	if n > 1 || h.Controllen > 0 {
		return call(unix.SYS_SENDMMSG, fd, unsafe.Pointer(h), uintptr(n), unix.MSG_DONTWAIT)
	}
	// sendto copies less into the kernel. Since it never waits, no signal interrupts it.
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(s.iov.Base)), uintptr(s.iov.Len),
		unix.MSG_DONTWAIT, uintptr(unsafe.Pointer(h.Name)), uintptr(h.Namelen))
	if errno != 0 {
		return 0, errno
	}
	return 1, 0
}

// Recv reads a message into each of the first buffers, and returns their number.
func (d *Datagrams) Recv(fd int, buffers [][]byte) int {
	for i, b := range buffers {
		h, s := &d.headers[i], &d.slots[i]
		s.iov, h.Namelen, h.Controllen = unix.Iovec{Base: &b[0], Len: uint64(len(b))}, uint32(len(s.address)), uint64(len(s.control))
	}
	// A socket that is not connected has no errors to tell.
	if len(buffers) > 1 {
		n, _ := call(unix.SYS_RECVMMSG, fd, unsafe.Pointer(&d.headers[0]), uintptr(len(buffers)), unix.MSG_DONTWAIT)
		return n
	}
	size, errno := call(unix.SYS_RECVMSG, fd, unsafe.Pointer(&d.headers[0]), unix.MSG_DONTWAIT, 0)
	d.headers[0].size = uint32(size)
	if errno != 0 {
		return 0
	}
	return 1
}

// RecvPlain is a quicker Recv of one message, for a socket that need tell nothing but its source.
func (d *Datagrams) RecvPlain(fd int, b []byte) int {
	h, s := &d.headers[0], &d.slots[0]
	s.iov.Base, h.Namelen, h.Controllen = &b[0], uint32(len(s.address)), 0
	size, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(start(b)), uintptr(len(b)),
		unix.MSG_DONTWAIT, uintptr(unsafe.Pointer(h.Name)), uintptr(unsafe.Pointer(&h.Namelen)))
	h.size = uint32(size)
	if errno != 0 {
		return 0
	}
	return 1
}

// Received describes one of the messages of the last Recv.
func (d *Datagrams) Received(i int, m *Datagram) {
	h, s := &d.headers[i], &d.slots[i]
	*m = Datagram{Data: unsafe.Slice(s.iov.Base, h.size)}
	ip := netip.AddrFrom4([4]byte(s.address[4:]))
	if native.Uint16(s.address[:]) == unix.AF_INET6 {
		ip, m.Scope = netip.AddrFrom16([16]byte(s.address[8:])).Unmap(), native.Uint32(s.address[24:])
	}
	m.Remote = netip.AddrPortFrom(ip, binary.BigEndian.Uint16(s.address[2:]))
	for rest := s.control[:h.Controllen]; len(rest) > unix.SizeofCmsghdr; {
		c, value := (*unix.Cmsghdr)(start(rest)), rest[unix.SizeofCmsghdr:]
		switch [2]int32{c.Level, c.Type} {
		case [2]int32{unix.SOL_UDP, unix.UDP_GRO}:
			m.Segment = int(native.Uint32(value))
		case [2]int32{unix.SOL_SOCKET, unix.SO_RXQ_OVFL}:
			m.Drops = native.Uint32(value)
		case [2]int32{unix.SOL_IP, unix.IP_PKTINFO}:
			m.Local = netip.AddrFrom4([4]byte(value[4:]))
		case [2]int32{unix.SOL_IPV6, unix.IPV6_PKTINFO}:
			m.Local = netip.AddrFrom16([16]byte(value)).Unmap()
		}
		rest = rest[min(len(rest), unix.CmsgSpace(int(c.Len)-unix.SizeofCmsghdr)):]
	}
}

// Disconnect undoes connect(2) on a UDP socket, and so its choice of a source address.
func Disconnect(fd int) {
	unspecified := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _ = call(unix.SYS_CONNECT, fd, unsafe.Pointer(&unspecified), unsafe.Sizeof(unspecified), 0) // it fails only on a bad descriptor
}
