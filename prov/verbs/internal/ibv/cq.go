//go:build verbs && cgo

package ibv

/*
#cgo noescape poll_cq
#cgo nocallback poll_cq
#include "shim.h"

static int poll_cq(struct ibv_cq *cq, int n, struct ibv_wc *wc) { return ibv_poll_cq(cq, n, wc); }

static struct ibv_cq *next_notified(struct ibv_comp_channel *channel) {
	struct ibv_cq *cq;
	void *context;
	if (weft_ibv_get_cq_event(channel, &cq, &context)) return NULL;
	weft_ibv_ack_cq_events(cq, 1);
	return cq;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"syscall"
)

// A Channel tells of completions in its CQs. It does not block.
type Channel struct {
	c       *C.struct_ibv_comp_channel
	context *Context
}

// OpenChannel opens a completion channel.
func (c *Context) OpenChannel() (*Channel, error) {
	raw, errno := C.weft_ibv_create_comp_channel(c.c)
	if raw == nil {
		return nil, failed("ibv_create_comp_channel", errno)
	}
	ch := &Channel{raw, c}
	if err := syscall.SetNonblock(ch.FD(), true); err != nil {
		return nil, errors.Join(err, ch.Close())
	}
	return ch, nil
}

// FD is readable while NextNotified has a CQ.
func (ch *Channel) FD() int { return int(ch.c.fd) }

// Close comes after all of its CQs are destroyed.
func (ch *Channel) Close() error {
	return check("ibv_destroy_comp_channel", C.weft_ibv_destroy_comp_channel(ch.c))
}

// A CQ is a completion queue.
type CQ struct {
	c      *C.struct_ibv_cq
	refund func()
}

// CreateCQ makes a CQ that notifies ch.
func (ch *Channel) CreateCQ(entries, vector int) (CQ, error) {
	refund, err := ch.context.charge(CardCQBytes(entries))
	if err != nil {
		return CQ{}, err
	}
	cq, errno := C.weft_ibv_create_cq(ch.context.c, C.int(entries), ch.c, C.int(vector))
	if cq == nil {
		refund()
		return CQ{}, failed("ibv_create_cq", errno)
	}
	return CQ{cq, refund}, nil
}

// NextNotified takes a notification and acknowledges it. That CQ is no longer armed.
// The result is only for [CQ.Is].
func (ch *Channel) NextNotified() (CQ, bool) {
	cq := C.next_notified(ch.c)
	return CQ{c: cq}, cq != nil
}

// Is reports whether q and other are one CQ.
func (q CQ) Is(other CQ) bool { return q.c == other.c }

// Arm asks for a notification of the next completion to be added.
func (q CQ) Arm() error { return check("ibv_req_notify_cq", C.ibv_req_notify_cq(q.c, 0)) }

// Poll takes completions, and returns their number.
func (q CQ) Poll(into []Completion) (int, error) {
	n := C.poll_cq(q.c, C.int(len(into)), &into[0].c)
	if n < 0 {
		return 0, failed("ibv_poll_cq", nil)
	}
	return int(n), nil
}

// Destroy comes after that of the queue pairs that use q.
func (q CQ) Destroy() error {
	q.refund()
	return check("ibv_destroy_cq", C.weft_ibv_destroy_cq(q.c))
}

// A Completion is the end of a request, and of all before it in a send queue.
type Completion struct{ c C.struct_ibv_wc }

// ID is that of the request.
func (c *Completion) ID() uint64 { return uint64(c.c.wr_id) }

// QP is the number of the queue pair.
func (c *Completion) QP() uint32 { return uint32(c.c.qp_num) }

// Status says how the request ended.
func (c *Completion) Status() Status { return Status(c.c.status) }

// Len is the length of a successful receive.
func (c *Completion) Len() int { return int(c.c.byte_len) }

// Failure describes a request that did not succeed.
func (c *Completion) Failure() string {
	return fmt.Sprintf("%v (vendor error %#x)", c.Status(), uint32(c.c.vendor_err))
}

// A Status is how a request ended.
type Status uint32

// Some statuses.
const (
	Success  Status = C.IBV_WC_SUCCESS
	Flushed  Status = C.IBV_WC_WR_FLUSH_ERR
	NoAnswer Status = C.IBV_WC_RETRY_EXC_ERR
)

func (s Status) String() string { return C.GoString(C.weft_ibv_wc_status_str(uint32(s))) }

// Refused reports whether one of the devices turned down this very request.
func (s Status) Refused() bool {
	switch s {
	case C.IBV_WC_REM_ACCESS_ERR, C.IBV_WC_REM_INV_REQ_ERR, C.IBV_WC_REM_OP_ERR, C.IBV_WC_LOC_PROT_ERR, C.IBV_WC_LOC_LEN_ERR:
		return true
	}
	return false
}
