//go:build ofi && cgo

package fi

/*
#cgo noescape weft_ofi_post
#cgo nocallback weft_ofi_post
#cgo noescape weft_ofi_poll
#cgo nocallback weft_ofi_poll
#include "shim.h"
*/
import "C"

import (
	"fmt"
	"unsafe" // to hand C batches that have its layout, and to keep contexts in its memory
)

// Batch is the most completions in one poll.
const Batch = C.WEFT_OFI_BATCH

// A Kind says what a request does.
type Kind uint64

// The kinds. A write completes when the peer's process can see its bytes.
const (
	Send    Kind = C.WEFT_OFI_SEND
	Receive Kind = C.WEFT_OFI_RECEIVE
	Read    Kind = C.WEFT_OFI_READ
	Write   Kind = C.WEFT_OFI_WRITE
)

// A Request has the layout of C's.
type Request struct {
	Context                   Context
	Local, Length, Descriptor uint64
	Peer                      Address
	Remote, Key               uint64
	Kind                      Kind
}

// A Completion is the end of a request. It has the layout of C's.
type Completion struct {
	ID                   uint32 // of the context
	Length               uint32 // of a receive
	errno, providerErrno int32
}

var (
	_ [unsafe.Sizeof(Request{})]byte    = [C.sizeof_struct_weft_ofi_request]byte{}
	_ [unsafe.Sizeof(Completion{})]byte = [C.sizeof_struct_weft_ofi_completion]byte{}
)

// Err is nil if the request has succeeded.
func (c *Completion) Err() error {
	if c.errno == 0 {
		return nil
	}
	return fmt.Errorf("%w (the provider's code is %d)", Errno(c.errno), c.providerErrno)
}

// A Context serves one request at a time, until its domain closes.
type Context uint64

const contextsAtOnce = 256

// NewContext returns a context whose ID is the number of those made before.
func (d *Domain) NewContext() Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.nextID%contextsAtOnce == 0 {
		first := C.malloc(contextsAtOnce * C.sizeof_struct_weft_ofi_context) // which cgo never lets fail
		d.contexts = append(d.contexts, unsafe.Slice((*C.struct_weft_ofi_context)(first), contextsAtOnce))
	}
	c := d.context(uint32(d.nextID))
	*c = C.struct_weft_ofi_context{id: C.uint32_t(d.nextID)}
	d.nextID++
	return addressOf(c)
}

func (d *Domain) context(id uint32) *C.struct_weft_ofi_context {
	return &d.contexts[id/contextsAtOnce][id%contextsAtOnce]
}

func addressOf(c *C.struct_weft_ofi_context) Context { return Context(uintptr(unsafe.Pointer(c))) }

func (d *Domain) freeContexts() {
	for _, some := range d.contexts {
		C.free(unsafe.Pointer(&some[0]))
	}
	d.contexts = nil
}

func inC(requests []Request) *C.struct_weft_ofi_request {
	return (*C.struct_weft_ofi_request)(unsafe.Pointer(unsafe.SliceData(requests)))
}

func errorOf(counts C.struct_weft_ofi_counts) error {
	if counts.error == 0 {
		return nil
	}
	return Errno(counts.error)
}

// Post posts the leading requests, in one call of C. The error, often [ErrAgain], is that of the next.
func (e *Endpoint) Post(requests []Request) (posted int, err error) {
	d := e.domain
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.mimic != nil {
		return d.mimic.post(e, requests)
	}
	return e.post(requests)
}

func (e *Endpoint) post(requests []Request) (int, error) {
	counts := C.weft_ofi_post(C.uintptr_t(uintptr(unsafe.Pointer(e.ep))), inC(requests), C.int(len(requests)))
	return int(counts.posted), errorOf(counts)
}

// Poll posts the leading receives, makes progress, and takes completions, in one call of C.
func (e *Endpoint) Poll(receives []Request, into *[Batch]Completion) (posted, taken int, err error) {
	d := e.domain
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.mimic != nil {
		return d.mimic.poll(e, receives, into)
	}
	return e.poll(receives, into)
}

func (e *Endpoint) poll(receives []Request, into *[Batch]Completion) (posted, taken int, err error) {
	e.dropEvents()
	counts := C.weft_ofi_poll(C.uintptr_t(uintptr(unsafe.Pointer(e.ep))), inC(receives), C.int(len(receives)),
		C.uintptr_t(uintptr(unsafe.Pointer(e.cq))), (*C.struct_weft_ofi_completion)(unsafe.Pointer(into)))
	return int(counts.posted), int(counts.taken), errorOf(counts)
}
