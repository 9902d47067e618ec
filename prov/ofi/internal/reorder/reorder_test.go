package reorder

import (
	"bytes"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/internal/seeded"
	"github.com/weft-fabric/weft/prov/internal/card"
)

const size = 8 // of the longest packet

func packet(seq uint32) []byte { return bytes.Repeat([]byte{byte(seq)}, 1+int(seq%size)) }

func TestEachPacketComesOnceAndInOrder(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		pool := card.Pool{Size: size, Limit: rapid.IntRange(1, 20).Draw(t, "chunks")}
		pool.Register = func(buf []byte) (card.Chunk, func() error, error) {
			return card.Chunk{Buf: buf}, func() error { return nil }, nil
		}
		defer func() { require.NoError(t, pool.Close()) }()
		window, limit := rapid.Uint32Range(1, 16).Draw(t, "window"), rapid.IntRange(0, 16*size).Draw(t, "limit")
		due := uint32(math.MaxUint32 - 20)
		b := Buffer{Next: due, Room: func(int) *card.Chunk { return pool.Get() }}
		b.Deliver = func(got []byte) {
			require.Equal(t, packet(due), got)
			due++
			require.Equal(t, due, b.Next)
		}
		kept := map[uint32]bool{}
		for _, ahead := range rapid.SliceOfN(rapid.Int32Range(-3, 18), 0, 200).Draw(t, "packets") {
			seq := due + uint32(ahead)
			fits := ahead > 0 && uint32(ahead) < window && pool.Room() > 0 && b.bytes+len(packet(seq)) <= limit
			kept[seq] = kept[seq] || fits || ahead == 0
			b.Add(seq, packet(seq), window, limit)
			require.False(t, kept[due], "a packet that was kept has not been delivered")
			require.LessOrEqual(t, b.bytes, limit)
			require.Less(t, pool.InUse(), int(window))
		}
		b.Close()
		require.Zero(t, pool.InUse())
	})
}
