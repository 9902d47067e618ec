//go:build ofi && cgo

package fi

/*
#cgo nocallback register_memory
#include "shim.h"

struct registration {
	struct fid_mr *mr;
	uint64_t descriptor, key;
	int error;
};

// Given an endpoint, it binds the memory to that.
static struct registration register_memory(struct fid_domain *d, struct fid_ep *ep, uintptr_t start, size_t length, uint64_t rights, uint64_t key) {
	struct fid_mr *mr;
	int error = fi_mr_reg(d, (void *)start, length, rights, 0, key, 0, &mr, NULL);
	if (error) return (struct registration){.error = error};
	if (ep && ((error = fi_mr_bind(mr, &ep->fid, 0)) || (error = fi_mr_enable(mr)))) {
		fi_close(&mr->fid);
		return (struct registration){.error = error};
	}
	return (struct registration){mr, (uintptr_t)fi_mr_desc(mr), fi_mr_key(mr)};
}

static int close_memory(struct fid_mr *mr) { return fi_close(&mr->fid); }
*/
import "C"

import (
	"math/rand/v2"

	"github.com/weft-fabric/weft/prov/internal/card"
)

// Rights are what a registration allows.
type Rights uint64

// The rights.
const (
	Source      Rights = C.FI_SEND | C.FI_WRITE // of this side's requests
	Sink        Rights = C.FI_RECV | C.FI_READ
	RemoteRead  Rights = C.FI_REMOTE_READ
	RemoteWrite Rights = C.FI_REMOTE_WRITE
)

// A Registration is memory that the provider knows.
type Registration struct {
	Descriptor uint64 // for this side's requests
	Start, Key uint64 // for a peer's

	domain *Domain
	mr     *C.struct_fid_mr
}

// The two modes of libfabric 1.4, which a provider may still answer with.
const basic, scalable = 1, 2

// Register registers pinned or foreign memory, for use through this endpoint.
func (e *Endpoint) Register(buf []byte, rights Rights) (Registration, error) {
	d := e.domain
	d.mu.Lock()
	defer d.mu.Unlock()
	mode, start := d.info.domain_attr.mr_mode, card.AddressOf(buf)
	var bindTo *C.struct_fid_ep
	if mode&C.FI_MR_ENDPOINT != 0 {
		bindTo = e.ep
	}
	const tries = 16 // for a key that is free
	var r C.struct_registration
	for range tries {
		key := rand.Uint64() >> (65 - 8*min(max(d.info.domain_attr.mr_key_size, 2), 8))
		if r = C.register_memory(d.domain, bindTo, C.uintptr_t(start), C.size_t(len(buf)), C.uint64_t(rights), C.uint64_t(key)); r.error != -C.FI_ENOKEY {
			break
		}
	}
	if r.error != 0 {
		return Registration{}, check("register memory", r.error)
	}
	made := Registration{Descriptor: uint64(r.descriptor), Key: uint64(r.key), domain: d, mr: r.mr}
	if mode&(C.FI_MR_VIRT_ADDR|basic) != 0 && mode&scalable == 0 {
		made.Start = uint64(start)
	}
	d.mimic.registered(&made, e, buf, rights)
	return made, nil
}

// Close ends the registration. Where the provider's software does a peer's access, one that has begun may go on.
func (r Registration) Close() error {
	r.domain.mu.Lock()
	defer r.domain.mu.Unlock()
	r.domain.mimic.deregistered(r)
	return check("close a registration", C.close_memory(r.mr))
}

// BindsMemory reports whether a registration belongs to its endpoint, and must be closed before it.
func (d *Domain) BindsMemory() bool { return d.info.domain_attr.mr_mode&C.FI_MR_ENDPOINT != 0 }
