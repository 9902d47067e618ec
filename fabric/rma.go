package fabric

import (
	"strconv"
	"unsafe" // to view numbers as bytes without a copy
)

// Access is a set of rights that peers have on a region.
type Access uint8

// The rights. With none, a region is for local use: it only spares operations
// on its bytes the cost of registering them.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
	// RemoteAtomic lets peers run atomics, on the target's CPU. They are atomic
	// to each other on every path, and to sync/atomic.
	RemoteAtomic
	// RemoteDeviceAtomic lets peers run [Info.DeviceAtomics] on the target's
	// device, one element at a time and over that device alone. It excludes
	// RemoteAtomic, since a device and a CPU are not atomic to each other.
	RemoteDeviceAtomic
)

// RegionConfig configures a region.
type RegionConfig struct {
	Access Access
	// Counter, if set, counts peers' accesses, and as errors those that had the
	// right key and were refused.
	Counter Counter
	// Context appears in the region's [OpRemoteWrite] completions.
	Context uint64
}

// A Region is registered memory. Peers reach it through the endpoint that
// registered it, or through any if the domain did. Implementations embed [UnsupportedRegion].
type Region interface {
	// Handle is what a peer needs for access. It is zero for a local region.
	Handle() Handle
	// Close revokes the handle before it returns, even during a transfer, which
	// then fails.
	Close() error

	embedsUnsupportedRegion()
}

// An RMAOp describes a remote read or write.
type RMAOp struct {
	Peer    Peer
	Region  Handle
	Offset  uint64 // in bytes from the start of the region
	Data    uint64 // see WithData
	Context uint64
	Flags   Flags
	Counter Counter  // if set, counts the operation, which is then Quiet
	Rest    [][]byte // further pieces of the local buffer
	Request Request  // if set, takes the operation's completion
}

// An AtomicOp describes a remote atomic on one element or an array. Each element
// is updated atomically, the array as a whole is not. Elements are little-endian.
type AtomicOp struct {
	Peer    Peer
	Region  Handle
	Offset  uint64 // in bytes; the address must be a multiple of the element size
	Kind    AtomicKind
	Type    DataType
	Compare []byte // for AtomicCompareSwap, as long as the operand
	Result  []byte // if set, as long as the operand, and gets the old values
	Context uint64
	Flags   Flags
	Counter Counter // if set, counts the operation, which is then Quiet
	Request Request // if set, takes the operation's completion
}

// An AtomicKind is what an atomic does to an element.
type AtomicKind uint8

// The kinds of atomic. The bitwise ones are for integers. Min and Max ignore a
// NaN operand. CompareSwap compares bits.
const (
	AtomicAdd AtomicKind = iota + 1
	AtomicMin
	AtomicMax
	AtomicAnd
	AtomicOr
	AtomicXor
	AtomicSwap
	AtomicCompareSwap
	AtomicRead // fetches, and changes nothing
)

func (k AtomicKind) String() string {
	if k < AtomicAdd || k > AtomicRead {
		return "atomic kind " + strconv.Itoa(int(k))
	}
	return [...]string{"add", "min", "max", "and", "or", "xor", "swap", "compare-swap", "read"}[k-1]
}

// A DataType is the type of an atomic's elements.
type DataType uint8

// The types of element.
const (
	Int32 DataType = iota + 1
	Uint32
	Float32
	Int64
	Uint64
	Float64
)

// Size is the size of an element in bytes, or 0 for an unknown type.
func (t DataType) Size() int {
	switch t {
	case Int32, Uint32, Float32:
		return 4
	case Int64, Uint64, Float64:
		return 8
	}
	return 0
}

func (t DataType) String() string {
	if t.Size() == 0 {
		return "data type " + strconv.Itoa(int(t))
	}
	return [...]string{"int32", "uint32", "float32", "int64", "uint64", "float64"}[t-1]
}

// An AtomicSet is a set of atomics, each with and without fetching.
// The zero value is empty.
type AtomicSet struct {
	types [AtomicRead + 1]uint16 // a bit for each DataType
}

// Has reports whether the set holds that kind of atomic on that type.
func (s AtomicSet) Has(k AtomicKind, t DataType) bool {
	return int(k) < len(s.types) && s.types[k]>>t&1 != 0
}

// With returns the set with that kind of atomic added for the types.
func (s AtomicSet) With(k AtomicKind, types ...DataType) AtomicSet {
	for _, t := range types {
		if int(k) < len(s.types) {
			s.types[k] |= 1 << t
		}
	}
	return s
}

// Number is any of Go's numeric types.
type Number interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 |
		~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// Bytes returns the memory of s as a buffer. It makes no copy.
func Bytes[T Number](s []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(element)))
}
