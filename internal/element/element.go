// Package element describes the types whose values travel as their own bytes.
package element

import (
	"fmt"
	"hash/fnv"
	"io"
	"reflect"
	"sync"
	"unsafe" // views values without pointers as bytes, and back

	"github.com/weft-fabric/weft/fabric"
)

// A Type stands for a Go type, and is the same in every process. That of a number or a bool is
// its reflect.Kind, whatever its name. That of a struct or an array has the size above the
// kind, and then a hash of the type's name and of its fields' names, places and types.
type Type uint64

const (
	kindBits = 5
	sizeBits = 31
)

// Of returns the Type of T, or an error if T holds pointers.
func Of[T any]() (Type, error) { // any: a constraint cannot exclude pointers
	t := reflect.TypeFor[T]()
	if k := t.Kind(); k <= reflect.Complex128 {
		return Type(k), nil
	}
	return lookUp(t)
}

var (
	types sync.Map // from reflect.Type to Type
	names sync.Map // from Type to string
)

func lookUp(t reflect.Type) (Type, error) {
	if known, ok := types.Load(t); ok {
		return known.(Type), nil
	}
	hash := fnv.New64a()
	if path, part := describe(hash, t); part != nil {
		what := "is a " + part.Kind().String()
		if path != "" {
			what = fmt.Sprintf("has %s of type %v", path, part)
		}
		return 0, fmt.Errorf("%w: elements must hold no pointers, and %v %s; comm.SendValue and comm.BroadcastValue take any value",
			fabric.ErrInvalid, t, what)
	}
	if t.Size() >= 1<<sizeBits {
		return 0, fmt.Errorf("%w: an element of type %v has %d bytes; the limit is below 2 GiB", fabric.ErrInvalid, t, t.Size())
	}
	e := newType(t.Kind(), t.Size(), hash.Sum64(), t.String())
	types.Store(t, e)
	return e, nil
}

// describe writes all that makes t the type that it is. If it finds a part with pointers, it
// returns that, and the way to it.
func describe(w io.Writer, t reflect.Type) (path string, part reflect.Type) {
	fmt.Fprintf(w, "%v %v;", t, t.Kind())
	switch k := t.Kind(); {
	case k <= reflect.Complex128:
		return "", nil
	case k == reflect.Array:
		path, part = describe(w, t.Elem())
		return "[i]" + path, part
	case k == reflect.Struct:
		for f := range t.Fields() {
			fmt.Fprintf(w, "%s %d ", f.Name, f.Offset)
			if path, part = describe(w, f.Type); part != nil {
				return "." + f.Name + path, part
			}
		}
		return "", nil
	}
	return "", t
}

// Encoded returns the Type of the bytes that encode a T, which may be any type. A pointer
// counts as what it points to.
func Encoded[T any]() Type { // any: see Of
	t := reflect.TypeFor[T]()
	for t.Kind() == reflect.Pointer && t.Name() == "" {
		t = t.Elem()
	}
	hash := fnv.New64a()
	fmt.Fprint(hash, t)
	return newType(reflect.Interface, 1, hash.Sum64(), "an encoded "+t.String())
}

func newType(kind reflect.Kind, size uintptr, hash uint64, name string) Type {
	e := Type(uint64(kind) | uint64(size)<<kindBits | hash>>(kindBits+sizeBits)<<(kindBits+sizeBits))
	names.Store(e, name)
	return e
}

// Kind returns the kind of the type.
func (t Type) Kind() reflect.Kind { return reflect.Kind(t & (1<<kindBits - 1)) }

var sizes = [1 << kindBits]uint8{
	reflect.Bool: 1, reflect.Int8: 1, reflect.Uint8: 1, reflect.Int16: 2, reflect.Uint16: 2,
	reflect.Int32: 4, reflect.Uint32: 4, reflect.Float32: 4, reflect.Int64: 8, reflect.Uint64: 8, reflect.Float64: 8,
	reflect.Int: wordSize, reflect.Uint: wordSize, reflect.Uintptr: wordSize, reflect.Complex64: 8, reflect.Complex128: 16,
}

const wordSize = uint8(unsafe.Sizeof(0))

// Size returns the bytes in one element, which may be 0.
func (t Type) Size() int { return int(sizes[t.Kind()]) + int(t>>kindBits&(1<<sizeBits-1)) }

// Count returns the elements in so many bytes. For a type without a size that is 0.
func (t Type) Count(bytes int) int {
	if size := t.Size(); size > 0 {
		return bytes / size
	}
	return 0
}

// String returns the type's name, as far as this process knows it.
func (t Type) String() string {
	if t == Type(t.Kind()) {
		return t.Kind().String()
	}
	if name, ok := names.Load(t); ok {
		return name.(string)
	}
	if t.Kind() == reflect.Interface {
		return "some encoded value"
	}
	return fmt.Sprintf("some %v of %d bytes", t.Kind(), t.Size())
}

// Bytes returns the memory of s. T must have a Type.
func Bytes[T any](s []T) []byte { // any: see Of
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(s[0])))
}

// Overlap reports whether two buffers share a byte.
func Overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 &&
		uintptr(unsafe.Pointer(&a[0])) <= uintptr(unsafe.Pointer(&b[len(b)-1])) &&
		uintptr(unsafe.Pointer(&b[0])) <= uintptr(unsafe.Pointer(&a[len(a)-1]))
}

// View undoes Bytes. b must be aligned for T.
func View[T any](b []byte) []T { // any: see Of
	var zero T
	if len(b) == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), len(b)/int(unsafe.Sizeof(zero)))
}
