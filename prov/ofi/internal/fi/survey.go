//go:build ofi && cgo

package fi

/*
#include "shim.h"

// Later headers have the second field in a union, which cgo cannot name.
static void leave_progress(struct fi_domain_attr *a) { a->control_progress = a->data_progress = FI_PROGRESS_MANUAL; }
*/
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// An Offer is a device of a provider, with all that the transport needs.
type Offer struct {
	Provider string     // such as "efa", or "verbs;ofi_rxm"
	Device   string     // libfabric's domain
	IP       netip.Addr // if the provider's addresses are IP's
	info     *C.struct_fi_info
}

// EFADirect is the Provider of efa's thinner variant, whose sends must fit one packet of the network.
const EFADirect = "efa;direct"

// Core is the provider's name, without the layers on top of it.
func (o *Offer) Core() string {
	core, _, _ := strings.Cut(o.Provider, ";")
	return core
}

const (
	anyMode       = ^C.uint64_t(0)
	modes         = C.FI_CONTEXT | C.FI_CONTEXT2
	registrations = C.FI_MR_LOCAL | C.FI_MR_ENDPOINT | C.FI_MR_VIRT_ADDR | C.FI_MR_ALLOCATED | C.FI_MR_PROV_KEY
)

// needs are added to the hints one by one, to find the first that a provider fails.
var needs = []struct {
	lack string
	add  func(*C.struct_fi_info)
}{
	{"it has no device here, or this libfabric was built without it", func(h *C.struct_fi_info) {
		h.mode, h.domain_attr.mr_mode = anyMode, registrations|C.FI_MR_RAW|C.FI_MR_MMU_NOTIFY|C.FI_MR_RMA_EVENT
	}},
	{"it has no reliable datagram endpoints (FI_EP_RDM)", func(h *C.struct_fi_info) { h.ep_attr._type = C.FI_EP_RDM }},
	{"it has no messages (FI_MSG)", func(h *C.struct_fi_info) { h.caps = C.FI_MSG }},
	{"it has no reads and writes (FI_RMA)", func(h *C.struct_fi_info) { h.caps |= C.FI_RMA }},
	{"it demands a mode beyond FI_CONTEXT2", func(h *C.struct_fi_info) { h.mode = modes }},
	{"it demands raw keys, or notice of changed memory", func(h *C.struct_fi_info) { h.domain_attr.mr_mode = registrations }},
	{"it cannot leave progress and locking to its caller", func(h *C.struct_fi_info) {
		h.domain_attr.threading = C.FI_THREAD_DOMAIN
		C.leave_progress(h.domain_attr)
	}},
	{"it does not guard its queues against overruns (FI_RM_ENABLED)", func(h *C.struct_fi_info) { h.domain_attr.resource_mgmt = C.FI_RM_ENABLED }},
}

// Survey lists a provider's devices, best first. If there is none, the error says what it lacks.
func Survey(provider string) ([]*Offer, error) {
	if err := load(); err != nil {
		return nil, err
	}
	offers, err := ask(provider, len(needs))
	if !errors.Is(err, unix.ENODATA) {
		return offers, err
	}
	for i, need := range needs {
		if _, err := ask(provider, i+1); err != nil {
			return nil, Lack(need.lack)
		}
	}
	return nil, err
}

// A Lack is why a provider does not fit.
type Lack string

func (l Lack) Error() string { return string(l) }

// ask returns the offers that meet the first n needs.
func ask(provider string, n int) (offers []*Offer, err error) {
	hints := C.weft_ofi_dupinfo(nil)
	if hints == nil {
		return nil, unix.ENOMEM
	}
	defer C.weft_ofi_freeinfo(hints)
	hints.fabric_attr.prov_name = C.CString(provider)
	for _, need := range needs[:n] {
		need.add(hints)
	}
	var found *C.struct_fi_info
	keepingSignals(func() {
		err = check("fi_getinfo", C.weft_ofi_getinfo(min(C.weft_ofi_version(), newest), hints, &found))
	})
	if err != nil {
		return nil, err
	}
	defer C.weft_ofi_freeinfo(found)
	for info := found; info != nil; info = info.next {
		o := &Offer{
			Provider: C.GoString(info.fabric_attr.prov_name), Device: C.GoString(info.domain_attr.name),
			IP: ipOf(info), info: C.weft_ofi_dupinfo(info),
		}
		if o.info == nil {
			return nil, unix.ENOMEM
		}
		if C.GoString(info.fabric_attr.name) == "efa-direct" { // which cannot talk to the other efa
			o.Provider = EFADirect
		}
		runtime.AddCleanup(o, func(info *C.struct_fi_info) { C.weft_ofi_freeinfo(info) }, o.info)
		offers = append(offers, o)
	}
	return offers, nil
}

func ipOf(info *C.struct_fi_info) netip.Addr {
	switch {
	case info.addr_format == C.FI_SOCKADDR_IN && info.src_addrlen >= unix.SizeofSockaddrInet4:
		return netip.AddrFrom4((*unix.RawSockaddrInet4)(info.src_addr).Addr)
	case info.addr_format == C.FI_SOCKADDR_IN6 && info.src_addrlen >= unix.SizeofSockaddrInet6:
		return netip.AddrFrom16((*unix.RawSockaddrInet6)(info.src_addr).Addr)
	}
	return netip.Addr{}
}

func (o *Offer) String() string {
	if o.IP.IsValid() {
		return fmt.Sprintf("%s on %s (%v)", o.Provider, o.Device, o.IP)
	}
	return o.Provider + " on " + o.Device
}
