//go:build !purego

package kernel

import (
	"reflect"

	"golang.org/x/sys/cpu"
)

// burst bounds one call, since assembly cannot be preempted.
const burst = 1 << 20

// A loop combines n bytes, a multiple of stride above 0.
type loop func(dst, a, b *byte, n int)

func sumFloat64(dst, a, b *byte, n int)
func sumFloat32(dst, a, b *byte, n int)
func prodFloat64(dst, a, b *byte, n int)
func prodFloat32(dst, a, b *byte, n int)
func sumInt64(dst, a, b *byte, n int)
func sumInt32(dst, a, b *byte, n int)
func andBits(dst, a, b *byte, n int)
func orBits(dst, a, b *byte, n int)
func xorBits(dst, a, b *byte, n int)

// withVectors swaps in AVX2 loops. Each lane rounds as the scalar instruction
// does, so the bits are the same.
func withVectors(t table) table {
	if !cpu.X86.HasAVX2 {
		return t
	}
	use := func(l loop, op Op, elems ...reflect.Kind) {
		for _, elem := range elems {
			t[elem][op] = l.withTail(t[elem][op])
		}
	}
	use(sumFloat64, Sum, reflect.Float64, reflect.Complex128)
	use(sumFloat32, Sum, reflect.Float32, reflect.Complex64)
	use(prodFloat64, Prod, reflect.Float64)
	use(prodFloat32, Prod, reflect.Float32)
	use(sumInt64, Sum, reflect.Int, reflect.Uint, reflect.Int64, reflect.Uint64, reflect.Uintptr)
	use(sumInt32, Sum, reflect.Int32, reflect.Uint32)
	for elem := reflect.Bool; elem <= reflect.Uintptr; elem++ {
		use(andBits, And, elem)
		use(orBits, Or, elem)
		use(xorBits, Xor, elem)
	}
	return t
}

func (l loop) withTail(tail Func) Func {
	return func(dst, a, b []byte) {
		for len(dst) >= stride {
			n := min(len(dst)&^(stride-1), burst)
			l(&dst[0], &a[:n][0], &b[:n][0], n)
			dst, a, b = dst[n:], a[n:], b[n:]
		}
		tail(dst, a, b)
	}
}
