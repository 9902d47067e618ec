//go:build verbs && cgo

package verbs

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
)

// A buffer that the device does not know is either copied or registered. Copying is
// cheaper once, and registering if the buffer is long or comes back.

const (
	alwaysCopied = 4096 // without a look at the cache
	minCopyLimit = 32 << 10
	maxCopyLimit = 256 << 10
)

var errCopy = errors.New("it is cheaper to copy")

// measureCopyLimit returns the bytes that can be copied in the time of one registration.
func (m *memory) measureCopyLimit() int {
	const size, tries = 64 << 10, 3
	from, to := make([]byte, size), make([]byte, size)
	copying, registering := time.Duration(math.MaxInt64), time.Duration(math.MaxInt64)
	for range tries {
		start := time.Now()
		copy(to, from)
		copied := time.Now()
		mr, err := m.ctx.Register(to, ibv.LocalWrite)
		if err != nil || mr.Deregister() != nil {
			return maxCopyLimit
		}
		copying, registering = min(copying, copied.Sub(start)), min(registering, time.Since(copied))
	}
	return copyLimitFor(size, copying, registering)
}

// copyLimitFor counts a copy four times: there is one on each side, and the measured one
// stays in the CPU's cache.
func copyLimitFor(size int, copying, registering time.Duration) int {
	return int(min(max(int64(size)*int64(registering)/int64(4*max(copying, 1)), minCopyLimit), maxCopyLimit))
}

// copied remembers how much has lately been copied from or to some addresses.
type copied [256]struct {
	addr  uintptr
	bytes int
}

// again reports whether a buffer is to be copied once more, and counts that. Once its
// copies have cost as much as registering it would have, it is registered.
func (c *copied) again(addr uintptr, size, limit int) bool {
	seen := &c[uint64(addr)*0x9e3779b97f4a7c15>>56]
	if seen.addr != addr {
		seen.addr, seen.bytes = addr, 0
	}
	if seen.bytes += size; seen.bytes <= limit {
		return true
	}
	seen.bytes = 0
	return false
}

// acquire appends a registration for each piece to held, which is empty. With mayCopy it
// may return errCopy instead.
func (p *port) acquire(held []entry, pieces [][]byte, size int, write, mayCopy bool) ([]entry, error) {
	m := p.memory
	for _, piece := range pieces {
		e, found := m.find(piece, write)
		if !found {
			if mayCopy && p.copied.again(card.AddressOf(piece), size, m.copyLimit()) {
				p.counts.copies++
				return m.drop(held), errCopy
			}
			var err error
			mayCopy = false
			if e, err = m.search(piece, write); err != nil {
				p.cannotRegister(err)
				return m.drop(held), err
			}
		}
		held = append(held, e)
	}
	return held, nil
}

// inUse reports whether a region or an operation has one of the pieces registered.
func (m *memory) inUse(pieces [][]byte) bool {
	return slices.ContainsFunc(pieces, func(piece []byte) bool {
		e, found := m.find(piece, false)
		shared := found && m.cache.Shared(e)
		m.drop([]entry{e})
		return shared
	})
}

// cannotRegister logs the first buffer that has to be copied.
func (p *port) cannotRegister(err error) {
	if !p.toldOfCopy {
		p.toldOfCopy = true
		p.host.Log.Warn("a buffer cannot be registered, and is copied", "reason", err)
	}
}
