package main

import "github.com/weft-fabric/weft/fabric"

var accessChecks = []check{
	{"remote access", accessRegion, exposeRegion(registerOnEndpoint)},
	{"remote access to a domain", accessRegion, exposeRegion(registerOnDomain)},
	{"atomics", runAtomics, exposeWords(registerOnEndpoint)},
	{"atomics on a domain", runAtomics, exposeWords(registerOnDomain)},
}

const (
	allRights     = fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteAtomic
	offset        = 24
	regionContext = 9
)

type registerFunc func(*node, []byte, fabric.RegionConfig) (fabric.Region, error)

func registerOnEndpoint(n *node, memory []byte, config fabric.RegionConfig) (fabric.Region, error) {
	return n.ep.Register(memory, config)
}

func accessRegion(n *node) {
	op := fabric.RMAOp{Peer: n.peer, Offset: offset}
	n.hear(&op.Region)
	for _, size := range sizes {
		must(n.ep.Write(pattern(1, size), op))
		n.ok(fabric.OpWrite)
		buf := make([]byte, size)
		must(n.ep.Read(buf, op))
		holds(buf[:n.ok(fabric.OpRead).Len], 1, size)

		told := op
		told.Flags, told.Data = fabric.WithData, dataFor(size)
		must(n.ep.Write(pattern(size, size), told))
		n.ok(fabric.OpWrite)
		n.meet() // the target has looked
	}
	must(n.ep.Write(make([]byte, large+1), op))
	fails(n.next(fabric.OpWrite).Err, fabric.ErrOutOfRange)
	n.meet()
	n.meet() // the region is closed
	must(n.ep.Read(make([]byte, 8), op))
	fails(n.next(fabric.OpRead).Err, fabric.ErrBadKey)
}

func exposeRegion(register registerFunc) func(*node) {
	return func(n *node) {
		memory := make([]byte, offset+large)
		region := value(register(n, memory, fabric.RegionConfig{Access: allRights, Context: regionContext}))
		n.tell(region.Handle())
		for _, size := range sizes {
			c := n.ok(fabric.OpRemoteWrite)
			equal("the context and data", [2]uint64{c.Context, c.Data}, [2]uint64{regionContext, dataFor(size)})
			holds(memory[c.Offset:][:c.Len], size, size)
			n.meet()
		}
		n.meet()
		holds(memory[offset:], large, large)
		must(region.Close())
		n.meet()
	}
}

// Each step works on two words, and finds what the step before it left.
var atomicSteps = []struct {
	kind                   fabric.AtomicKind
	operand, compare, left []int64
}{
	{fabric.AtomicAdd, []int64{12, -3}, nil, []int64{12, -3}},
	{fabric.AtomicMin, []int64{-1, 5}, nil, []int64{-1, -3}},
	{fabric.AtomicMax, []int64{6, -9}, nil, []int64{6, -3}},
	{fabric.AtomicAnd, []int64{3, 7}, nil, []int64{2, 5}},
	{fabric.AtomicOr, []int64{10, 3}, nil, []int64{10, 7}},
	{fabric.AtomicXor, []int64{3, 1}, nil, []int64{9, 6}},
	{fabric.AtomicSwap, []int64{20, 30}, nil, []int64{20, 30}},
	{fabric.AtomicCompareSwap, []int64{-1, 2}, []int64{20, 31}, []int64{-1, 30}},
}

const swaps = 500

func runAtomics(n *node) {
	base := fabric.AtomicOp{Peer: n.peer, Type: fabric.Int64}
	n.hear(&base.Region)
	words := []int64{0, 0}
	for _, step := range atomicSteps {
		op, old := base, make([]int64, 2)
		op.Kind, op.Result = step.kind, fabric.Bytes(old)
		if step.compare != nil {
			op.Compare = fabric.Bytes(step.compare)
		}
		must(n.ep.Atomic(fabric.Bytes(step.operand), op))
		n.ok(fabric.OpAtomic)
		equal("what "+step.kind.String()+" fetched", [2]int64(old), [2]int64(words))
		words = step.left
	}
	for of := fabric.Int32; of <= fabric.Float64; of++ { // as a float, -1 is a NaN
		op := base
		op.Type, op.Result = of, make([]byte, 16)
		must(atomicRead(n, op))
		n.ok(fabric.OpAtomic)
		equal("what a read of "+of.String()+" fetched", [16]byte(op.Result), [16]byte(fabric.Bytes(words)))
	}

	// All are posted at once, and each must find what the one before it left.
	op, fetched := base, make([]int64, swaps)
	op.Kind, op.Flags = fabric.AtomicSwap, ordered|fabric.Quiet
	for i := range fetched {
		op.Result = fabric.Bytes(fetched[i : i+1])
		must(n.ep.Atomic(fabric.Bytes([]int64{int64(i)}), op))
	}
	must(n.ep.Flush(n.ctx, n.peer))
	for i, old := range fetched {
		equal("what an ordered swap fetched", old, int64(i-1))
	}
	n.meet()
}

func exposeWords(register registerFunc) func(*node) {
	return func(n *node) {
		words := make([]int64, 2)
		region := value(register(n, fabric.Bytes(words), fabric.RegionConfig{Access: allRights}))
		n.tell(region.Handle())
		n.meet()
		must(region.Close())
		equal("the region", [2]int64(words), [2]int64{swaps - 1, 30})
	}
}
