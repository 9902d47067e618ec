//go:build verbs && cgo

package verbs

import (
	"fmt"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/mrcache"
)

// A board is where a link's peer revokes its offers, and learns whether it was in time,
// with no help from this process. See [wire.Place].
type board struct {
	places *wire.Board // nil until the peer has a lane
	buf    []byte
	span   wire.Span
	free   func() error
}

func (b *board) open(m *memory) (err error) {
	if b.places != nil {
		return nil
	}
	_, b.free, err = card.Allocate(wire.Places*wire.PlaceSize, func(buf []byte) (card.Chunk, func() error, error) {
		e, err := m.exact(buf, mrcache.RemoteRead|mrcache.RemoteWrite)
		if err == nil {
			b.buf, b.span = buf, spanOf(e, buf)
		}
		return card.Chunk{}, func() error { return m.cache.Delete(e) }, err
	})
	if err != nil {
		return fmt.Errorf("a link's board: %w", err)
	}
	b.places = wire.BoardAt(b.buf)
	return nil
}

func (b *board) close() error {
	if b.places == nil {
		return nil
	}
	b.places = nil
	return b.free()
}

// stands reports whether an offer is worth pulling.
func (b *board) stands(k *wire.Key) bool {
	return b.places != nil && k.Place > 0 && k.Place <= wire.Places && b.places[k.Place-1].Stands(k.ID)
}

// take decides whether a pull that has read its last byte is done.
func (b *board) take(k *wire.Key) bool {
	return b.stands(k) && b.places[k.Place-1].Take(k.ID)
}
