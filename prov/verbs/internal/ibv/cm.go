//go:build verbs && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"
	"unsafe"
)

// A Manager is an event channel of the connection manager. It does not block.
type Manager struct {
	c     *C.struct_rdma_event_channel
	event *C.struct_rdma_cm_event // for Next, in which a variable would be allocated
	late  []lateEvent             // see Mimic
}

// OpenManager opens an event channel.
func OpenManager() (*Manager, error) {
	c, errno := C.weft_rdma_create_event_channel()
	if c == nil {
		return nil, failed("rdma_create_event_channel", errno)
	}
	m := &Manager{c: c}
	if err := syscall.SetNonblock(m.FD(), true); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// FD is readable while Next has an event.
func (m *Manager) FD() int { return int(m.c.fd) }

// Close comes after all of m's IDs are destroyed.
func (m *Manager) Close() { C.weft_rdma_destroy_event_channel(m.c) }

// An ID is like a socket. Its queue pair is the caller's to make and to connect.
// Values are comparable, and the zero value is no ID.
type ID struct{ c *C.struct_rdma_cm_id }

// NewID makes an ID for connections or, with datagram, for look-ups of a service.
func (m *Manager) NewID(datagram bool) (ID, error) {
	space := uint32(C.RDMA_PS_TCP)
	if datagram {
		space = C.RDMA_PS_UDP
	}
	var c *C.struct_rdma_cm_id
	result, errno := C.weft_rdma_create_id(m.c, &c, space)
	if result != 0 && errors.Is(errno, syscall.EACCES) {
		errno = fmt.Errorf("%w: the kernel refuses a process that has changed its user or groups since it started", errno)
	}
	return ID{c}, checkCM("rdma_create_id", result, errno)
}

func checkCM(call string, result C.int, errno error) error {
	if result == 0 {
		return nil
	}
	return failed(call, errno)
}

// Destroy frees id, and tells the peer if it has one.
func (id ID) Destroy() { C.weft_rdma_destroy_id(id.c) }

// A sockaddr has the room and the alignment of struct sockaddr_in6.
type sockaddr struct {
	_ [0]uint32
	b [syscall.SizeofSockaddrInet6]byte
}

func toC(a netip.AddrPort) *C.struct_sockaddr {
	s := new(sockaddr)
	family, at := uint16(syscall.AF_INET6), 8
	if a.Addr().Is4() {
		family, at = syscall.AF_INET, 4
	}
	binary.NativeEndian.PutUint16(s.b[:], family)
	binary.BigEndian.PutUint16(s.b[2:], a.Port())
	copy(s.b[at:], a.Addr().AsSlice())
	return (*C.struct_sockaddr)(unsafe.Pointer(s))
}

func fromC(b []byte) netip.AddrPort {
	ip := netip.AddrFrom16([16]byte(b[8:]))
	if binary.NativeEndian.Uint16(b) == syscall.AF_INET {
		ip = netip.AddrFrom4([4]byte(b[4:]))
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(b[2:]))
}

// Local is the address that id is bound to.
func (id ID) Local() netip.AddrPort { return fromC(id.c.route.addr.anon0[:]) }

// Remote is the peer's address.
func (id ID) Remote() netip.AddrPort { return fromC(id.c.route.addr.anon1[:]) }

// Device names the device and port that id is bound to, or returns "".
func (id ID) Device() (name string, port int) {
	if id.c.verbs == nil {
		return "", 0
	}
	return C.GoString(C.weft_ibv_get_device_name(id.c.verbs.device)), int(id.c.port_num)
}

// Bind binds id to a local address, and so to the device that has it.
func (id ID) Bind(a netip.AddrPort) error {
	result, errno := C.weft_rdma_bind_addr(id.c, toC(a))
	return checkCM("rdma_bind_addr", result, errno)
}

// SetTrafficClass comes before ResolveRoute or Listen.
func (id ID) SetTrafficClass(class uint8) error {
	result, errno := C.weft_rdma_set_option(id.c, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_TOS, unsafe.Pointer(&class), 1)
	return checkCM("rdma_set_option", result, errno)
}

// Prepare takes a new queue pair to the state in which receives can be posted, after
// [RouteResolved] or [Requested].
func (id ID) Prepare(q *QP) error {
	a := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT}
	var mask C.int
	if result, errno := C.weft_rdma_init_qp_attr(id.c, &a, &mask); result != 0 {
		return failed("rdma_init_qp_attr", errno)
	}
	return q.modify(&a, C.IBV_QPS_INIT, mask)
}

// Listen makes a bound ID raise [Requested] events.
func (id ID) Listen(backlog int) error {
	result, errno := C.weft_rdma_listen(id.c, C.int(backlog))
	return checkCM("rdma_listen", result, errno)
}

func milliseconds(d time.Duration) C.int { return C.int(min(max(d.Milliseconds(), 1), 1<<30)) }

// ResolveAddr leads to [AddrResolved].
func (id ID) ResolveAddr(from netip.Addr, to netip.AddrPort, limit time.Duration) error {
	result, errno := C.weft_rdma_resolve_addr(id.c, toC(netip.AddrPortFrom(from, 0)), toC(to), milliseconds(limit))
	return checkCM("rdma_resolve_addr", result, errno)
}

// ResolveRoute leads to [RouteResolved].
func (id ID) ResolveRoute(limit time.Duration) error {
	result, errno := C.weft_rdma_resolve_route(id.c, milliseconds(limit))
	return checkCM("rdma_resolve_route", result, errno)
}

func pointer(data []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(data)) }

