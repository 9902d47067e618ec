//go:build ofi && cgo

package ofi

import (
	"errors"
	"syscall"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/mrcache"
)

// Every buffer of this side's requests is registered, whether or not the provider demands it:
// one that does not would register it for each request. None has a remote right.

type entry = mrcache.Entry[fi.Registration]

func (p *port) register(buf []byte, access mrcache.Access) (fi.Registration, error) {
	rights := fi.Source
	if access&mrcache.LocalWrite != 0 {
		rights |= fi.Sink
	}
	r, err := p.ep.Register(buf, rights)
	if isShortage(err) {
		err = card.ExplainShortage(err)
	}
	return r, err
}

func isShortage(err error) bool { return errors.Is(err, syscall.ENOMEM) }

// own registers bounce buffers, until closeEndpoint.
func (p *port) own(buf []byte) (card.Chunk, func() error, error) {
	e, err := p.cache.Register(buf, mrcache.LocalWrite)
	if err != nil {
		return card.Chunk{}, nil, err
	}
	p.slabs = append(p.slabs, e)
	return card.Chunk{Buf: buf, Addr: uint64(card.AddressOf(buf)), Key: e.Handle().Descriptor}, func() error { return nil }, nil
}

// closeEndpoint closes the registrations too. Those that are bound to the endpoint must go
// first, and any others last, since posted receives use them.
func (p *port) closeEndpoint() error {
	var errs []error
	if !p.domain.BindsMemory() {
		errs = append(errs, p.ep.Close())
	}
	for _, e := range p.slabs {
		errs = append(errs, p.cache.Delete(e))
	}
	if p.cache != nil {
		errs = append(errs, p.cache.Close())
	}
	return errors.Join(append(errs, p.ep.Close())...)
}

// search returns a registration of a caller's buffer, for libfabric to read or also to write.
func (p *port) search(buf []byte, write bool) (entry, error) {
	if write {
		return p.cache.Search(buf, mrcache.LocalWrite)
	}
	if e, found := p.cache.Find(buf, mrcache.LocalWrite); found {
		return e, nil
	}
	return p.cache.Search(buf, 0)
}

// hold keeps a local region in the cache.
func (p *port) hold(buf []byte) (engine.Registration, error) {
	if !p.onDevice {
		return nil, nil
	}
	e, err := p.cache.Hold(buf, mrcache.LocalWrite)
	if errors.Is(err, syscall.EFAULT) { // it is read-only
		e, err = p.cache.Hold(buf, 0)
	}
	if err != nil {
		return nil, err
	}
	return card.NewHold(p.cache, e, &p.spareHold), nil
}

// cannotRegister logs the first buffer that has to be copied.
func (p *port) cannotRegister(err error) {
	if !p.toldOfCopy {
		p.toldOfCopy = true
		p.host.Log.Warn("a buffer cannot be registered, and is copied", "reason", err)
	}
}
