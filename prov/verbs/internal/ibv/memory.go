//go:build verbs && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"math/rand/v2"
	"unsafe"
)

// Access is a set of rights on memory or on a queue pair.
type Access int

// The rights. RemoteWrite and RemoteAtomic on memory need LocalWrite.
const (
	LocalWrite   Access = C.IBV_ACCESS_LOCAL_WRITE
	RemoteRead   Access = C.IBV_ACCESS_REMOTE_READ
	RemoteWrite  Access = C.IBV_ACCESS_REMOTE_WRITE
	RemoteAtomic Access = C.IBV_ACCESS_REMOTE_ATOMIC
	// Bind lets a [Window] be opened on memory, which the kernel then needs to be writable.
	Bind Access = C.IBV_ACCESS_MW_BIND
	// Relaxed lets the device's writes reach memory in any order before their completion.
	Relaxed Access = C.IBV_ACCESS_RELAXED_ORDERING
)

// An MR is registered memory. It holds no Go pointer.
type MR struct {
	c          *C.struct_ibv_mr
	shift      uint64 // from the CPU's addresses to the device's
	LKey, RKey uint32
	Bindable   bool
}

func address(buf []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))) }

// Register registers buf, which must be pinned whenever the device uses it.
func (c *Context) Register(buf []byte, access Access) (MR, error) {
	var shift uint64
	if access&^(LocalWrite|Relaxed) != 0 && c.device.Shifts {
		// Devices reuse keys, which are easy to guess too. At a random address a
		// stale or guessed key reaches nothing. Whole GiB keep huge pages aligned.
		shift = uint64(rand.Uint32()) << 30
	}
	mr, errno := C.weft_ibv_reg_mr_iova2(c.pd, C.uintptr_t(address(buf)), C.size_t(len(buf)), C.uint64_t(address(buf)+shift), C.uint(access))
	if mr == nil {
		return MR{}, failed("ibv_reg_mr", errno)
	}
	return MR{c: mr, shift: shift, LKey: uint32(mr.lkey), RKey: uint32(mr.rkey), Bindable: access&Bind != 0}, nil
}

// Addr is the device's address for buf, which lies in m.
func (m MR) Addr(buf []byte) uint64 { return address(buf) + m.shift }

// Deregister revokes the keys.
func (m MR) Deregister() error { return check("ibv_dereg_mr", C.weft_ibv_dereg_mr(m.c)) }

// MaxWindow is the length of the longest window that mlx5 opens.
const MaxWindow = 1 << 31

// A Window is a memory window of type 1: a key that is given and revoked through a send
// queue, with no system call. Both requests are signalled. The zero value is no window.
type Window struct{ c *C.struct_ibv_mw }

// NewWindow makes a closed window.
func (c *Context) NewWindow() (Window, error) {
	mw, errno := C.ibv_alloc_mw(c.pd, C.IBV_MW_TYPE_1)
	if mw == nil {
		return Window{}, failed("ibv_alloc_mw", errno)
	}
	return Window{mw}, nil
}

// NextKey is the key that w will have after Open.
func (w Window) NextKey(keepKey bool) uint32 {
	if keepKey {
		return uint32(w.c.rkey)
	}
	return uint32(C.ibv_inc_rkey(w.c.rkey))
}

// Open lets peers read n bytes of m from addr, before any later request of q runs.
//
// keepKey is for Soft-RoCE, which runs the request again when it repeats a lost packet
// that came before it, and breaks q if the key has changed by then.
func (w Window) Open(q *QP, id uint64, m MR, addr, n uint64, keepKey bool) error {
	var keep C.int
	if keepKey {
		keep = 1
	}
	return check("ibv_bind_mw", C.weft_bind(q.c, w.c, m.c, C.uint64_t(id), C.uint64_t(addr), C.uint64_t(n), keep))
}

// Close revokes the key. m stays registered until the request has ended.
func (w Window) Close(q *QP, id uint64, m MR) error { return w.Open(q, id, m, 0, 0, false) }

// Destroy revokes the key before it returns, and frees w. No request for it may be unfinished.
func (w *Window) Destroy() error {
	c := w.c
	if w.c = nil; c == nil {
		return nil
	}
	return check("ibv_dealloc_mw", C.ibv_dealloc_mw(c))
}