// Connect leads to [Responded] or, on iWARP, to [Established]. It carries up to 56 bytes.
func (id ID) Connect(qp uint32, data []byte) error {
	result, errno := C.weft_offer(id.c, 0, C.uint32_t(qp), pointer(data), C.uint8_t(len(data)))
	return checkCM("rdma_connect", result, errno)
}

// Accept answers a request, and leads to [Established].
func (id ID) Accept(qp uint32, data []byte) error {
	result, errno := C.weft_offer(id.c, 1, C.uint32_t(qp), pointer(data), C.uint8_t(len(data)))
	return checkCM("rdma_accept", result, errno)
}

// Reject turns a request down, and destroys id.
func (id ID) Reject(data []byte) {
	C.weft_rdma_reject(id.c, pointer(data), C.uint8_t(len(data))) // If it fails, Destroy rejects without the data.
	id.Destroy()
}

// Establish answers [Responded], once the queue pair is connected.
func (id ID) Establish() error {
	result, errno := C.weft_rdma_establish(id.c)
	return checkCM("rdma_establish", result, errno)
}

// A Path is the way to a peer's port, for any number of queue pairs.
type Path struct {
	Port, MTU      int
	GID, RemoteGID netip.Addr
	GIDIndex       int

	route C.struct_ibv_ah_attr
	mtu   uint32
	pkey  C.uint16_t
}

// Class returns the traffic class and the service level of p's packets.
func (p *Path) Class() (class, level int) { return int(p.route.grh.traffic_class), int(p.route.sl) }

// SetClass replaces those that are not 0.
func (p *Path) SetClass(class, level int) {
	p.route.grh.traffic_class = cmp.Or(C.uint8_t(class), p.route.grh.traffic_class)
	p.route.sl = cmp.Or(C.uint8_t(level), p.route.sl)
}

// Settled returns what the connection manager has chosen, after [Requested] or [Responded].
// iWARP has no such choices.
func (id ID) Settled() (*Path, Pairing, error) {
	var a [3]C.struct_ibv_qp_attr
	for i, state := range [...]uint32{C.IBV_QPS_INIT, C.IBV_QPS_RTR, C.IBV_QPS_RTS} {
		var mask C.int
		a[i].qp_state = state
		if result, errno := C.weft_rdma_init_qp_attr(id.c, &a[i], &mask); result != 0 {
			return nil, Pairing{}, failed("rdma_init_qp_attr", errno)
		}
	}
	init, rtr, rts := &a[0], &a[1], &a[2]
	if rtr.path_mtu < C.IBV_MTU_256 || rtr.path_mtu > C.IBV_MTU_4096 {
		return nil, Pairing{}, errors.New("rdma_init_qp_attr: the path has no valid MTU")
	}
	gids := id.c.route.addr.addr[:] // struct rdma_ib_addr
	return &Path{
		Port: int(init.port_num), MTU: 128 << rtr.path_mtu, GIDIndex: int(rtr.ah_attr.grh.sgid_index),
		GID: netip.AddrFrom16([16]byte(gids)), RemoteGID: netip.AddrFrom16([16]byte(gids[16:])),
		route: rtr.ah_attr, mtu: rtr.path_mtu, pkey: init.pkey_index,
	}, Pairing{Remote: uint32(rtr.dest_qp_num), RecvPSN: uint32(rtr.rq_psn), SendPSN: uint32(rts.sq_psn)}, nil
}

// A Step is the type of a connection manager's event.
type Step uint32

// Some steps.
const (
	AddrResolved  Step = C.RDMA_CM_EVENT_ADDR_RESOLVED
	RouteResolved Step = C.RDMA_CM_EVENT_ROUTE_RESOLVED
	Requested     Step = C.RDMA_CM_EVENT_CONNECT_REQUEST
	Responded     Step = C.RDMA_CM_EVENT_CONNECT_RESPONSE
	Established   Step = C.RDMA_CM_EVENT_ESTABLISHED
	Unreachable   Step = C.RDMA_CM_EVENT_UNREACHABLE
	Rejected      Step = C.RDMA_CM_EVENT_REJECTED
	Disconnected  Step = C.RDMA_CM_EVENT_DISCONNECTED
	Removed       Step = C.RDMA_CM_EVENT_DEVICE_REMOVAL
	AddrChanged   Step = C.RDMA_CM_EVENT_ADDR_CHANGE
	TimewaitOver  Step = C.RDMA_CM_EVENT_TIMEWAIT_EXIT
)

func (s Step) String() string { return C.GoString(C.weft_rdma_event_str(uint32(s))) }

// RejectedNoListener is the Status of [Rejected] for a port that nobody listens on.
const RejectedNoListener = 8

// A CMEvent is an event of the connection manager.
type CMEvent struct {
	Step   Step
	ID     ID     // new, for Requested
	Status int    // a negative errno, or the reason in the peer's answer
	Data   []byte // the peer's, padded with zeros
}

// take takes an event and acknowledges it.
func (m *Manager) take() (CMEvent, bool) {
	if C.weft_rdma_get_cm_event(m.c, &m.event) != 0 {
		return CMEvent{}, false
	}
	raw := m.event
	defer C.weft_rdma_ack_cm_event(raw)
	e := CMEvent{Step: Step(raw.event), ID: ID{raw.id}, Status: int(raw.status)}
	// Both members of the union start with the private data.
	if param := (*C.struct_rdma_conn_param)(unsafe.Pointer(&raw.param)); param.private_data != nil {
		e.Data = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	return e, true
}
