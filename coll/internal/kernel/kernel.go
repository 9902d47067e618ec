// Package kernel combines vectors, element by element.
package kernel

import (
	"cmp"
	"reflect"

	"github.com/weft-fabric/weft/internal/element"
)

// An Op is an operation on two elements. It fits in 4 bits.
type Op uint8

// The operations.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	And
	Or
	Xor
	Custom
)

func (o Op) String() string {
	if o < Sum || o > Custom {
		return "no operation"
	}
	return [...]string{"sum", "product", "min", "max", "and", "or", "xor", "a function"}[o-Sum]
}

// A Func sets dst[i] = a[i] op b[i]. The three have one length and are aligned
// for their elements. dst may be a or b.
type Func func(dst, a, b []byte)

type (
	integer interface {
		~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr
	}
	float  interface{ ~float32 | ~float64 }
	number interface {
		integer | float | ~complex64 | ~complex128
	}
)

type table [reflect.Struct + 1][Custom + 1]Func

var (
	portable = table{
		reflect.Bool: {And: and[uint8], Or: or[uint8], Xor: xor[uint8]},
		reflect.Int:  integers[int](), reflect.Uint: integers[uint](), reflect.Uintptr: integers[uintptr](),
		reflect.Int8: integers[int8](), reflect.Uint8: integers[uint8](),
		reflect.Int16: integers[int16](), reflect.Uint16: integers[uint16](),
		reflect.Int32: integers[int32](), reflect.Uint32: integers[uint32](),
		reflect.Int64: integers[int64](), reflect.Uint64: integers[uint64](),
		reflect.Float32: floats[float32](), reflect.Float64: floats[float64](),
		reflect.Complex64:  {Sum: sum[complex64], Prod: prod[complex64]},
		reflect.Complex128: {Sum: sum[complex128], Prod: prod[complex128]},
	}
	best = withVectors(portable)
)

// stride is the bytes in one turn of a vector loop.
const stride = 128

// Find returns the function for a kind of element, or nil if op is not defined on
// it. It is the fastest for that many bytes, and works for any.
func Find(op Op, elem reflect.Kind, bytes int) Func {
	if bytes < stride {
		return portable[elem][op]
	}
	return best[elem][op]
}

// Of returns the function that combines with f.
func Of[T any](f func(a, b T) T) Func { // any: see element.Of
	return func(dst, a, b []byte) {
		d, x, y := views[T](dst, a, b)
		for i := range d {
			d[i] = f(x[i], y[i])
		}
	}
}

func views[T any](dst, a, b []byte) (d, x, y []T) { // any: see element.Of
	d = element.View[T](dst)
	return d, element.View[T](a)[:len(d)], element.View[T](b)[:len(d)]
}

func integers[T integer]() [Custom + 1]Func {
	return [Custom + 1]Func{Sum: sum[T], Prod: prod[T], Min: least[T], Max: most[T], And: and[T], Or: or[T], Xor: xor[T]}
}

func floats[T float]() [Custom + 1]Func {
	return [Custom + 1]Func{Sum: sum[T], Prod: prod[T], Min: least[T], Max: most[T]}
}

type ordered interface {
	number
	cmp.Ordered
}

func sum[T number](dst, a, b []byte) {
	d, x, y := views[T](dst, a, b)
	for i := range d {
		d[i] = x[i] + y[i]
	}
}

func prod[T number](dst, a, b []byte) {
	d, x, y := views[T](dst, a, b)
	for i := range d {
		d[i] = x[i] * y[i]
	}
}

func least[T ordered](dst, a, b []byte) {
	d, x, y := views[T](dst, a, b)
	for i := range d {
		d[i] = min(x[i], y[i])
	}
}

func most[T ordered](dst, a, b []byte) {
	d, x, y := views[T](dst, a, b)
	for i := range d {
		d[i] = max(x[i], y[i])
	}
}

func and[T integer](dst, a, b []byte) {
	d, x, y := views[T](dst, a, b)
	for i := range d {
		d[i] = x[i] & y[i]
	}
}

func or[T integer](dst, a, b []byte) {
	d, x, y := views[T](dst, a, b)
	for i := range d {
		d[i] = x[i] | y[i]
	}
}

func xor[T integer](dst, a, b []byte) {
	d, x, y := views[T](dst, a, b)
	for i := range d {
		d[i] = x[i] ^ y[i]
	}
}
