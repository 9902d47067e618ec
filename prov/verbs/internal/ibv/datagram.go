//go:build verbs && cgo

package ibv

/*
#include "shim.h"

struct weft_datagram {
	uintptr_t ah; // as a pointer, it would make cgo allocate for its check
	uint64_t local;
	uint32_t length, queue, label;
};

static int weft_post_datagrams(struct ibv_qp *qp, uint32_t lkey, const struct weft_datagram *d, int n) {
	struct ibv_send_wr list[WEFT_BATCH], *bad;
	struct ibv_sge pieces[WEFT_BATCH];
	for (int i = 0; i < n; i++) {
		pieces[i] = (struct ibv_sge){d[i].local, d[i].length, lkey};
		list[i] = (struct ibv_send_wr){
			.wr_id = UINT64_MAX, .next = i + 1 < n ? &list[i + 1] : NULL, .sg_list = &pieces[i], .num_sge = 1,
			.opcode = IBV_WR_SEND_WITH_IMM, .send_flags = IBV_SEND_SIGNALED, .imm_data = htobe32(d[i].label),
			.wr.ud = {(struct ibv_ah *)d[i].ah, d[i].queue, RDMA_UDP_QKEY},
		};
	}
	return ibv_post_send(qp, list, &bad);
}

static int weft_post_slots(struct ibv_qp *qp, struct ibv_mr *mr, uint32_t size, const uint32_t *slots, int n) {
	struct ibv_recv_wr list[WEFT_BATCH], *bad;
	struct ibv_sge pieces[WEFT_BATCH];
	for (int i = 0; i < n; i++) {
		pieces[i] = (struct ibv_sge){(uintptr_t)mr->addr + (uint64_t)slots[i] * size, size, mr->lkey};
		list[i] = (struct ibv_recv_wr){.wr_id = slots[i], .next = i + 1 < n ? &list[i + 1] : NULL, .sg_list = &pieces[i], .num_sge = 1};
	}
	return ibv_post_recv(qp, list, &bad);
}

static int weft_take_notice(struct ibv_comp_channel *channel) {
	struct ibv_cq *cq;
	void *context;
	if (weft_ibv_get_cq_event(channel, &cq, &context)) return 0;
	weft_ibv_ack_cq_events(cq, 1);
	return 1;
}
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"syscall"
	"unsafe"
)

const (
	grhSize = 40 // the room before each received packet, for its routing header

	datagramSends, datagramReceives = 128, 256
)

// HasDatagrams reports whether a device has unreliable datagram queue pairs. iWARP has none.
func HasDatagrams(device string) (has bool) {
	eachDevice(func(name string, d *C.struct_ibv_device) {
		has = has || name == device && d.transport_type == C.IBV_TRANSPORT_IB
	})
	return has
}

// A UD is an unreliable datagram queue pair, with its own completion queue and buffers.
type UD struct {
	Number uint32
	Own    netip.AddrPort // the port's GID and LID

	pd      *C.struct_ibv_pd
	channel *C.struct_ibv_comp_channel
	cq      *C.struct_ibv_cq
	qp      *C.struct_ibv_qp
	mr      *C.struct_ibv_mr
	memory  []byte // the slots of the receives, and then those of the sends
	slot    int
	route   C.struct_ibv_ah_attr // all but the destination

	added, posted, ended int // sends so far
	out                  [Batch]C.struct_weft_datagram
	done                 [Batch]C.struct_ibv_wc
	polled               int               // in done
	again                [Batch]C.uint32_t // slots to post
}

// OpenUD opens a queue pair on the port that id is bound to.
func OpenUD(id ID) (*UD, error) {
	u := new(UD)
	for _, step := range []func(ID) error{u.locate, u.create, u.start} {
		if err := step(id); err != nil {
			return nil, errors.Join(err, u.Close())
		}
	}
	return u, nil
}

func (u *UD) locate(id ID) error {
	var port C.struct_ibv_port_attr
	if err := check("ibv_query_port", C.weft_ibv_query_port(id.c.verbs, id.c.port_num, &port)); err != nil {
		return err
	}
	own := [16]byte(id.c.route.addr.addr[:])
	u.Own, u.slot = netip.AddrPortFrom(netip.AddrFrom16(own), uint16(port.lid)), grhSize+128<<port.active_mtu
	u.route.port_num, u.route.grh.hop_limit = id.c.port_num, 64
	for i := range port.gid_tbl_len { // RoCE v2 comes after v1
		var gid C.union_ibv_gid
		if C.weft_ibv_query_gid(id.c.verbs, id.c.port_num, i, &gid) == 0 && gid == own {
			u.route.is_global, u.route.grh.sgid_index = 1, C.uint8_t(i)
		}
	}
	if u.route.is_global == 0 {
		return fmt.Errorf("ibv_query_gid: the port lacks the GID %v", u.Own.Addr())
	}
	return nil
}

func (u *UD) create(id ID) (errno error) {
	if u.pd, errno = C.weft_ibv_alloc_pd(id.c.verbs); u.pd == nil {
		return failed("ibv_alloc_pd", errno)
	}
	if u.channel, errno = C.weft_ibv_create_comp_channel(id.c.verbs); u.channel == nil {
		return failed("ibv_create_comp_channel", errno)
	}
	if u.cq, errno = C.weft_ibv_create_cq(id.c.verbs, datagramSends+datagramReceives, u.channel, 0); u.cq == nil {
		return failed("ibv_create_cq", errno)
	}
	a := C.struct_ibv_qp_init_attr{send_cq: u.cq, recv_cq: u.cq, qp_type: C.IBV_QPT_UD}
	a.cap.max_send_wr, a.cap.max_recv_wr, a.cap.max_send_sge, a.cap.max_recv_sge = datagramSends, datagramReceives, 1, 1
	if u.qp, errno = C.weft_ibv_create_qp(u.pd, &a); u.qp == nil {
		return failed("ibv_create_qp", errno)
	}
	size := (datagramSends + datagramReceives) * u.slot
	if u.memory, errno = syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE); errno != nil {
		return failed("mmap", errno)
	}
	if u.mr, errno = C.weft_ibv_reg_mr(u.pd, C.uintptr_t(address(u.memory)), C.size_t(size), C.IBV_ACCESS_LOCAL_WRITE); u.mr == nil {
		return fmt.Errorf("%w: it needs %d bytes of locked memory (ulimit -l)", failed("ibv_reg_mr", errno), size)
	}
	u.Number = uint32(u.qp.qp_num)
	return syscall.SetNonblock(u.FD(), true)
}

func (u *UD) start(id ID) (err error) {
	a, mask := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT}, C.int(0)
	if result, errno := C.weft_rdma_init_qp_attr(id.c, &a, &mask); result != 0 { // for the partition
		return failed("rdma_init_qp_attr", errno)
	}
	a.qkey = C.RDMA_UDP_QKEY
	for _, step := range [][2]C.int{{C.IBV_QPS_INIT, mask | C.IBV_QP_QKEY}, {C.IBV_QPS_RTR, 0}, {C.IBV_QPS_RTS, C.IBV_QP_SQ_PSN}} {
		if a.qp_state = uint32(step[0]); err == nil {
			err = check("ibv_modify_qp", C.weft_ibv_modify_qp(u.qp, &a, step[1]|C.IBV_QP_STATE))
		}
	}
	for i := 0; i < datagramReceives && err == nil; i++ {
		u.again[0] = C.uint32_t(i)
		err = u.postReceives(1)
	}
	return err
}

func (u *UD) at(slot int) []byte { return u.memory[slot*u.slot:][:u.slot] }

func (u *UD) postReceives(n int) error {
	return check("ibv_post_recv", C.weft_post_slots(u.qp, u.mr, C.uint32_t(u.slot), &u.again[0], C.int(n)))
}

// FD is readable once there is a completion after Arm, until TakeNotices.
func (u *UD) FD() int { return int(u.channel.fd) }

// TakeNotices makes FD unreadable.
func (u *UD) TakeNotices() {
	for C.weft_take_notice(u.channel) != 0 {
		continue
	}
}

// Arm asks for a notice, and returns false if Poll has work already.
func (u *UD) Arm() bool { return C.ibv_req_notify_cq(u.cq, 0) != 0 || u.look() == 0 }

func (u *UD) look() int {
	if u.polled == 0 {
		u.polled = max(int(C.ibv_poll_cq(u.cq, Batch, &u.done[0])), 0)
	}
	return u.polled
}

// An Arrival is a packet that has been received.
type Arrival struct {
	Packet       []byte
	From         netip.AddrPort // a GID and a LID
	To           netip.Addr     // a GID, which may be a group's
	Queue, Label uint32         // the sender's
}

// Poll takes completions, and returns their number. An error means that the queue pair is broken.
func (u *UD) Poll(arrived func(Arrival)) (n int, err error) {
	n, u.polled = u.look(), 0
	free := 0
	for i := range n {
		c := &u.done[i]
		if c.wr_id == math.MaxUint64 {
			u.ended++
		}
		if c.status != C.IBV_WC_SUCCESS {
			err = errors.New(C.GoString(C.weft_ibv_wc_status_str(c.status)))
		} else if c.wr_id < datagramReceives {
			arrived(u.arrival(c))
			u.again[free], free = C.uint32_t(c.wr_id), free+1
		}
	}
	if free > 0 && err == nil {
		err = u.postReceives(free)
	}
	return n, err
}

func (u *UD) arrival(c *C.struct_ibv_wc) Arrival {
	b := u.at(int(c.wr_id))
	from, to := netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
	if c.wc_flags&C.IBV_WC_GRH == 0 { // within a subnet of InfiniBand, where the LID is enough
		from = netip.IPv6Unspecified()
	} else if u.Own.Addr().Is4In6() && !from.Is4In6() { // RoCE v2 leaves an IPv4 header at the end of the room
		from, to = netip.AddrFrom16(netip.AddrFrom4([4]byte(b[32:])).As16()), netip.AddrFrom16(netip.AddrFrom4([4]byte(b[36:])).As16())
	}
	a := Arrival{Packet: b[grhSize:max(c.byte_len, grhSize)], From: netip.AddrPortFrom(from, 0), To: to, Queue: uint32(c.src_qp)}
	if u.Own.Port() != 0 { // Ethernet has no LIDs
		a.From = netip.AddrPortFrom(from, uint16(c.slid))
	}
	if c.wc_flags&C.IBV_WC_WITH_IMM != 0 {
		a.Label = binary.BigEndian.Uint32(c.anon0[:])
	}
	return a
}

// Sending counts the sends that have not ended. Their handles must stay.
func (u *UD) Sending() int { return u.added - u.ended }

// Full reports whether Add has no room.
func (u *UD) Full() bool { return u.Sending() == datagramSends }

// Add copies a packet, which leaves by the next Post. The label goes with it.
func (u *UD) Add(packet []byte, h Handle, queue, label uint32) error {
	if len(packet) > u.slot-grhSize {
		return fmt.Errorf("the port's MTU is now %d: %w", u.slot-grhSize, syscall.EMSGSIZE)
	}
	slot := u.at(datagramReceives + u.added%datagramSends)
	u.out[u.added-u.posted] = C.struct_weft_datagram{
		ah: C.uintptr_t(uintptr(unsafe.Pointer(h.c))), local: C.uint64_t(address(slot)), length: C.uint32_t(copy(slot, packet)), queue: C.uint32_t(queue), label: C.uint32_t(label),
	}
	if u.added++; u.added-u.posted == Batch {
		return u.Post()
	}
	return nil
}

// Post hands the device what was added. After an error the queue pair is of no more use.
func (u *UD) Post() error {
	n := u.added - u.posted
	if u.posted = u.added; n == 0 {
		return nil
	}
	return check("ibv_post_send", C.weft_post_datagrams(u.qp, u.mr.lkey, &u.out[0], C.int(n)))
}

// A Way leads to a port or a group.
type Way struct{ c C.struct_ibv_ah_attr }

// WayTo returns the way to a GID and a LID.
func (u *UD) WayTo(to netip.AddrPort) Way {
	w := Way{u.route}
	w.c.grh.dgid, w.c.dlid = to.Addr().As16(), C.uint16_t(to.Port())
	if to.Addr().IsUnspecified() {
		w.c.is_global = 0
	}
	return w
}

// GID is that of the way's end.
func (w Way) GID() netip.Addr { return netip.AddrFrom16(w.c.grh.dgid) }

// A Handle is a Way that the device knows. The zero value is none.
type Handle struct{ c *C.struct_ibv_ah }

// NewHandle makes the handle of a way. On Ethernet the kernel may wait for the neighbour's address.
func (u *UD) NewHandle(w Way) (Handle, error) {
	h, errno := C.weft_ibv_create_ah(u.pd, &w.c)
	if h == nil {
		return Handle{}, failed("ibv_create_ah", errno)
	}
	return Handle{h}, nil
}

// Destroy frees h, if it is one.
func (h Handle) Destroy() {
	if h.c != nil {
		C.weft_ibv_destroy_ah(h.c)
	}
}

// Attach has u receive a group's packets, once the port has joined it.
func (u *UD) Attach(group Way) error {
	return check("ibv_attach_mcast", C.weft_ibv_attach_mcast(u.qp, &group.c.grh.dgid, group.c.dlid))
}

// Detach undoes Attach.
func (u *UD) Detach(group Way) { C.weft_ibv_detach_mcast(u.qp, &group.c.grh.dgid, group.c.dlid) }

// Halt frees the queue pair, which is detached from all groups. The handles are then free to go.
func (u *UD) Halt() (err error) {
	if u.qp != nil {
		err, u.qp = check("ibv_destroy_qp", C.weft_ibv_destroy_qp(u.qp)), nil
	}
	return err
}

// Close comes after all of u's handles are destroyed.
func (u *UD) Close() error {
	errs := []error{u.Halt()}
	if u.cq != nil {
		errs = append(errs, check("ibv_destroy_cq", C.weft_ibv_destroy_cq(u.cq)))
	}
	if u.channel != nil {
		errs = append(errs, check("ibv_destroy_comp_channel", C.weft_ibv_destroy_comp_channel(u.channel)))
	}
	if u.mr != nil {
		errs = append(errs, check("ibv_dereg_mr", C.weft_ibv_dereg_mr(u.mr)))
	}
	if u.memory != nil {
		errs = append(errs, syscall.Munmap(u.memory))
	}
	if u.pd != nil {
		errs = append(errs, check("ibv_dealloc_pd", C.weft_ibv_dealloc_pd(u.pd)))
	}
	return errors.Join(errs...)
}

// Joined is the step that follows [ID.Join].
const Joined Step = C.RDMA_CM_EVENT_MULTICAST_JOIN

// Join makes the port of a bound ID a member of a group, until the ID has left it.
func (id ID) Join(group netip.Addr) error {
	result, errno := C.weft_rdma_join_multicast(id.c, toC(netip.AddrPortFrom(group, 0)))
	return checkCM("rdma_join_multicast", result, errno)
}

// Leave undoes Join.
func (id ID) Leave(group netip.Addr) {
	C.weft_rdma_leave_multicast(id.c, toC(netip.AddrPortFrom(group, 0)))
}

// A UDEvent is an event of an ID for datagrams. [Established] and [Joined] have a Way and a Queue.
type UDEvent struct {
	CMEvent
	Way   Way
	Queue uint32
}

// NextUD takes such an event and acknowledges it.
func (m *Manager) NextUD() (UDEvent, bool) {
	var raw *C.struct_rdma_cm_event
	if C.weft_rdma_get_cm_event(m.c, &raw) != 0 {
		return UDEvent{}, false
	}
	defer C.weft_rdma_ack_cm_event(raw)
	param := (*C.struct_rdma_ud_param)(unsafe.Pointer(&raw.param)) // a member of a union
	return UDEvent{CMEvent{Step: Step(raw.event), ID: ID{raw.id}, Status: int(raw.status)}, Way{param.ah_attr}, uint32(param.qp_num)}, true
}
