package memory

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/seeded"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

type number interface {
	int32 | uint32 | int64 | uint64 | float32 | float64
}

// encode returns the values in memory that is aligned for any type.
func encode[T number](values ...T) []byte {
	b, err := binary.Append(make([]byte, 0, 64), le, values)
	if err != nil {
		panic(err)
	}
	return b
}

// updated is an atomic in plain arithmetic.
func updated[T number](kind fabric.AtomicKind, was, x, expected T) []byte {
	b, operand := encode(was), encode(x)
	switch {
	case kind == fabric.AtomicAdd:
		return encode(was + x)
	case kind == fabric.AtomicSwap, kind == fabric.AtomicMin && x < was, kind == fabric.AtomicMax && x > was,
		kind == fabric.AtomicCompareSwap && bytes.Equal(b, encode(expected)):
		return operand
	}
	for i := range b {
		switch kind {
		case fabric.AtomicAnd:
			b[i] &= operand[i]
		case fabric.AtomicOr:
			b[i] |= operand[i]
		case fabric.AtomicXor:
			b[i] ^= operand[i]
		}
	}
	return b
}

func checkApply[T number](t *testing.T, typ fabric.DataType, values *rapid.Generator[T]) {
	seeded.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(1, 4).Draw(t, "elements")
		draw := rapid.SliceOfN(values, n, n)
		was, x, expected := draw.Draw(t, "target"), draw.Draw(t, "operand"), draw.Draw(t, "compare")
		expected[n-1] = was[n-1]
		for kind := fabric.AtomicAdd; kind <= fabric.AtomicRead; kind++ {
			if !Atomics.Has(kind, typ) {
				continue
			}
			a, target := wire.AtomicBody{Kind: kind, Type: typ, Operand: encode(x...)}, encode(was...)
			switch kind {
			case fabric.AtomicCompareSwap:
				a.Compare = encode(expected...)
			case fabric.AtomicRead:
				a = AsUpdate(typ, len(target))
			}
			var want []byte
			for i := range was {
				want = append(want, updated(kind, was[i], x[i], expected[i])...)
			}
			old := make([]byte, len(target))
			require.NoError(t, CheckAtomic(a, len(old)))
			Apply(a, target, old)
			require.Equal(t, want, target, "%v", kind)
			require.Equal(t, encode(was...), old, "%v", kind)
		}
	})
}

func TestApply(t *testing.T) {
	checkApply(t, fabric.Int32, rapid.Int32())
	checkApply(t, fabric.Uint32, rapid.Uint32())
	checkApply(t, fabric.Int64, rapid.Int64())
	checkApply(t, fabric.Uint64, rapid.Uint64())
	checkApply(t, fabric.Float32, rapid.Float32())
	checkApply(t, fabric.Float64, rapid.Float64())
}

// Adding 0 as a float would change a negative zero and a signalling NaN.
func TestReadKeepsTheBits(t *testing.T) {
	for typ, bits := range map[fabric.DataType][]byte{
		fabric.Float32: encode[uint32](1<<31, 0x7f800001, math.MaxUint32),
		fabric.Float64: encode[uint64](1<<63, 0x7ff0000000000001),
	} {
		want := slices.Clone(bits)
		Apply(AsUpdate(typ, len(bits)), bits, nil)
		require.Equal(t, want, bits)
	}
}

func TestApplyLosesNoUpdate(t *testing.T) {
	const workers, adds = 4, 20000
	narrow, wide := encode[uint32](0), encode[float64](0)
	addNarrow := wire.AtomicBody{Kind: fabric.AtomicAdd, Type: fabric.Uint32, Operand: encode[uint32](1)}
	addWide := wire.AtomicBody{Kind: fabric.AtomicAdd, Type: fabric.Float64, Operand: encode[float64](1)}
	var all sync.WaitGroup
	for range workers {
		all.Add(1)
		go func() {
			defer all.Done()
			for range adds {
				Apply(addNarrow, narrow, nil)
				Apply(addWide, wide, nil)
			}
		}()
	}
	all.Wait()
	require.Equal(t, encode[uint32](workers*adds), narrow)
	require.Equal(t, encode[float64](workers*adds), wide)
}

func TestCheckAtomic(t *testing.T) {
	const add, compareSwap, read = fabric.AtomicAdd, fabric.AtomicCompareSwap, fabric.AtomicRead
	for name, c := range map[string]struct {
		kind                     fabric.AtomicKind
		typ                      fabric.DataType
		operand, compare, result int
		want                     error
	}{
		"the largest":         {add, fabric.Int32, wire.MaxAtomic, 0, 0, nil},
		"a read":              {read, fabric.Float64, 0, 0, 16, nil},
		"no kind":             {0, fabric.Int32, 4, 0, 0, fabric.ErrInvalid},
		"an unknown kind":     {read + 1, fabric.Int32, 4, 0, 0, fabric.ErrInvalid},
		"an unknown type":     {add, 200, 4, 0, 0, fabric.ErrInvalid},
		"bits of a float":     {fabric.AtomicXor, fabric.Float32, 4, 0, 0, fabric.ErrNotSupported},
		"no operand":          {add, fabric.Int32, 0, 0, 0, fabric.ErrInvalid},
		"half an element":     {add, fabric.Int64, 12, 0, 0, fabric.ErrInvalid},
		"too large":           {add, fabric.Int32, wire.MaxAtomic + 4, 0, 0, fabric.ErrInvalid},
		"a short Compare":     {compareSwap, fabric.Int32, 8, 4, 0, fabric.ErrInvalid},
		"a needless Compare":  {add, fabric.Int32, 4, 4, 0, fabric.ErrInvalid},
		"a short Result":      {add, fabric.Int32, 8, 0, 4, fabric.ErrInvalid},
		"a read with operand": {read, fabric.Int32, 4, 0, 4, fabric.ErrInvalid},
		"a read of nothing":   {read, fabric.Int32, 0, 0, 0, fabric.ErrInvalid},
	} {
		a := wire.AtomicBody{Kind: c.kind, Type: c.typ, Operand: make([]byte, c.operand), Compare: make([]byte, c.compare)}
		require.ErrorIs(t, CheckAtomic(a, c.result), c.want, name)
	}
}

func TestAligned(t *testing.T) {
	b := encode[uint64](0, 0)
	for i := range b {
		require.Equal(t, i%4 == 0, Aligned(b[i:], 4))
		require.Equal(t, i%8 == 0, Aligned(b[i:], 8))
	}
}

// Whatever a peer sends that passes the checks can be applied.
func FuzzAtomic(f *testing.F) {
	f.Add([]byte("\x08\x02\x00\x00\x00\x00\x00\x00abcdefgh"))
	f.Add([]byte("\x01\x06\x00\x00\x00\x00\x00\x00abcdefgh"))
	f.Fuzz(func(t *testing.T, body []byte) {
		a, ok := wire.ParseAtomic(body)
		if !ok || CheckAtomic(a, 0) != nil {
			return
		}
		n := len(a.Operand)
		was := bytes.Repeat([]byte{'a'}, n+16)
		memory, old := slices.Clone(was), make([]byte, n)
		Apply(a, memory[:n], old)
		require.Equal(t, was[:n], old)
		require.Equal(t, was[n:], memory[n:])
	})
}
