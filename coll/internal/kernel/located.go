package kernel

import (
	"cmp"
	"math"
	"reflect"
)

// located has the memory of coll.Located.
type located[T ordered] struct {
	value T
	at    int
}

var locating = table{
	reflect.Int: extremes[int](), reflect.Uint: extremes[uint](), reflect.Uintptr: extremes[uintptr](),
	reflect.Int8: extremes[int8](), reflect.Uint8: extremes[uint8](),
	reflect.Int16: extremes[int16](), reflect.Uint16: extremes[uint16](),
	reflect.Int32: extremes[int32](), reflect.Uint32: extremes[uint32](),
	reflect.Int64: extremes[int64](), reflect.Uint64: extremes[uint64](),
	reflect.Float32: extremes[float32](), reflect.Float64: extremes[float64](),
}

// FindLocated is [Find] for a number of that kind that is followed by its place, an int.
func FindLocated(op Op, value reflect.Kind) Func { return locating[value][op] }

func extremes[T ordered]() [Custom + 1]Func {
	return [Custom + 1]Func{Min: extreme[T](1), Max: extreme[T](-1)}
}

// extreme finds the least for a sign of 1, and the greatest for -1. As in Go's min and max,
// a NaN wins and -0 is below 0.
func extreme[T ordered](sign int) Func {
	return Of(func(a, b located[T]) located[T] {
		order := cmp.Compare(a.value, b.value) // which puts a NaN first
		x, y := float64(a.value), float64(b.value)
		if !math.IsNaN(x) && !math.IsNaN(y) {
			order = sign * cmp.Or(order, cmp.Compare(math.Copysign(1, x), math.Copysign(1, y)))
		}
		if order < 0 || order == 0 && a.at <= b.at {
			return a
		}
		return b
	})
}
