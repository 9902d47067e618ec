//go:build verbs && cgo

package verbs

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/mrcache"
)

type entry = mrcache.Entry[ibv.MR]

// ours marks the registration of the provider's own buffers, which get no window.
const ours mrcache.Access = 1 << 16

// A memory is a domain's open adapter, with its protection domain and its registration
// cache. No cached registration has a remote right. It is safe for concurrent use.
type memory struct {
	adapter *adapter
	ctx     *ibv.Context
	cache   *mrcache.Cache[ibv.MR]
	log     *slog.Logger
	relaxed bool
	scope   uint32 // in the keys of the domain's regions

	sink     card.Chunk // where reads of peers' beacons land
	freeSink func() error
	signal   entry
	beacon   wire.Span // a byte that admitted peers can always read

	regions   regionIndex
	copyLimit func() int
	health    health

	missed, warned atomic.Bool
}

func openMemory(d *device, a *adapter) (*memory, error) {
	ctx, err := withRoom(func() (*ibv.Context, error) { return ibv.Open(a.Device) })
	if err != nil {
		return nil, err
	}
	m := &memory{adapter: a, ctx: ctx, log: d.domain.Logger.With("transport", name), relaxed: !d.cfg.StrictOrdering, scope: rand.Uint32()}
	m.copyLimit = sync.OnceValue(func() int {
		if d.cfg.CopyLimit > 0 {
			return d.cfg.CopyLimit
		}
		return m.measureCopyLimit()
	})
	cfg := mrcache.Config[ibv.MR]{Register: m.register, Deregister: ibv.MR.Deregister, Monitor: d.monitor}
	if m.cache, err = card.NewCache(d.domain, cfg); err != nil {
		return nil, errors.Join(err, ctx.Close())
	}
	memories.Store(m, nil)
	if err := m.openBeacon(); err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (m *memory) openBeacon() (err error) {
	// An iWARP device places what it has read as if the peer had written it.
	if m.sink, m.freeSink, err = card.Allocate(1, m.own(when(m.adapter.IWARP, mrcache.RemoteWrite))); err != nil {
		return err
	}
	if m.signal, err = m.exact(m.sink.Buf, mrcache.RemoteRead); err == nil {
		m.beacon = spanOf(m.signal, m.sink.Buf)
	}
	return err
}

func (m *memory) close() (err error) {
	memories.Delete(m)
	m.drop([]entry{m.signal})
	if m.freeSink != nil {
		err = m.freeSink()
	}
	return errors.Join(err, m.cache.Close(), m.ctx.Close())
}

func (m *memory) register(buf []byte, access mrcache.Access) (ibv.MR, error) {
	// What a peer writes has no completion here, so it must stay in order.
	local := access&^(ours|mrcache.LocalWrite) == 0
	m.missed.Store(true)
	rights := when(access&mrcache.LocalWrite != 0, ibv.LocalWrite) |
		when(access&mrcache.RemoteRead != 0, ibv.RemoteRead) |
		when(access&mrcache.RemoteWrite != 0, ibv.RemoteWrite|ibv.LocalWrite) |
		when(access&mrcache.RemoteAtomic != 0, ibv.RemoteAtomic|ibv.LocalWrite) |
		when(local && m.relaxed, ibv.Relaxed)
	mr, err := m.ctx.Register(buf, rights|when(local && access&ours == 0 && m.adapter.Windows, ibv.Bind))
	if access == 0 && errors.Is(err, unix.EFAULT) { // It may be read-only.
		return m.ctx.Register(buf, rights)
	}
	return mr, err
}

func when[T ibv.Access | mrcache.Access | wire.Flags](condition bool, bits T) T {
	if condition {
		return bits
	}
	return 0
}

// exact registers buf outside the cache, so that dropping the entry revokes its key.
func (m *memory) exact(buf []byte, access mrcache.Access) (entry, error) {
	return withRoom(func() (entry, error) { return m.cache.Register(buf, access) })
}

// find returns a registration that there is already, for the device to read or also to write.
func (m *memory) find(buf []byte, write bool) (entry, bool) {
	for {
		if e, ok := m.cache.Find(buf, mrcache.LocalWrite); ok {
			return e, true
		}
		if !write {
			if e, ok := m.cache.Find(buf, 0); ok {
				return e, true
			}
		}
		if !m.regions.lend(buf) {
			return entry{}, false
		}
	}
}

// search is the cache's Search. It asks for no right that read-only memory lacks, unless it must.
func (m *memory) search(buf []byte, write bool) (entry, error) {
	e, err := withRoom(func() (entry, error) { return m.cache.Search(buf, when(write, mrcache.LocalWrite)) })
	m.warnIfUnwatched()
	return e, err
}

// warnIfUnwatched logs the first buffer that the cache cannot keep.
func (m *memory) warnIfUnwatched() {
	if m.missed.Load() {
		m.missed.Store(false)
		if why := m.cache.WhyUnwatched(); why != nil && !m.warned.Swap(true) {
			m.log.Warn("foreign memory that cannot be watched is not cached, and is registered for each use", "reason", why)
		}
	}
}

// drop ends the use of entries, and returns the slice emptied.
func (m *memory) drop(entries []entry) []entry {
	for _, e := range entries {
		_ = m.cache.Delete(e) // The cache counts the failures.
	}
	clear(entries)
	return entries[:0]
}

func spanOf(e entry, buf []byte) wire.Span {
	return wire.Span{Addr: e.Handle().Addr(buf), Len: uint64(len(buf)), RKey: e.Handle().RKey}
}

// own registers the provider's buffers, with the further rights given.
func (m *memory) own(access mrcache.Access) card.Registrar {
	return func(buf []byte) (card.Chunk, func() error, error) {
		e, err := m.exact(buf, ours|mrcache.LocalWrite|access)
		if err != nil {
			return card.Chunk{}, nil, err
		}
		return card.Chunk{Buf: buf, Addr: e.Handle().Addr(buf), Key: uint64(e.Handle().LKey)}, func() error { return m.cache.Delete(e) }, nil
	}
}
