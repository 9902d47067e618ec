//go:build verbs && cgo

package ibv

/*
#cgo noescape weft_post_send
#cgo nocallback weft_post_send
#cgo noescape weft_post_receives
#cgo nocallback weft_post_receives
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

// Batch is the most requests that one post takes.
const Batch = C.WEFT_BATCH

// A QP is a reliable-connected queue pair.
type QP struct {
	c      *C.struct_ibv_qp
	refund func()
	Number uint32
	Inline int // the most bytes that a request may carry inline
}

// QPConfig describes a queue pair.
type QPConfig struct {
	CQ              CQ
	Sends, Receives int
	Inline          int // a wish
}

// liveQPs counts the queue pairs that the process has.
var liveQPs atomic.Int64

// CreateQP makes a queue pair.
func (c *Context) CreateQP(cfg QPConfig) (*QP, error) {
	refund, err := c.charge(CardQPBytes(cfg))
	if err != nil {
		return nil, err
	}
	errno := error(syscall.ENOMEM)
	// No query tells how much a device takes inline.
	for inline := cfg.Inline; Mimic.Edit == nil || int(liveQPs.Load()) < c.device.MaxQPs; inline /= 2 {
		a := C.struct_ibv_qp_init_attr{send_cq: cfg.CQ.c, recv_cq: cfg.CQ.c, qp_type: C.IBV_QPT_RC}
		a.cap.max_send_wr, a.cap.max_send_sge, a.cap.max_inline_data = C.uint32_t(cfg.Sends), 1, C.uint32_t(inline)
		a.cap.max_recv_wr, a.cap.max_recv_sge = C.uint32_t(max(cfg.Receives, 1)), 1
		var qp *C.struct_ibv_qp
		if qp, errno = C.weft_ibv_create_qp(c.pd, &a); qp != nil {
			liveQPs.Add(1)
			return &QP{c: qp, refund: refund, Number: uint32(qp.qp_num), Inline: min(int(a.cap.max_inline_data), cfg.Inline)}, nil
		}
		if inline == 0 || errors.Is(errno, syscall.ENOMEM) {
			break
		}
	}
	refund()
	return nil, fmt.Errorf("%w: %s has at most %d queue pairs (max_qp) for all processes, and this one has %d",
		failed("ibv_create_qp", errno), c.device.Name, c.device.MaxQPs, liveQPs.Load())
}

// A Pairing joins a queue pair to another.
type Pairing struct {
	Remote            uint32 // the other's number
	SendPSN, RecvPSN  uint32
	Access            Access // what the other may do
	ReadsOut, ReadsIn int
	// Patience is about how long the device repeats a packet that gets no answer.
	Patience time.Duration
}

// Connect takes a new queue pair to the state in which it can send.
func (q *QP) Connect(path *Path, p Pairing) error {
	const (
		retries  = 7  // for a receiver that is not ready, 7 means no limit
		rnrDelay = 12 // 0.64 ms
		toInit   = C.IBV_QP_PKEY_INDEX | C.IBV_QP_PORT | C.IBV_QP_ACCESS_FLAGS
		toRTR    = C.IBV_QP_AV | C.IBV_QP_PATH_MTU | C.IBV_QP_DEST_QPN | C.IBV_QP_RQ_PSN | C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER
		toRTS    = C.IBV_QP_SQ_PSN | C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT | C.IBV_QP_RNR_RETRY | C.IBV_QP_MAX_QP_RD_ATOMIC
		mask24   = 1<<24 - 1
	)
	timeout := 14 // 4.096 µs << 14 is 67 ms
	for timeout < 22 && (retries+1)*(4096*time.Nanosecond<<(timeout+1)) <= p.Patience {
		timeout++
	}
	a := C.struct_ibv_qp_attr{
		pkey_index: path.pkey, port_num: C.uint8_t(path.Port), qp_access_flags: C.uint(p.Access),
		ah_attr: path.route, path_mtu: path.mtu, dest_qp_num: C.uint32_t(p.Remote & mask24), rq_psn: C.uint32_t(p.RecvPSN & mask24),
		max_dest_rd_atomic: C.uint8_t(p.ReadsIn), min_rnr_timer: rnrDelay,
		sq_psn: C.uint32_t(p.SendPSN & mask24), timeout: C.uint8_t(timeout), retry_cnt: retries, rnr_retry: retries,
		max_rd_atomic: C.uint8_t(p.ReadsOut),
	}
	err := q.modify(&a, C.IBV_QPS_INIT, toInit)
	if err == nil {
		err = q.modify(&a, C.IBV_QPS_RTR, toRTR)
	}
	if err == nil {
		err = q.modify(&a, C.IBV_QPS_RTS, toRTS)
	}
	return err
}

func (q *QP) modify(a *C.struct_ibv_qp_attr, state uint32, mask C.int) error {
	a.qp_state = state
	return check("ibv_modify_qp", C.weft_ibv_modify_qp(q.c, a, mask|C.IBV_QP_STATE))
}

// Allow changes what the peer of a connected queue pair may do.
func (q *QP) Allow(access Access) error {
	return q.modify(&C.struct_ibv_qp_attr{qp_access_flags: C.uint(access)}, C.IBV_QPS_RTS, C.IBV_QP_ACCESS_FLAGS)
}

// Halt moves q to the error state: it falls silent, and flushes its requests.
func (q *QP) Halt() error { return q.modify(new(C.struct_ibv_qp_attr), C.IBV_QPS_ERR, 0) }

// Destroy frees q, which may be nil. Afterwards the device touches no memory for it.
func (q *QP) Destroy() error {
	if q == nil {
		return nil
	}
	if q.c == nil {
		return errors.New("ibv_destroy_qp: destroyed twice")
	}
	c := q.c
	q.c = nil
	q.refund()
	liveQPs.Add(-1)
	return check("ibv_destroy_qp", C.weft_ibv_destroy_qp(c))
}

// An Opcode is what a request does.
type Opcode uint32

// The opcodes.
const (
	Send        Opcode = C.IBV_WR_SEND
	Read        Opcode = C.IBV_WR_RDMA_READ
	Write       Opcode = C.IBV_WR_RDMA_WRITE
	FetchAdd    Opcode = C.IBV_WR_ATOMIC_FETCH_AND_ADD
	CompareSwap Opcode = C.IBV_WR_ATOMIC_CMP_AND_SWP
)

// The flags of a request.
const (
	Signaled = C.IBV_SEND_SIGNALED
	Inline   = C.IBV_SEND_INLINE
	Fence    = C.IBV_SEND_FENCE // it waits for the reads and atomics before it
)

// A Request is an entry for a send queue, laid out as struct weft_request.
type Request struct {
	ID, Local, Remote, CompareAdd, Swap uint64
	Len, LKey, RKey                     uint32
	Op                                  Opcode
	Flags                               uint32
}

var _ [unsafe.Sizeof(Request{})]byte = [C.sizeof_struct_weft_request]byte{}

// Post posts from 1 to [Batch] requests.
func (q *QP) Post(requests []Request) error {
	return check("ibv_post_send", C.weft_post_send(q.c, (*C.struct_weft_request)(unsafe.Pointer(&requests[0])), C.int(len(requests))))
}

// A Receive is an entry for a receive queue, laid out as struct weft_receive.
type Receive struct {
	ID, Local uint64
	Len, LKey uint32
}

var _ [unsafe.Sizeof(Receive{})]byte = [C.sizeof_struct_weft_receive]byte{}

// PostReceives posts from 1 to [Batch] buffers.
func (q *QP) PostReceives(receives []Receive) error {
	return check("ibv_post_recv", C.weft_post_receives(q.c, (*C.struct_weft_receive)(unsafe.Pointer(&receives[0])), C.int(len(receives))))
}
