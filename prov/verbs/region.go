//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/mrcache"
)

// Register implements [engine.Registrar].
func (p *port) Register(buf []byte, access fabric.Access) (engine.Registration, error) {
	return p.memory.region(buf, access, p.scope, &p.spareHold)
}

// region registers buf. Its key is good on links whose hello has the scope. For spare, see [card.NewHold].
func (m *memory) region(buf []byte, access fabric.Access, scope uint32, spare **card.Hold[ibv.MR]) (engine.Registration, error) {
	if m.adapter.IWARP {
		return nil, nil // It has no lanes.
	}
	if access == 0 {
		e, err := m.hold(buf)
		if err != nil {
			return nil, err
		}
		return card.NewHold(m.cache, e, spare), nil
	}
	e, err := m.exact(buf, when(access&fabric.RemoteRead != 0, mrcache.RemoteRead)|
		when(access&fabric.RemoteWrite != 0, mrcache.RemoteWrite)|
		when(access&fabric.RemoteDeviceAtomic != 0, mrcache.RemoteAtomic))
	if err != nil {
		return nil, err
	}
	key := wire.Key{ID: scope, Count: 1, Spans: [wire.MaxSpans]wire.Span{spanOf(e, buf)}}
	r := &remoteRegion{memory: m, buf: buf, entry: e, key: key.Append(make([]byte, 0, engine.MaxKey))}
	m.regions.add(r)
	return r, nil
}

// hold keeps a buffer where find finds it.
func (m *memory) hold(buf []byte) (entry, error) {
	e, err := m.cache.Hold(buf, mrcache.LocalWrite)
	if err != nil {
		writable := !errors.Is(err, syscall.EFAULT)
		e, err = withRoom(func() (entry, error) { return m.cache.Hold(buf, when(writable, mrcache.LocalWrite)) })
	}
	m.warnIfUnwatched()
	return e, err
}

// A remoteRegion has a registration of its own, which Close must revoke even while a
// local operation uses the buffer. So the first such operation registers it again, for local use.
type remoteRegion struct {
	memory *memory
	buf    []byte
	entry  entry
	key    []byte

	lent  bool // lend has tried to fill in local
	local entry
}

func (r *remoteRegion) Key() []byte { return r.key }

func (r *remoteRegion) Close() error {
	r.memory.regions.remove(r)
	r.memory.drop([]entry{r.local})
	return r.memory.cache.Delete(r.entry)
}

// A regionIndex has the open remote regions, by address.
type regionIndex struct {
	mu      sync.Mutex
	all     []*remoteRegion
	longest int
}

// from returns the index of the first region that starts at addr or later.
func (x *regionIndex) from(addr uintptr) int {
	i, _ := slices.BinarySearchFunc(x.all, addr, func(r *remoteRegion, addr uintptr) int { return cmp.Compare(card.AddressOf(r.buf), addr) })
	return i
}

func (x *regionIndex) add(r *remoteRegion) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.all, x.longest = slices.Insert(x.all, x.from(card.AddressOf(r.buf)), r), max(x.longest, len(r.buf))
}

func (x *regionIndex) remove(r *remoteRegion) {
	x.mu.Lock()
	defer x.mu.Unlock()
	i := x.from(card.AddressOf(r.buf))
	i += slices.Index(x.all[i:], r)
	if x.all = slices.Delete(x.all, i, i+1); len(x.all) == 0 {
		x.longest = 0
	}
}

// lend holds a region that contains buf in the cache, and reports whether there was one to hold.
func (x *regionIndex) lend(buf []byte) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	end := card.AddressOf(buf) + uintptr(len(buf))
	for _, r := range x.all[x.from(end-min(end, uintptr(x.longest))):] {
		if card.AddressOf(r.buf) > card.AddressOf(buf) {
			break
		}
		if !r.lent && end <= card.AddressOf(r.buf)+uintptr(len(r.buf)) {
			var err error
			r.lent = true
			r.local, err = r.memory.hold(r.buf)
			return err == nil
		}
	}
	return false
}
