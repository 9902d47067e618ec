//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/mrcache"
)

// A board is where a link's peer revokes its offers, and learns whether it was in time,
// with no help from this process. See [wire.Place].
type board struct {
	memory []byte // nil if the link has none
	entry  entry
	places *wire.Board
}

func (b *board) open(m *memory) error {
	buf, err := unix.Mmap(-1, 0, wire.Places*wire.PlaceSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("map a link's board: %w", err)
	}
	e, err := m.cache.Register(buf, mrcache.RemoteRead|mrcache.RemoteWrite)
	if err != nil {
		return errors.Join(fmt.Errorf("a link's board: %w", err), unix.Munmap(buf))
	}
	*b = board{memory: buf, entry: e, places: wire.BoardAt(buf)}
	return nil
}

func (b *board) close(m *memory) error {
	if b.memory == nil {
		return nil
	}
	err := errors.Join(m.cache.Delete(b.entry), unix.Munmap(b.memory))
	*b = board{}
	return err
}

// stands reports whether an offer is worth pulling. One with no place cannot be revoked.
func (b *board) stands(k *wire.Key) bool {
	return k.Place == 0 || b.places != nil && k.Place <= wire.Places && b.places[k.Place-1].Stands(k.ID)
}

// take decides whether a pull that has read its last byte is done.
func (b *board) take(k *wire.Key) bool {
	return k.Place == 0 || b.stands(k) && b.places[k.Place-1].Take(k.ID)
}
