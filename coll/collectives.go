package coll

import (
	"context"
	"unsafe" // measures a value

	"github.com/weft-fabric/weft/internal/element"
)

// Each T below is any, since a constraint cannot exclude pointers.

// Barrier returns when every member has entered it.
//
// Like each blocking collective, it drives the endpoint's progress while it
// waits. If ctx ends first, it revokes the group.
func Barrier(ctx context.Context, g *Group) error {
	return g.run(ctx, set[byte](&call{kind: barrier}, nil, nil))
}

// Broadcast copies the root's buf to every other member's.
func Broadcast[T any](ctx context.Context, g *Group, buf []T, root int) error {
	return g.run(ctx, set(&call{kind: broadcast, root: root}, buf, nil))
}

// Reduce combines the members' src, element by element, into the root's dst,
// which has the same length. Other members' dst is ignored. In place, dst is
// src. The result has the same bits as that of [Allreduce].
func Reduce[T any](ctx context.Context, g *Group, dst, src []T, op Op, root int) error {
	return g.run(ctx, set(&call{kind: reduce, op: op, root: root}, dst, src))
}

// Allreduce combines the members' src, element by element, into every member's
// dst, which has the same length. In place, dst is src.
//
// The result depends only on the inputs and the size of the group, and under [Config.HostOrder]
// on the hosts. So all members get the same bits, on every run, also from floating-point numbers.
func Allreduce[T any](ctx context.Context, g *Group, dst, src []T, op Op) error {
	return g.run(ctx, set(&call{kind: allreduce, op: op}, dst, src))
}

// AllreduceValue is [Allreduce] for one element. It allocates nothing.
func AllreduceValue[T any](ctx context.Context, g *Group, v T, op Op) (T, error) {
	// The group keeps its buffers, so v would move to the heap. A copy travels in its place.
	c := set[T](&call{kind: allreduce, op: op}, nil, nil)
	box := g.takeBox(int(unsafe.Sizeof(v)))
	defer g.returnBox(box)
	copy(box, element.Bytes([]T{v}))
	c.dst, c.src, c.dstLen, c.srcLen = box, box, 1, 1
	var result [1]T
	err := g.run(ctx, c)
	if err == nil {
		copy(element.Bytes(result[:]), box)
	}
	return result[0], err
}

// ReduceScatter is [Allreduce], with the same bits, after which rank i keeps only block i of
// the result. The blocks lie end to end in src, with counts[i] elements each, or with nil
// counts the same number. Members give the same counts. dst is as long as the caller's block.
// In place, dst is that block of src, or the start of src.
func ReduceScatter[T any](ctx context.Context, g *Group, dst, src []T, counts []int, op Op) error {
	return g.run(ctx, set(&call{kind: reduceScatter, op: op, srcAt: layout{counts: counts}}, dst, src))
}

// Scan combines the src of ranks 0 to i, element by element, into the dst of rank i, which has
// the same length. The order of combining depends only on i. In place, dst is src.
func Scan[T any](ctx context.Context, g *Group, dst, src []T, op Op) error {
	return g.run(ctx, set(&call{kind: scan, op: op}, dst, src))
}

// Exscan is [Scan] over ranks 0 to i-1. Rank 0's dst is ignored, and so left alone.
func Exscan[T any](ctx context.Context, g *Group, dst, src []T, op Op) error {
	return g.run(ctx, set(&call{kind: exscan, op: op}, dst, src))
}

// Allgather puts the members' src end to end, by rank, in every member's dst,
// which is g.Size() times as long. In place, src is the caller's block of dst.
func Allgather[T any](ctx context.Context, g *Group, dst, src []T) error {
	return g.run(ctx, set(&call{kind: allgather}, dst, src))
}

// Allgatherv is [Allgather] for blocks of different lengths: rank i gives
// counts[i] elements, which go to dst[offsets[i]:]. The rest of dst is left
// alone. With nil offsets, the blocks lie end to end and must fill dst.
// Members give the same counts, and may give different offsets.
func Allgatherv[T any](ctx context.Context, g *Group, dst, src []T, counts, offsets []int) error {
	return g.run(ctx, set(&call{kind: allgatherv, dstAt: layout{counts, offsets}}, dst, src))
}

// Gather is [Allgather] to the root alone. Other members' dst is ignored.
func Gather[T any](ctx context.Context, g *Group, dst, src []T, root int) error {
	return g.run(ctx, set(&call{kind: gather, root: root}, dst, src))
}

// Gatherv is [Allgatherv] to the root alone. Other members' dst, counts and offsets are ignored.
// A src that is not as long as the root expects gives [ErrMismatch].
func Gatherv[T any](ctx context.Context, g *Group, dst, src []T, counts, offsets []int, root int) error {
	return g.run(ctx, set(&call{kind: gatherv, root: root, dstAt: layout{counts, offsets}}, dst, src))
}

// Scatter cuts the root's src into g.Size() blocks as long as dst, and puts
// block i in the dst of rank i. Other members' src is ignored. In place, the
// root's dst is its own block of src.
func Scatter[T any](ctx context.Context, g *Group, dst, src []T, root int) error {
	return g.run(ctx, set(&call{kind: scatter, root: root}, dst, src))
}

