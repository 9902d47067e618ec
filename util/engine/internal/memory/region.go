// Package memory decides what peers may do to registered memory, and does their atomics.
package memory

import (
	"encoding/binary"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A Scope says through which endpoints a region is reached. Each endpoint has its own.
type Scope uint64

// Everywhere is the scope of a region that every endpoint serves.
const Everywhere Scope = 0

// A Region is memory that peers may reach. Info is its owner's.
type Region[T any] struct {
	Buf    []byte
	Access fabric.Access
	Scope  Scope
	Info   T

	key  uint64
	pins atomic.Int64
}

// Key names the region to peers. It is never 0, and cannot be guessed.
func (r *Region[T]) Key() uint64 { return r.key }

// Within reports whether a range lies inside something of that size.
func Within(offset, length, size uint64) bool { return offset <= size && length <= size-offset }

// Slice returns the bytes of an access that needs any one of the rights.
func (r *Region[T]) Slice(offset uint64, length int, rights fabric.Access) ([]byte, wire.Status) {
	switch {
	case r.Access&rights == 0:
		return nil, wire.NoRight
	case !Within(offset, uint64(length), uint64(len(r.Buf))):
		return nil, wire.OutOfRange
	}
	return r.Buf[offset:][:length], wire.OK
}

// Unpin says that an access will touch the region no more.
func (r *Region[T]) Unpin() { r.pins.Add(-1) }

// Pinned reports whether an access is under way. Once the region is out of its
// table, an answer of false is final.
func (r *Region[T]) Pinned() bool { return r.pins.Load() > 0 }

// A Table holds the regions of one domain. It is safe for concurrent use.
type Table[T any] struct {
	mu      sync.RWMutex
	regions map[uint64]*Region[T]
	peak    int // the most that this map has held, and so has room for
}

// Add gives the region a key, from a source of random bytes.
func (t *Table[T]) Add(r *Region[T], random func([]byte)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r.key == 0 || t.regions[r.key] != nil {
		var b [8]byte
		random(b[:])
		r.key = binary.LittleEndian.Uint64(b[:])
	}
	if t.regions == nil {
		t.regions = map[uint64]*Region[T]{}
	}
	t.regions[r.key] = r
	t.peak = max(t.peak, len(t.regions))
}

// Pin returns the region that a key names in a scope, or nil.
func (t *Table[T]) Pin(key uint64, scope Scope) *Region[T] {
	t.mu.RLock()
	defer t.mu.RUnlock()
	r := t.regions[key]
	if r == nil || r.Scope != scope && r.Scope != Everywhere {
		return nil
	}
	r.pins.Add(1)
	return r
}

// Remove revokes the region's key, and reports whether it was still good.
func (t *Table[T]) Remove(r *Region[T]) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.regions[r.key] != r {
		return false
	}
	delete(t.regions, r.key)
	if n := len(t.regions); t.peak > container.Kept && t.peak > 8*n {
		t.regions, t.peak = maps.Collect(maps.All(t.regions)), n // a clone would be as large
	}
	return true
}
