package kernel

import (
	"bytes"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/element"
)

// noise is random bytes in which no float is a NaN, whose payload is the one
// thing that may depend on the instruction.
func noise(random *rand.Rand, n int) []byte {
	b := element.Bytes(make([]uint64, n/8+1))[:n]
	for i := range b {
		if b[i] = byte(random.Uint32()); i%4 == 3 && b[i]&0x7f == 0x7f {
			b[i] = 0
		}
	}
	return b
}

func TestBestHasThePortableBits(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	const guard, long = 16, 1<<20 + 400
	a, b := noise(random, long+2*guard), noise(random, long+2*guard)
	for elem := reflect.Bool; elem <= reflect.Complex128; elem++ {
		for op := Sum; op < Custom; op++ {
			if portable[elem][op] == nil {
				require.Nil(t, Find(op, elem, long))
				continue
			}
			for _, n := range []int{0, 16, 112, 128, 144, 1008, long} {
				if n == long && op != Sum {
					continue
				}
				x, y := a[guard:guard+n], b[guard:guard+n]
				want := slices.Clone(a[:n+2*guard])
				portable[elem][op](want[guard:guard+n], x, y)
				got := slices.Clone(a[:n+2*guard])
				Find(op, elem, long)(got[guard:guard+n], got[guard:guard+n], y)
				require.True(t, bytes.Equal(want, got), "%v of %d bytes of %v, into a", op, n, elem)
				copy(got[guard:], y)
				Find(op, elem, long)(got[guard:guard+n], x, got[guard:guard+n])
				require.True(t, bytes.Equal(want, got), "%v of %d bytes of %v, into b", op, n, elem)
			}
		}
	}
}

func TestSpecialFloats(t *testing.T) {
	minusZero := math.Copysign(0, -1)
	a, b := []float64{math.NaN(), 1, 0, minusZero}, []float64{1, math.NaN(), minusZero, 0}
	for op, negative := range map[Op]bool{Min: true, Max: false} {
		got := make([]float64, 4)
		Find(op, reflect.Float64, stride)(element.Bytes(got), element.Bytes(a), element.Bytes(b))
		require.True(t, math.IsNaN(got[0]) && math.IsNaN(got[1]), "%v: %v", op, got)
		require.True(t, math.Signbit(got[2]) == negative && math.Signbit(got[3]) == negative, "%v: %v", op, got)
	}
}

func BenchmarkSumFloat64(b *testing.B) {
	for name, t := range map[string]*table{"portable": &portable, "best": &best} {
		b.Run(name, func(b *testing.B) {
			dst, x := make([]float64, 1<<15), slices.Repeat([]float64{1}, 1<<15)
			b.SetBytes(8 << 15)
			for b.Loop() {
				t[reflect.Float64][Sum](element.Bytes(dst), element.Bytes(dst), element.Bytes(x))
			}
			require.EqualValues(b, b.N, dst[len(dst)-1])
		})
	}
}
