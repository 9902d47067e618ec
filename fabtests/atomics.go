package fabtests

import (
	"encoding/binary"
	"math"
	"slices"
	"sync/atomic"
	"unsafe" // to reach a word of a region with sync/atomic

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func atomicCases() []*spec {
	return needing(fabric.RMA|fabric.Atomics, []*spec{
		{name: "atomics/all", guarantee: remoteAccess, variants: everyWay, body: everyAtomic,
			checks: "each atomic that the provider reports is right on each type, on one element and on arrays, with and without fetching"},
		{name: "atomics/longest", guarantee: remoteAccess, variants: everyWay, body: longestAtomic,
			checks: "an atomic may be as long as Limits.AtomicSize"},
		{name: "atomics/fetch-add", guarantee: remoteAccess, variants: mixed, ranks: 5, body: fetchAndAdd,
			checks: "when 4 ranks each add 1 to a word 10,000 times, they fetch exactly 0 to 39,999"},
		{name: "atomics/lock", guarantee: remoteAccess, variants: mixed, ranks: 4, body: casLock,
			checks: "a lock made of compare-and-swap protects a plain read and write"},
		{name: "atomics/with-cpu", guarantee: remoteAccess, variants: []variant{local, procs}, body: atomicWithCPU,
			checks: "remote atomics are atomic to the target's own sync/atomic"},
		{name: "atomics/read", guarantee: remoteAccess, variants: mixed, body: atomicReads,
			checks: "an atomic read fetches each type, changes no bit of it, and needs a Result and the right to run atomics"},
		{name: "atomics/ordered", guarantee: remoteAccess, variants: mixed, queue: orderedAtomics, needs: fabric.OrderedAtomics, body: atomicsInOrder,
			checks: "ordered atomics, long and short, take effect in the order posted"},
		{name: "atomics/device", guarantee: remoteAccess, variants: []variant{local, procsMin}, body: deviceAtomics,
			checks: "the device atomics that the provider reports are right, and without any such a region is refused"},
	})
}

// elements encodes a list of numbers, and computes atomics on it.
type elements struct {
	initial, operand, compare []byte
	after                     func(fabric.AtomicKind) []byte
}

type integer interface {
	int32 | uint32 | int64 | uint64
}

// Each list has an operand above, below and equal to its element, and comparisons
// that hold and fail. The signs tell signed from unsigned, and the first sum wraps.
func integers[T integer]() elements {
	var zero T
	ones := ^zero
	top := T(1) << (8*unsafe.Sizeof(zero) - 1)
	initial := []T{ones, 5, top, 0x0F0F, 7, top - 1}
	operand := []T{2, ones - 2, 3, 0x00FF, 7, top >> 1}
	compare := []T{ones, 6, 0, 0x0F0F, 7, ones}
	return elementsOf(initial, operand, compare, func(kind fabric.AtomicKind, a, b T) T {
		switch kind {
		case fabric.AtomicAnd:
			return a & b
		case fabric.AtomicOr:
			return a | b
		}
		return a ^ b
	})
}

func floats[T float32 | float64]() elements {
	initial := []T{1.5, -2.25, 0, 1e10, -1, 4}
	operand := []T{0.25, -8, 3, -1e10, T(math.Inf(1)), T(math.NaN())}
	compare := []T{1.5, 2.25, T(math.Copysign(0, -1)), 1e10, 0, 5} // -0 has other bits than 0
	return elementsOf(initial, operand, compare, nil)
}

func elementsOf[T integer | float32 | float64](initial, operand, compare []T, bitwise func(fabric.AtomicKind, T, T) T) elements {
	after := func(kind fabric.AtomicKind) []byte {
		result := slices.Clone(initial)
		for i, b := range operand {
			switch a := initial[i]; kind {
			case fabric.AtomicAdd:
				result[i] = a + b
			case fabric.AtomicAnd, fabric.AtomicOr, fabric.AtomicXor:
				result[i] = bitwise(kind, a, b)
			default:
				same := slices.Equal(fabric.Bytes(initial[i:i+1]), fabric.Bytes(compare[i:i+1]))
				if kind == fabric.AtomicSwap || kind == fabric.AtomicCompareSwap && same ||
					kind == fabric.AtomicMin && b < a || kind == fabric.AtomicMax && b > a {
					result[i] = b
				}
			}
		}
		return fabric.Bytes(result)
	}
	return elements{fabric.Bytes(initial), fabric.Bytes(operand), fabric.Bytes(compare), after}
}

// checkAtomics runs every atomic of a set, each on at most longest elements at once.
func checkAtomics(r *rank, t target, set fabric.AtomicSet, longest int) (checked int) {
	for i, e := range []elements{integers[int32](), integers[uint32](), floats[float32](), integers[int64](), integers[uint64](), floats[float64]()} {
		of := fabric.Int32 + fabric.DataType(i)
		for kind := fabric.AtomicAdd; kind <= fabric.AtomicCompareSwap; kind++ {
			if set.Has(kind, of) {
				checkAtomic(r, t, t.atomic(kind, of), e, 1, checked%2 == 0)
				checkAtomic(r, t, t.atomic(kind, of), e, longest, checked%2 == 1)
				checked++
			}
		}
	}
	return checked
}

func checkAtomic(r *rank, t target, op fabric.AtomicOp, e elements, atOnce int, fetch bool) {
	size := op.Type.Size() // also the offset, so that 32-bit elements are not 64-bit aligned
	frame := func(b []byte) []byte { return slices.Concat(marked(size), b, marked(size)) }
	r.put(frame(e.initial), t.at(0))
	old := marked(len(e.initial))
	for at := 0; at < len(old); at += atOnce * size {
		end := at + atOnce*size
		operand := slices.Clone(e.operand[at:end])
		if op.Offset = uint64(size + at); op.Kind == fabric.AtomicCompareSwap {
			op.Compare = slices.Clone(e.compare[at:end])
		}
		if fetch {
			op.Result = old[at:end]
		}
		r.atomic(operand, op)
		clear(operand)
		clear(op.Compare)
		r.ok(fabric.OpAtomic, 0)
	}
	want := frame(e.after(op.Kind))
	got := make([]byte, len(want))
	r.get(got, t.at(0))
	require.Equal(r, want, got, "%v on %v, %d at once", op.Kind, op.Type, atOnce)
	if fetch {
		require.Equal(r, e.initial, old, "fetched by %v on %v", op.Kind, op.Type)
	}
}

func everyAtomic(r *rank) {
	t := r.expose(64, fabric.RegionConfig{Access: allRights})
	r.on(0, func() {
		require.NotZero(r, checkAtomics(r, t, r.info.Atomics, 6), "the provider has the capability, and reports no atomic")
	})
}

func deviceAtomics(r *rank) {
	config := fabric.RegionConfig{Access: readWrite | fabric.RemoteDeviceAtomic}
	if !r.info.Caps.Has(fabric.DeviceAtomics) {
		require.Zero(r, r.info.DeviceAtomics)
		require.ErrorIs(r, errorOf(r.ep.Register(r.mapped(64), config)), fabric.ErrNotSupported)
		return
	}
	t := r.expose(64, config)
	r.on(0, func() {
		// They work over the device alone, which a provider with several paths may not pick.
		if r.get(make([]byte, 8), t.at(0)); r.link(t.peer).Path != r.info.Provider {
			r.atomic(make([]byte, 8), t.atomic(fabric.AtomicAdd, fabric.Uint64))
			if r.take(fabric.OpAtomic, 0).Err != nil {
				return
			}
		}
		require.NotZero(r, checkAtomics(r, t, r.info.DeviceAtomics, 1))
	})
}

func atomicReads(r *rank) {
	// As floats, these hold NaNs and -0, which arithmetic would not leave alone.
	words := fabric.Bytes([]uint64{0x7FF0000000000001, 1 << 63, 0x7F800001FFC00002, 0x0102030405060708})
	t := r.expose(len(words), fabric.RegionConfig{Access: allRights})
	plain := r.expose(8, fabric.RegionConfig{Access: fabric.RemoteWrite})
	r.on(0, func() {
		r.put(words, t.at(0))
		var op fabric.AtomicOp
		for of := fabric.Int32; of <= fabric.Float64; of++ {
			if !r.info.Atomics.Has(fabric.AtomicRead, of) {
				continue
			}
			op = t.atomic(fabric.AtomicRead, of)
			for _, want := range [][]byte{words, words[len(words)-of.Size():]} {
				op.Offset, op.Result = uint64(len(words)-len(want)), marked(len(want))
				r.atomic(nil, op)
				r.ok(fabric.OpAtomic, 0)
				require.Equal(r, want, op.Result, "fetched as %v", of)
			}
		}
		if op.Kind == 0 {
			r.skip("the provider reports no atomic read")
		}
		withResult := func(result []byte) fabric.AtomicOp {
			changed := op
			changed.Result = result
			return changed
		}
		r.allFail(fabric.ErrInvalid, map[string]error{
			"an operand":      r.ep.Atomic(op.Result, op),
			"no result":       r.ep.Atomic(nil, withResult(nil)),
			"half an element": r.ep.Atomic(nil, withResult(op.Result[:2])),
			"a long result":   r.ep.Atomic(nil, withResult(make([]byte, r.info.Limits.AtomicSize+8))),
		})
		op.Region, op.Offset = plain.handle, 0
		r.atomic(nil, op)
		r.fails(fabric.OpAtomic, 0, fabric.ErrNoRight)
	})
	r.on(1, func() { require.Equal(r, words, t.memory) })
}

const orderedAtomics = 32

func atomicsInOrder(r *rank) {
	longest := min(r.info.Limits.AtomicSize, kib) / 8
	t := r.exposeMemory(r.mapped(8*longest), fabric.RegionConfig{Access: allRights})
	r.on(0, func() {
		// Each swaps its number into the last word, and so must fetch the number before.
		fetched := make([][]uint64, r.count(orderedAtomics, orderedAtomics))
		for i := range fetched {
			length := []int{longest, 1, 1}[i%3]
			fetched[i] = make([]uint64, length)
			op := t.atomic(fabric.AtomicSwap, fabric.Uint64)
			op.Offset, op.Result, op.Flags = uint64(8*(longest-length)), fabric.Bytes(fetched[i]), fabric.Ordered
			r.supported("Ordered", r.ep.Atomic(fabric.Bytes(slices.Repeat([]uint64{uint64(i + 1)}, length)), op))
		}
		for range fetched {
			r.ok(fabric.OpAtomic, 0)
		}
		for i, old := range fetched {
			require.EqualValues(r, i, old[len(old)-1], "fetched by swap %d", i+1)
		}
		require.ErrorIs(r, r.ep.Write(nil, t.flagged(0, fabric.Ordered)), fabric.ErrInvalid, "Ordered on a write")
	})
}

func longestAtomic(r *rank) {
	size := r.info.Limits.AtomicSize &^ 7
	t := r.expose(size, fabric.RegionConfig{Access: allRights})
	r.on(0, func() {
		op := t.atomic(fabric.AtomicCompareSwap, fabric.Uint64)
		op.Compare, op.Result = marked(size), make([]byte, size)
		r.atomic(pattern(1, size), op)
		r.ok(fabric.OpAtomic, 0)
		r.untouched(op.Result)
	})
	r.on(1, func() { r.holds(t.memory, 1) })
}

// exposeWords has rank 1 register two words that are zero.
func (r *rank) exposeWords() (target, *atomic.Uint64) {
	memory := r.mapped(16)
	return r.exposeMemory(memory, fabric.RegionConfig{Access: allRights}), (*atomic.Uint64)(unsafe.Pointer(&memory[0]))
}

// addOnes adds 1 to a word count times, with many pending at once, and returns
// what that fetched.
func (n *node) addOnes(t target, count int) []uint64 {
	const window = 128
	fetched, one := make([]uint64, count), fabric.Bytes([]uint64{1})
	op := t.atomic(fabric.AtomicAdd, fabric.Uint64)
	for i := range count + window {
		if i >= window {
			n.ok(fabric.OpAtomic, 0)
		}
		if i < count {
			op.Result = fabric.Bytes(fetched[i : i+1])
			n.atomic(one, op)
		}
	}
	return fetched
}

func fetchAndAdd(r *rank) {
	count := r.count(10000, 10000)
	if r.minimum && !r.job.Full {
		count = r.count(1000, 0)
	}
	t, word := r.exposeWords()
	if r.id != 1 {
		tell(r, 1, r.addOnes(t, count))
		return
	}
	var all []uint64
	for _, id := range []int{0, 2, 3, 4} {
		all = append(all, hear[[]uint64](r, id)...)
	}
	slices.Sort(all)
	for i, v := range all {
		if v != uint64(i) {
			require.Failf(r, "an update was lost or repeated", "value %d of those fetched is %d", i, v)
		}
	}
	require.EqualValues(r, 4*count, word.Load())
}

func casLock(r *rank) {
	rounds := r.count(25, 2000)
	t, _ := r.exposeWords()
	me := uint64(r.id + 1)
	swap := func(from, to uint64) bool {
		op, old := t.atomic(fabric.AtomicCompareSwap, fabric.Uint64), []uint64{0}
		op.Compare, op.Result = fabric.Bytes([]uint64{from}), fabric.Bytes(old)
		r.atomic(fabric.Bytes([]uint64{to}), op)
		r.ok(fabric.OpAtomic, 0)
		return old[0] == from
	}
	for range rounds { // rank 1 takes part, through a link to itself
		for !swap(0, me) {
			require.NoError(r, r.ctx.Err())
			yield()
		}
		value := []uint64{0}
		r.get(fabric.Bytes(value), t.at(8))
		value[0]++
		r.put(fabric.Bytes(value), t.at(8))
		require.True(r, swap(me, 0), "another rank took the lock")
	}
	r.meet()
	r.on(1, func() { require.EqualValues(r, r.size*rounds, binary.LittleEndian.Uint64(t.memory[8:])) })
}

func atomicWithCPU(r *rank) {
	count := uint64(r.count(2000, 200000))
	t, word := r.exposeWords()
	r.both(func() { r.addOnes(t, int(count)) }, func() {
		// This rank counts in the upper half, and so sees when the other is done.
		var own uint64
		for ; uint32(word.Add(1<<32)) < uint32(count); own++ {
			if own%4096 == 0 {
				require.NoError(r, r.ctx.Err(), "remote updates were lost")
				yield()
			}
		}
		require.Equal(r, (own+1)<<32|count, word.Load())
	})
}