// Scatterv is [Scatter] for blocks of different lengths: rank i gets counts[i] elements from
// src[offsets[i]:]. Blocks may overlap. With nil offsets, they lie end to end and must fill src.
// Other members' src, counts and offsets are ignored. A dst that is not as long as its block
// gives [ErrMismatch].
func Scatterv[T any](ctx context.Context, g *Group, dst, src []T, counts, offsets []int, root int) error {
	return g.run(ctx, set(&call{kind: scatterv, root: root, srcAt: layout{counts, offsets}}, dst, src))
}

// Alltoall cuts dst and src, which have the same length, into g.Size() blocks.
// Block j of rank i's src becomes block i of rank j's dst. In place, dst is src.
func Alltoall[T any](ctx context.Context, g *Group, dst, src []T) error {
	return g.run(ctx, set(&call{kind: alltoall}, dst, src))
}

// Alltoallv is [Alltoall] for blocks of different lengths. It cuts dst as [Gatherv] does, and src
// as [Scatterv] does. Unless srcCounts[j] on rank i is dstCounts[i] on rank j, it gives
// [ErrMismatch]. In place, dst and src start at the same element, and may be cut differently.
func Alltoallv[T any](ctx context.Context, g *Group, dst, src []T, dstCounts, dstOffsets, srcCounts, srcOffsets []int) error {
	return g.run(ctx, set(&call{kind: alltoallv, dstAt: layout{dstCounts, dstOffsets}, srcAt: layout{srcCounts, srcOffsets}}, dst, src))
}

// StartBarrier is [Barrier] without blocking.
//
// Like each Start function, it either returns an error, or ends in exactly one
// completion: an OpCollective with this context, queued on [Config.Events].
// It does not keep counts or offsets. Members may mix the two forms in one collective.
func StartBarrier(g *Group, context uint64) error {
	return g.start(set[byte](&call{kind: barrier}, nil, nil), context)
}

// StartBroadcast is [Broadcast] without blocking. See [StartBarrier].
func StartBroadcast[T any](g *Group, buf []T, root int, context uint64) error {
	return g.start(set(&call{kind: broadcast, root: root}, buf, nil), context)
}

// StartReduce is [Reduce] without blocking. See [StartBarrier].
func StartReduce[T any](g *Group, dst, src []T, op Op, root int, context uint64) error {
	return g.start(set(&call{kind: reduce, op: op, root: root}, dst, src), context)
}

// StartAllreduce is [Allreduce] without blocking. See [StartBarrier].
func StartAllreduce[T any](g *Group, dst, src []T, op Op, context uint64) error {
	return g.start(set(&call{kind: allreduce, op: op}, dst, src), context)
}

// StartAllgather is [Allgather] without blocking. See [StartBarrier].
func StartAllgather[T any](g *Group, dst, src []T, context uint64) error {
	return g.start(set(&call{kind: allgather}, dst, src), context)
}

// StartAllgatherv is [Allgatherv] without blocking. See [StartBarrier].
func StartAllgatherv[T any](g *Group, dst, src []T, counts, offsets []int, context uint64) error {
	return g.start(set(&call{kind: allgatherv, dstAt: layout{counts, offsets}}, dst, src), context)
}

// StartGather is [Gather] without blocking. See [StartBarrier].
func StartGather[T any](g *Group, dst, src []T, root int, context uint64) error {
	return g.start(set(&call{kind: gather, root: root}, dst, src), context)
}

// StartScatter is [Scatter] without blocking. See [StartBarrier].
func StartScatter[T any](g *Group, dst, src []T, root int, context uint64) error {
	return g.start(set(&call{kind: scatter, root: root}, dst, src), context)
}

// StartAlltoall is [Alltoall] without blocking. See [StartBarrier].
func StartAlltoall[T any](g *Group, dst, src []T, context uint64) error {
	return g.start(set(&call{kind: alltoall}, dst, src), context)
}

// StartGatherv is [Gatherv] without blocking. See [StartBarrier].
func StartGatherv[T any](g *Group, dst, src []T, counts, offsets []int, root int, context uint64) error {
	return g.start(set(&call{kind: gatherv, root: root, dstAt: layout{counts, offsets}}, dst, src), context)
}

// StartScatterv is [Scatterv] without blocking. See [StartBarrier].
func StartScatterv[T any](g *Group, dst, src []T, counts, offsets []int, root int, context uint64) error {
	return g.start(set(&call{kind: scatterv, root: root, srcAt: layout{counts, offsets}}, dst, src), context)
}

// StartAlltoallv is [Alltoallv] without blocking. See [StartBarrier].
func StartAlltoallv[T any](g *Group, dst, src []T, dstCounts, dstOffsets, srcCounts, srcOffsets []int, context uint64) error {
	return g.start(set(&call{kind: alltoallv, dstAt: layout{dstCounts, dstOffsets}, srcAt: layout{srcCounts, srcOffsets}}, dst, src), context)
}

// StartReduceScatter is [ReduceScatter] without blocking. See [StartBarrier].
func StartReduceScatter[T any](g *Group, dst, src []T, counts []int, op Op, context uint64) error {
	return g.start(set(&call{kind: reduceScatter, op: op, srcAt: layout{counts: counts}}, dst, src), context)
}

// StartScan is [Scan] without blocking. See [StartBarrier].
func StartScan[T any](g *Group, dst, src []T, op Op, context uint64) error {
	return g.start(set(&call{kind: scan, op: op}, dst, src), context)
}

// StartExscan is [Exscan] without blocking. See [StartBarrier].
func StartExscan[T any](g *Group, dst, src []T, op Op, context uint64) error {
	return g.start(set(&call{kind: exscan, op: op}, dst, src), context)
}
