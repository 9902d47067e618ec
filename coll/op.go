package coll

import (
	"reflect"

	"github.com/weft-fabric/weft/coll/internal/kernel"
)

// Number is the element types of collectives. They travel in the host's own
// byte order, so all members must have the same.
type Number interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 |
		~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// An Op combines the members' elements in a reduction. It is one of the
// variables below, or comes from [Func].
type Op struct {
	code kernel.Op
	elem uint8 // the reflect.Kind that fn takes
	fn   combiner
}

type combiner = kernel.Func

// The built-in operations. They work as Go's operators and its min and max do,
// and on the same types: Min and Max not on complex numbers, and the bitwise
// ones only on integers.
var (
	Sum  = Op{code: kernel.Sum}
	Prod = Op{code: kernel.Prod}
	Min  = Op{code: kernel.Min}
	Max  = Op{code: kernel.Max}
	And  = Op{code: kernel.And}
	Or   = Op{code: kernel.Or}
	Xor  = Op{code: kernel.Xor}
)

// Func returns the operation that combines two elements with f. It must be
// associative, but need not be commutative: a comes from lower ranks than b.
// It runs inside the library's calls, on any goroutine, and must not block or call
// the library.
func Func[T Number](f func(a, b T) T) Op {
	if f == nil {
		return Op{}
	}
	return Op{code: kernel.Custom, elem: uint8(reflect.TypeFor[T]().Kind()), fn: kernel.Of(f)}
}

// String returns the operation's name, such as "sum".
func (o Op) String() string { return o.code.String() }

func (o Op) combiner(elem reflect.Kind, bytes int) (combiner, error) {
	if f := kernel.Find(o.code, elem, bytes); f != nil {
		return f, nil
	}
	switch {
	case o.code == 0:
		return nil, invalid("the Op is zero, or was made from a nil function")
	case o.fn == nil:
		return nil, invalid("%v is not defined on %v", o, elem)
	case reflect.Kind(o.elem) != elem:
		return nil, invalid("the Op's function takes %v, and the buffers hold %v", reflect.Kind(o.elem), elem)
	}
	return o.fn, nil
}
