//go:build ofi && cgo

package fi

/*
#include "shim.h"
*/
import "C"

import (
	"errors"
	"math"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// A Domain is an open device. It is safe for concurrent use.
type Domain struct {
	// Sends and Receives are the most requests of each kind that an endpoint holds.
	Sends, Receives int
	// MaxLength is the most bytes in one request.
	MaxLength int

	mu              sync.Mutex
	info            *C.struct_fi_info
	fabric          *C.struct_fid_fabric
	domain          *C.struct_fid_domain
	contexts        [][]C.struct_weft_ofi_context
	efa, keepsPeers bool
	users           int // its opener, and its endpoints
	nextID          int
	mimic           *mimicry // nil unless there is a Mimic
}

// Open opens the offer's device.
func Open(o *Offer, m Mimic) (d *Domain, err error) {
	d = &Domain{info: C.weft_ofi_dupinfo(o.info), users: 1}
	d.efa, d.keepsPeers = o.Core() == "efa", o.Provider == "efa"
	runtime.KeepAlive(o)
	if d.info == nil {
		return nil, unix.ENOMEM
	}
	if m != 0 {
		d.mimic = newMimicry(m)
	}
	const most = 1 << 12
	d.Sends, d.Receives = int(min(d.info.tx_attr.size, most)), int(min(d.info.rx_attr.size, most))
	d.info.tx_attr.size, d.info.rx_attr.size = C.size_t(d.Sends), C.size_t(d.Receives)
	d.MaxLength = int(min(d.info.ep_attr.max_msg_size, math.MaxInt32))
	if keepingSignals(func() { err = d.open() }); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *Domain) open() error {
	var (
		fabric *C.struct_fid_fabric
		domain *C.struct_fid_domain
	)
	if err := check("fi_fabric", C.weft_ofi_fabric(d.info.fabric_attr, &fabric)); err != nil {
		return err
	}
	d.fabric = fabric
	if err := check("fi_domain", C.fi_domain(fabric, d.info, &domain, nil)); err != nil {
		return err
	}
	d.domain = domain
	return nil
}

// Close comes after that of its endpoints and registrations.
func (d *Domain) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.release()
}

func (d *Domain) release() error {
	if d.users--; d.users > 0 {
		return nil
	}
	var errs []error
	if d.domain != nil {
		errs = append(errs, check("close a domain", C.fi_close(&d.domain.fid)))
	}
	if d.fabric != nil {
		errs = append(errs, check("close a fabric", C.fi_close(&d.fabric.fid)))
	}
	C.weft_ofi_freeinfo(d.info)
	d.freeContexts()
	return errors.Join(errs...)
}
