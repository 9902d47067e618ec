package coll

import (
	"cmp"
	"reflect"

	"github.com/weft-fabric/weft/coll/internal/kernel"
	"github.com/weft-fabric/weft/internal/element"
)

// Number is the element types that have arithmetic.
type Number interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 |
		~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// Located is a number and where it was found, such as a rank or an index. [Min] and [Max]
// give the least or greatest Value with its At, and among equal ones the lowest At.
type Located[T cmp.Ordered] struct {
	Value T
	At    int
}

// The parameter keeps a struct that embeds a Located from passing for one.
func (*Located[T]) valueKind(*Located[T]) reflect.Kind { return reflect.TypeFor[T]().Kind() }

// locatedKind returns the kind of a Located's Value, and Invalid for any other type.
func locatedKind[T any]() reflect.Kind { // any: see the package comment
	if l, ok := any((*T)(nil)).(interface{ valueKind(*T) reflect.Kind }); ok {
		return l.valueKind(nil)
	}
	return reflect.Invalid
}

// An Op combines the members' elements in a reduction. It is one of the
// variables below, or comes from [Func].
type Op struct {
	code kernel.Op
	elem element.Type // what fn takes, or 0 if that has pointers
	fn   combiner
}

type combiner = kernel.Func

// The built-in operations. They work as Go's operators and its min and max do,
// and on the same numbers: Min and Max not on complex ones, and the bitwise
// ones only on integers. Min and Max also work on [Located], and And, Or and Xor on bool.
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
func Func[T any](f func(a, b T) T) Op { // any: see the package comment
	if f == nil {
		return Op{}
	}
	elem, _ := element.Of[T]() // the call that uses the Op reports that
	return Op{code: kernel.Custom, elem: elem, fn: kernel.Of(f)}
}

// String returns the operation's name, such as "sum".
func (o Op) String() string { return o.code.String() }

func (c *call) combiner() (combiner, error) {
	o := &c.op
	f := kernel.Find(o.code, c.elem.Kind(), len(c.src))
	if c.located != reflect.Invalid {
		f = kernel.FindLocated(o.code, c.located)
	}
	switch {
	case f != nil:
		return f, nil
	case o.code == 0:
		return nil, invalid("the Op is zero, or was made from a nil function")
	case o.fn == nil:
		return nil, invalid("%v is not defined on %v", o.code, c.elem)
	case o.elem == 0:
		return nil, invalid("the Op's function takes a type with pointers, and the buffers hold %v", c.elem)
	case o.elem != c.elem:
		return nil, invalid("the Op's function takes %v, and the buffers hold %v", o.elem, c.elem)
	}
	return o.fn, nil
}
