package memory

import (
	"encoding/binary"
	"fmt"
	"math"
	"sync/atomic"
	"unsafe" // to run atomics on the words of a caller's bytes

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

var le = binary.LittleEndian

var (
	// DeviceAtomics are those that a transport's device may do.
	DeviceAtomics = fabric.AtomicSet{}.
			With(fabric.AtomicAdd, fabric.Int64, fabric.Uint64).
			With(fabric.AtomicCompareSwap, fabric.Int64, fabric.Uint64).
			With(fabric.AtomicRead, fabric.Int64, fabric.Uint64)

	// Atomics are those that the target's CPU does.
	Atomics = func() (s fabric.AtomicSet) {
		for k := fabric.AtomicAdd; k <= fabric.AtomicRead; k++ {
			s = s.With(k, fabric.Int32, fabric.Uint32, fabric.Int64, fabric.Uint64)
			if k != fabric.AtomicAnd && k != fabric.AtomicOr && k != fabric.AtomicXor {
				s = s.With(k, fabric.Float32, fabric.Float64)
			}
		}
		return s
	}()
)

func invalid(format string, args ...any) error { // any: as in fmt
	return fmt.Errorf("%w: %s", fabric.ErrInvalid, fmt.Sprintf(format, args...))
}

// CheckAtomic checks an atomic, whose result has that many bytes.
func CheckAtomic(a wire.AtomicBody, result int) error {
	n, size, what := len(a.Operand), a.Type.Size(), "an operand"
	if a.Kind == fabric.AtomicRead {
		n, what = result, "a Result"
	}
	switch {
	case size == 0 || a.Kind < fabric.AtomicAdd || a.Kind > fabric.AtomicRead:
		return invalid("an atomic needs a Kind and a Type; got %v on %v", a.Kind, a.Type)
	case !Atomics.Has(a.Kind, a.Type):
		return fmt.Errorf("%w: %v on %v", fabric.ErrNotSupported, a.Kind, a.Type)
	case a.Kind == fabric.AtomicRead && len(a.Operand) != 0:
		return invalid("an atomic read has no operand; Result says how much it reads")
	case n == 0 || n%size != 0 || n > wire.MaxAtomic:
		return invalid("%s of %d bytes; want a multiple of %d, from %[3]d to %d", what, n, size, wire.MaxAtomic)
	case a.Kind == fabric.AtomicCompareSwap && len(a.Compare) != n:
		return invalid("Compare has %d bytes; want %d, as the operand", len(a.Compare), n)
	case a.Kind != fabric.AtomicCompareSwap && len(a.Compare) != 0:
		return invalid("Compare is set for %v; it is only for %v", a.Kind, fabric.AtomicCompareSwap)
	case result != 0 && result != n:
		return invalid("Result has %d bytes; want none, or %d as the operand", result, n)
	}
	return nil
}

var zeros [wire.MaxAtomic]byte

// AsUpdate returns the atomic that does the work of reading n bytes: adding 0, as
// integers. So neither the protocol nor a device needs a read of its own.
func AsUpdate(typ fabric.DataType, n int) wire.AtomicBody {
	a := wire.AtomicBody{Kind: fabric.AtomicAdd, Type: fabric.Uint64, Operand: zeros[:n]}
	if typ.Size() == 4 {
		a.Type = fabric.Uint32
	}
	return a
}

// Aligned reports whether b, which is not empty, starts at a multiple of size.
func Aligned(b []byte, size int) bool { return uintptr(unsafe.Pointer(&b[0]))%uintptr(size) == 0 }

// Apply updates each element of target, which is aligned. It stores the old values
// in old, if that is not nil.
func Apply(a wire.AtomicBody, target, old []byte) {
	size := a.Type.Size()
	load := func(b []byte) uint64 {
		if size == 4 {
			return uint64(le.Uint32(b))
		}
		return le.Uint64(b)
	}
	for i := 0; i < len(target); i += size {
		x, word := load(a.Operand[i:]), unsafe.Pointer(&target[i])
		var expected, was uint64
		if a.Compare != nil {
			expected = load(a.Compare[i:])
		}
		for stored := false; !stored; {
			if size == 4 {
				was = uint64(atomic.LoadUint32((*uint32)(word)))
				stored = atomic.CompareAndSwapUint32((*uint32)(word), uint32(was), uint32(combine(a.Kind, a.Type, was, x, expected)))
			} else {
				was = atomic.LoadUint64((*uint64)(word))
				stored = atomic.CompareAndSwapUint64((*uint64)(word), was, combine(a.Kind, a.Type, was, x, expected))
			}
		}
		if old != nil && size == 4 {
			le.PutUint32(old[i:], uint32(was))
		} else if old != nil {
			le.PutUint64(old[i:], was)
		}
	}
}

// combine returns the new bits of an element.
func combine(kind fabric.AtomicKind, typ fabric.DataType, was, x, expected uint64) uint64 {
	replace := true
	switch kind {
	case fabric.AtomicAdd:
		return add(typ, was, x)
	case fabric.AtomicAnd:
		return was & x
	case fabric.AtomicOr:
		return was | x
	case fabric.AtomicXor:
		return was ^ x
	case fabric.AtomicMin:
		replace = less(typ, x, was)
	case fabric.AtomicMax:
		replace = less(typ, was, x)
	case fabric.AtomicCompareSwap:
		replace = was == expected
	}
	if replace {
		return x
	}
	return was
}

func add(typ fabric.DataType, a, b uint64) uint64 {
	switch typ {
	case fabric.Float32:
		return uint64(math.Float32bits(math.Float32frombits(uint32(a)) + math.Float32frombits(uint32(b))))
	case fabric.Float64:
		return math.Float64bits(math.Float64frombits(a) + math.Float64frombits(b))
	}
	return a + b
}

func less(typ fabric.DataType, a, b uint64) bool {
	switch typ {
	case fabric.Int32:
		return int32(a) < int32(b)
	case fabric.Int64:
		return int64(a) < int64(b)
	case fabric.Float32:
		return math.Float32frombits(uint32(a)) < math.Float32frombits(uint32(b))
	case fabric.Float64:
		return math.Float64frombits(a) < math.Float64frombits(b)
	}
	return a < b
}
