package element

import (
	"testing"
	"unsafe" // for the sizes that the compiler knows

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func of[T any](t *testing.T) Type { // any: see Of
	e, err := Of[T]()
	require.NoError(t, err)
	var zero T
	require.Equal(t, int(unsafe.Sizeof(zero)), e.Size(), "%v", e)
	return e
}

func TestTypesOfOneSizeDiffer(t *testing.T) {
	type celsius float64
	type point struct{ X, Y float32 }
	type speed struct{ X, Y float32 }
	seen := map[Type]bool{}
	for _, e := range []Type{
		of[float64](t), of[int](t), of[complex64](t), of[point](t), of[speed](t), of[[2]float32](t), of[[2]int32](t), of[[8]bool](t),
		of[struct{ X, Y float32 }](t), of[struct{ Y, X float32 }](t), of[bool](t), of[uint8](t), of[struct{}](t),
	} {
		require.False(t, seen[e], "%v", e)
		seen[e] = true
	}
	require.Equal(t, of[float64](t), of[celsius](t))
	require.Equal(t, "element.point", of[point](t).String())
	require.Equal(t, "some struct of 8 bytes", (of[point](t) ^ 1<<63).String())
	require.Zero(t, testing.AllocsPerRun(10, func() { _, _ = Of[point]() }))
}

func TestPointersAreNamed(t *testing.T) {
	type cell struct {
		N     int
		Parts [2]struct{ Name string }
	}
	_, err := Of[cell]()
	require.ErrorIs(t, err, fabric.ErrInvalid)
	require.ErrorContains(t, err, "element.cell has .Parts[i].Name of type string")
	_, err = Of[[]int]()
	require.ErrorContains(t, err, "[]int is a slice")
}
