//go:build ofi && cgo

package fi

/*
#include "shim.h"

static int open_av(struct fid_domain *d, struct fid_av **av) { return fi_av_open(d, &(struct fi_av_attr){.type = FI_AV_TABLE}, av, NULL); }

static int open_cq(struct fid_domain *d, size_t size, enum fi_wait_obj wait, struct fid_cq **cq) {
	return fi_cq_open(d, &(struct fi_cq_attr){.size = size, .format = FI_CQ_FORMAT_MSG, .wait_obj = wait}, cq, NULL);
}

static int open_eq(struct fid_fabric *f, struct fid_eq **eq) { return fi_eq_open(f, &(struct fi_eq_attr){.size = 64}, eq, NULL); }

static void drop_events(struct fid_eq *eq) {
	struct { struct fi_eq_err_entry entry; char later_fields[64]; } e;
	do e = (__typeof__(e)){0};
	while (fi_eq_readerr(eq, &e.entry, 0) > 0);
}

static int try_wait(struct fid_fabric *f, struct fid_cq *cq) { return fi_trywait(f, &(struct fid *){&cq->fid}, 1); }

static int descriptor_of(struct fid_cq *cq) {
	int fd;
	return fi_control(&cq->fid, FI_GETWAIT, &fd) ? -1 : fd;
}

// These options of EFA's came with 1.18. An older provider, which does not say, counts as emulating.
static bool efa_emulates(struct fid_ep *ep) {
	enum { EMULATED_READ = -(0xefa << 16) + 1, EMULATED_WRITE };
	for (int option = EMULATED_READ; option <= EMULATED_WRITE; option++) {
		bool emulated = true;
		if (fi_getopt(&ep->fid, FI_OPT_ENDPOINT, option, &emulated, &(size_t){sizeof emulated}) || emulated) return true;
	}
	return false;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"unsafe" // since libfabric takes names as void pointers
)

// maxName is the size of the longest name of an endpoint.
const maxName = 256

// An Endpoint is a reliable datagram endpoint. It has an address vector of its own, since
// EFA cannot share one, and a completion queue too, since ofi_rxm goes on using a closed endpoint in one.
type Endpoint struct {
	Name string
	// Descriptor is readable when there is work, after a successful [Endpoint.Arm]. It is -1 if there is none.
	Descriptor int

	domain    *Domain
	ep        *C.struct_fid_ep
	av        *C.struct_fid_av
	cq        *C.struct_fid_cq
	eq        *C.struct_fid_eq // nil but for efa
	polls     uint
	heldBack  []Completion // by a mimicry
	roomUntil uint         // the poll up to which that has room
	neighbours
}

// An Address stands for a peer in one endpoint.
type Address uint64

// OpenEndpoint opens an endpoint, with its address vector and its queues.
func (d *Domain) OpenEndpoint() (e *Endpoint, err error) {
	e = &Endpoint{domain: d, Descriptor: -1}
	d.mu.Lock()
	d.users++
	keepingSignals(func() { err = e.open() })
	d.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, e.Close())
	}
	e.moveIn()
	return e, nil
}

func (e *Endpoint) open() error {
	var (
		av *C.struct_fid_av
		ep *C.struct_fid_ep
	)
	d := e.domain
	if err := check("fi_av_open", C.open_av(d.domain, &av)); err != nil {
		return err
	}
	e.av = av
	if err := e.openQueue(); err != nil {
		return err
	}
	if err := check("fi_endpoint", C.fi_endpoint(d.domain, d.info, &ep, nil)); err != nil {
		return err
	}
	e.ep = ep
	if err := errors.Join(check("bind an address vector", C.fi_ep_bind(ep, &av.fid, 0)),
		check("bind a completion queue", C.fi_ep_bind(ep, &e.cq.fid, C.FI_TRANSMIT|C.FI_RECV))); err != nil {
		return err
	}
	if err := e.bindEvents(); err != nil {
		return err
	}
	if err := check("fi_enable", C.fi_enable(ep)); err != nil {
		return err
	}
	name, size := make([]byte, maxName), C.size_t(maxName)
	if err := check("fi_getname", C.fi_getname(&ep.fid, unsafe.Pointer(&name[0]), &size)); err != nil {
		return err
	}
	e.Name = string(name[:size])
	return nil
}

func (e *Endpoint) openQueue() error {
	var cq *C.struct_fid_cq
	d := e.domain
	size := C.size_t(d.Sends + d.Receives)
	if !d.mimic.has(NoDescriptor) && C.open_cq(d.domain, size, C.FI_WAIT_FD, &cq) == 0 {
		if e.Descriptor = int(C.descriptor_of(cq)); e.Descriptor >= 0 {
			e.cq = cq
			return nil
		}
		C.fi_close(&cq.fid)
	}
	if err := check("fi_cq_open", C.open_cq(d.domain, size, C.FI_WAIT_NONE, &cq)); err != nil {
		return err
	}
	e.cq = cq
	return nil
}

// bindEvents is for efa, which ends the process over a peer's bad packet if it has no queue to report that in.
func (e *Endpoint) bindEvents() error {
	if !e.domain.efa && !e.domain.mimic.has(Events) {
		return nil
	}
	var eq *C.struct_fid_eq
	if err := check("fi_eq_open", C.open_eq(e.domain.fabric, &eq)); err != nil {
		return err
	}
	e.eq = eq
	return check("bind an event queue", C.fi_ep_bind(e.ep, &eq.fid, 0))
}

// dropEvents keeps that queue short. A link finds out by itself if it has lost anything.
func (e *Endpoint) dropEvents() {
	const stride = 256
	if e.polls++; e.eq != nil && e.polls%stride == 0 {
		C.drop_events(e.eq)
	}
}

// Arm comes before a sleep on the descriptor, and returns false if there is work already.
func (e *Endpoint) Arm() bool {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	return len(e.heldBack) == 0 && (e.Descriptor < 0 || C.try_wait(e.domain.fabric, e.cq) != -C.FI_EAGAIN)
}

// EmulatesRMA is for an endpoint of EFA, and reports whether its reads or writes need the peer's process.
func (e *Endpoint) EmulatesRMA() bool {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	return bool(C.efa_emulates(e.ep))
}

// Insert takes the Name of an endpoint on the same provider, which may be any bytes.
func (e *Endpoint) Insert(name string) (Address, error) {
	d := e.domain
	if len(name) > maxName || d.info.addr_format != C.FI_ADDR_STR && len(name) != len(e.Name) {
		return 0, fmt.Errorf("its address has %d bytes, and this side's has %d: choose the same network on both", len(name), len(e.Name))
	}
	if err := e.meet(name); err != nil {
		return 0, err
	}
	padded := make([]byte, maxName+1)
	copy(padded, name)
	d.mu.Lock()
	defer d.mu.Unlock()
	var address C.fi_addr_t
	if n := C.fi_av_insert(e.av, unsafe.Pointer(&padded[0]), 1, &address, 0, nil); n != 1 {
		return 0, errors.Join(errors.New("libfabric does not take its address"), check("fi_av_insert", n))
	}
	d.mimic.inserted(Address(address))
	return Address(address), nil
}

// Remove frees an address that no request uses. efa keeps it, since the peer's provider would go on counting messages.
func (e *Endpoint) Remove(a Address) error {
	if e.domain.keepsPeers {
		return nil
	}
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	address := C.fi_addr_t(a)
	return check("fi_av_remove", C.fi_av_remove(e.av, &address, 1, 0))
}

// Close drops the requests that are under way, and those of peers. Its provider then touches no more memory for them.
func (e *Endpoint) Close() error {
	if e.met != nil {
		return e.moveOut()
	} else if e.closed {
		return nil
	}
	e.closed = true
	return e.free()
}

func (e *Endpoint) free() (err error) {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.ep != nil {
		err = check("close an endpoint", C.fi_close(&e.ep.fid))
	}
	if e.av != nil {
		err = errors.Join(err, check("close an address vector", C.fi_close(&e.av.fid)))
	}
	if e.cq != nil {
		err = errors.Join(err, check("close a completion queue", C.fi_close(&e.cq.fid)))
	}
	if e.eq != nil {
		err = errors.Join(err, check("close an event queue", C.fi_close(&e.eq.fid)))
	}
	e.ep, e.av, e.cq, e.eq = nil, nil, nil, nil
	return errors.Join(err, e.domain.release())
}
