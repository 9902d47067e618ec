//go:build ofi && cgo

package fi

/*
#include "shim.h"

static struct weft_ofi_context *context_at(uint64_t address) { return (void *)address; }
*/
import "C"

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weft-fabric/weft/prov/internal/card"
)

// mimicry carries out a [Mimic]. A demand that is not met makes every later poll fail.
// The methods that do not post or poll do nothing to a nil mimicry.
type mimicry struct {
	Mimic
	broken error

	flying     map[uint32]Request // by the IDs of their contexts
	memories   map[uint64]memory  // by the descriptors that it has made up
	made       uint64
	connecting map[Address]time.Time // until then
}

type memory struct {
	descriptor uint64 // the provider's
	endpoint   *Endpoint
	start, end uint64
	rights     Rights
}

const (
	connectTime = 2 * time.Millisecond
	againOneIn  = 16
	lossOneIn   = 64
)

// disguise returns what is added to each remote address and key. A request that has not
// taken them from their registration then misses it.
func (m *mimicry) disguise() (address, key uint64) {
	if m.has(Virtual) {
		address = 1 << 46
	}
	if m.has(Keys) {
		key = 0x5eed << 40
	}
	return address, key
}

func newMimicry(m Mimic) *mimicry {
	return &mimicry{Mimic: m, flying: map[uint32]Request{}, memories: map[uint64]memory{}, connecting: map[Address]time.Time{}}
}

func (m *mimicry) has(some Mimic) bool { return m != nil && m.Mimic&some != 0 }

func (m *mimicry) inserted(a Address) {
	if m.has(Again) {
		m.connecting[a] = time.Now().Add(connectTime)
	}
}

func (m *mimicry) registered(r *Registration, e *Endpoint, buf []byte, rights Rights) {
	address, key := m.disguise()
	r.Start, r.Key = r.Start+address, r.Key+key
	if m.has(Local | Bound) {
		start := uint64(card.AddressOf(buf))
		m.made++
		m.memories[m.made] = memory{r.Descriptor, e, start, start + uint64(len(buf)), rights}
		r.Descriptor = m.made
	}
}

func (m *mimicry) deregistered(r Registration) {
	if m.has(Local | Bound) {
		delete(m.memories, r.Descriptor)
	}
}

// admit checks a request, and returns it as the provider is to have it.
func (m *mimicry) admit(e *Endpoint, r Request, id uint32) (Request, error) {
	if _, busy := m.flying[id]; busy && m.has(Context2) {
		return r, errors.New("FI_CONTEXT2: a context is in use")
	}
	if m.has(Context2) {
		c := C.context_at(C.uint64_t(r.Context))
		c.providers = C.struct_fi_context2{}
	}
	address, key := m.disguise()
	r.Remote, r.Key = r.Remote-address, r.Key-key
	if !m.has(Local | Bound) {
		return r, nil
	}
	mem, needed := m.memories[r.Descriptor], Source
	if r.Kind == Receive || r.Kind == Read {
		needed = Sink
	}
	switch {
	case r.Local < mem.start || r.Local+r.Length > mem.end || mem.rights&needed != needed:
		return r, fmt.Errorf("FI_MR_LOCAL: %d bytes are not registered for a request of kind %d", r.Length, r.Kind)
	case m.has(Bound) && mem.endpoint != e:
		return r, errors.New("FI_MR_ENDPOINT: a buffer is registered for another endpoint")
	}
	r.Descriptor = mem.descriptor
	return r, nil
}

// refuses does so while it connects, and now and then for a want of room that the next poll mends.
func (m *mimicry) refuses(e *Endpoint, r Request) bool {
	if e.polls > e.roomUntil && rand.N(againOneIn) == 0 {
		e.roomUntil = e.polls + 2
		return true
	}
	return r.Kind != Receive && time.Now().Before(m.connecting[r.Peer])
}

func (m *mimicry) post(e *Endpoint, requests []Request) (int, error) {
	for i, r := range requests {
		if m.has(Again) && m.refuses(e, r) {
			return i, ErrAgain
		}
		id := uint32(C.context_at(C.uint64_t(r.Context)).id)
		r, err := m.admit(e, r, id)
		if err != nil {
			m.broken = err
			return i, err
		}
		if r.Kind == Send && (m.has(Mute) || m.has(Loss) && rand.N(lossOneIn) == 0) {
			e.heldBack = append(e.heldBack, Completion{ID: id})
		} else if _, err := e.post([]Request{r}); err != nil {
			return i, err
		}
		m.flying[id] = r
	}
	return len(requests), nil
}

func (m *mimicry) poll(e *Endpoint, receives []Request, into *[Batch]Completion) (posted, taken int, err error) {
	if posted, err = m.post(e, receives); err != nil && !errors.Is(err, ErrAgain) {
		return posted, 0, err
	}
	_, fresh, err := e.poll(nil, into)
	e.heldBack = append(e.heldBack, into[:fresh]...)
	taken = min(len(e.heldBack), Batch)
	if m.has(Reorder) && taken > 0 {
		rand.Shuffle(len(e.heldBack), func(i, j int) { e.heldBack[i], e.heldBack[j] = e.heldBack[j], e.heldBack[i] })
		taken = 1 + rand.N(taken)
	}
	for i, c := range e.heldBack[:taken] {
		into[i] = c
		delete(m.flying, c.ID)
	}
	e.heldBack = slices.Delete(e.heldBack, 0, taken)
	if m.broken != nil {
		err = m.broken
	}
	return posted, taken, err
}
