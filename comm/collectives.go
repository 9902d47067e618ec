package comm

import (
	"cmp"
	"context"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/internal/element"
)

// Number is Go's numeric types, on which the built-in operations work.
type Number = coll.Number

// Located is a number and where it was found. [Min] and [Max] give both. See [coll.Located].
type Located[T cmp.Ordered] = coll.Located[T]

// An Op combines elements in a reduction. See [coll.Op].
type Op = coll.Op

// The built-in operations. See [coll.Sum].
var (
	Sum  = coll.Sum
	Prod = coll.Prod
	Min  = coll.Min
	Max  = coll.Max
	And  = coll.And
	Or   = coll.Or
	Xor  = coll.Xor
)

// Func returns the operation that combines two elements with f. See [coll.Func].
func Func[T any](f func(a, b T) T) Op { return coll.Func(f) }

func sizeOf[T any](buf []T) int { return len(element.Bytes(buf)) }

// finish follows a blocking collective.
func (c *Comm) finish(v *visit, bytes int, err error) error {
	v.end(bytes)
	return c.reported(err)
}

// Barrier returns when every rank has entered it. See [coll.Barrier].
func Barrier(ctx context.Context, c *Comm) error {
	return c.finish(c.begin("Barrier"), 0, coll.Barrier(ctx, c.group))
}

// AllreduceValue is [Allreduce] of one element.
func AllreduceValue[T any](ctx context.Context, c *Comm, v T, op Op) (T, error) {
	visit := c.begin("AllreduceValue")
	result, err := coll.AllreduceValue(ctx, c.group, v, op)
	return result, c.finish(visit, sizeOf([]T{v}), err)
}

// Broadcast copies the root's buf to every other rank's.
// See [coll.Broadcast].
func Broadcast[T any](ctx context.Context, c *Comm, buf []T, root int) error {
	return c.finish(c.begin("Broadcast"), sizeOf(buf), coll.Broadcast(ctx, c.group, buf, root))
}

// Reduce combines the ranks' src into the root's dst.
// See [coll.Reduce].
func Reduce[T any](ctx context.Context, c *Comm, dst, src []T, op Op, root int) error {
	return c.finish(c.begin("Reduce"), sizeOf(src), coll.Reduce(ctx, c.group, dst, src, op, root))
}

// Allreduce combines the ranks' src into every dst, which may be src.
// See [coll.Allreduce].
func Allreduce[T any](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.finish(c.begin("Allreduce"), sizeOf(src), coll.Allreduce(ctx, c.group, dst, src, op))
}

// ReduceScatter combines the ranks' src, and deals the result out to their dst.
// See [coll.ReduceScatter].
func ReduceScatter[T any](ctx context.Context, c *Comm, dst, src []T, counts []int, op Op) error {
	return c.finish(c.begin("ReduceScatter"), sizeOf(src), coll.ReduceScatter(ctx, c.group, dst, src, counts, op))
}

// Scan combines the src of the ranks up to the caller's own into dst.
// See [coll.Scan].
func Scan[T any](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.finish(c.begin("Scan"), sizeOf(src), coll.Scan(ctx, c.group, dst, src, op))
}

// Exscan combines the src of the ranks below the caller's own into dst.
// See [coll.Exscan].
func Exscan[T any](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.finish(c.begin("Exscan"), sizeOf(src), coll.Exscan(ctx, c.group, dst, src, op))
}

// Allgather puts the ranks' src end to end in every dst.
// See [coll.Allgather].
func Allgather[T any](ctx context.Context, c *Comm, dst, src []T) error {
	return c.finish(c.begin("Allgather"), sizeOf(src), coll.Allgather(ctx, c.group, dst, src))
}

// Allgatherv is Allgather with a count for each rank.
// See [coll.Allgatherv].
func Allgatherv[T any](ctx context.Context, c *Comm, dst, src []T, counts, offsets []int) error {
	return c.finish(c.begin("Allgatherv"), sizeOf(src), coll.Allgatherv(ctx, c.group, dst, src, counts, offsets))
}

// Gather puts the ranks' src end to end in the root's dst.
// See [coll.Gather].
func Gather[T any](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.finish(c.begin("Gather"), sizeOf(src), coll.Gather(ctx, c.group, dst, src, root))
}

// Gatherv is Gather with a count for each rank.
// See [coll.Gatherv].
func Gatherv[T any](ctx context.Context, c *Comm, dst, src []T, counts, offsets []int, root int) error {
	return c.finish(c.begin("Gatherv"), sizeOf(src), coll.Gatherv(ctx, c.group, dst, src, counts, offsets, root))
}

// Scatter deals the root's src out to the ranks' dst.
// See [coll.Scatter].
func Scatter[T any](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.finish(c.begin("Scatter"), sizeOf(dst), coll.Scatter(ctx, c.group, dst, src, root))
}

// Scatterv is Scatter with a count for each rank.
// See [coll.Scatterv].
func Scatterv[T any](ctx context.Context, c *Comm, dst, src []T, counts, offsets []int, root int) error {
	return c.finish(c.begin("Scatterv"), sizeOf(dst), coll.Scatterv(ctx, c.group, dst, src, counts, offsets, root))
}

// Alltoall sends block i of src to rank i, and puts that rank's in block i of dst.
// See [coll.Alltoall].
func Alltoall[T any](ctx context.Context, c *Comm, dst, src []T) error {
	return c.finish(c.begin("Alltoall"), sizeOf(src), coll.Alltoall(ctx, c.group, dst, src))
}

// Alltoallv is Alltoall with a count for each pair of ranks.
// See [coll.Alltoallv].
func Alltoallv[T any](ctx context.Context, c *Comm, dst, src []T, dstCounts, dstOffsets, srcCounts, srcOffsets []int) error {
	return c.finish(c.begin("Alltoallv"), sizeOf(src), coll.Alltoallv(ctx, c.group, dst, src, dstCounts, dstOffsets, srcCounts, srcOffsets))
}

// StartBarrier is [Barrier] without blocking.
func StartBarrier(c *Comm) (Request, error) {
	return c.startCollective("StartBarrier", 0, func() error { return coll.StartBarrier(c.group, 0) })
}

// StartBroadcast is [Broadcast] without blocking.
func StartBroadcast[T any](c *Comm, buf []T, root int) (Request, error) {
	return c.startCollective("StartBroadcast", sizeOf(buf), func() error {
		return coll.StartBroadcast(c.group, buf, root, 0)
	})
}

// StartReduce is [Reduce] without blocking.
func StartReduce[T any](c *Comm, dst, src []T, op Op, root int) (Request, error) {
	return c.startCollective("StartReduce", sizeOf(src), func() error {
		return coll.StartReduce(c.group, dst, src, op, root, 0)
	})
}

// StartAllreduce is [Allreduce] without blocking.
func StartAllreduce[T any](c *Comm, dst, src []T, op Op) (Request, error) {
	return c.startCollective("StartAllreduce", sizeOf(src), func() error {
		return coll.StartAllreduce(c.group, dst, src, op, 0)
	})
}

// StartReduceScatter is [ReduceScatter] without blocking.
func StartReduceScatter[T any](c *Comm, dst, src []T, counts []int, op Op) (Request, error) {
	return c.startCollective("StartReduceScatter", sizeOf(src), func() error {
		return coll.StartReduceScatter(c.group, dst, src, counts, op, 0)
	})
}

// StartScan is [Scan] without blocking.
func StartScan[T any](c *Comm, dst, src []T, op Op) (Request, error) {
	return c.startCollective("StartScan", sizeOf(src), func() error {
		return coll.StartScan(c.group, dst, src, op, 0)
	})
}

// StartExscan is [Exscan] without blocking.
func StartExscan[T any](c *Comm, dst, src []T, op Op) (Request, error) {
	return c.startCollective("StartExscan", sizeOf(src), func() error {
		return coll.StartExscan(c.group, dst, src, op, 0)
	})
}

// StartAllgather is [Allgather] without blocking.
func StartAllgather[T any](c *Comm, dst, src []T) (Request, error) {
	return c.startCollective("StartAllgather", sizeOf(src), func() error {
		return coll.StartAllgather(c.group, dst, src, 0)
	})
}

// StartAllgatherv is [Allgatherv] without blocking.
func StartAllgatherv[T any](c *Comm, dst, src []T, counts, offsets []int) (Request, error) {
	return c.startCollective("StartAllgatherv", sizeOf(src), func() error {
		return coll.StartAllgatherv(c.group, dst, src, counts, offsets, 0)
	})
}

// StartGather is [Gather] without blocking.
func StartGather[T any](c *Comm, dst, src []T, root int) (Request, error) {
	return c.startCollective("StartGather", sizeOf(src), func() error {
		return coll.StartGather(c.group, dst, src, root, 0)
	})
}

// StartGatherv is [Gatherv] without blocking.
func StartGatherv[T any](c *Comm, dst, src []T, counts, offsets []int, root int) (Request, error) {
	return c.startCollective("StartGatherv", sizeOf(src), func() error {
		return coll.StartGatherv(c.group, dst, src, counts, offsets, root, 0)
	})
}

// StartScatter is [Scatter] without blocking.
func StartScatter[T any](c *Comm, dst, src []T, root int) (Request, error) {
	return c.startCollective("StartScatter", sizeOf(dst), func() error {
		return coll.StartScatter(c.group, dst, src, root, 0)
	})
}

// StartScatterv is [Scatterv] without blocking.
func StartScatterv[T any](c *Comm, dst, src []T, counts, offsets []int, root int) (Request, error) {
	return c.startCollective("StartScatterv", sizeOf(dst), func() error {
		return coll.StartScatterv(c.group, dst, src, counts, offsets, root, 0)
	})
}

// StartAlltoall is [Alltoall] without blocking.
func StartAlltoall[T any](c *Comm, dst, src []T) (Request, error) {
	return c.startCollective("StartAlltoall", sizeOf(src), func() error {
		return coll.StartAlltoall(c.group, dst, src, 0)
	})
}

// StartAlltoallv is [Alltoallv] without blocking.
func StartAlltoallv[T any](c *Comm, dst, src []T, dstCounts, dstOffsets, srcCounts, srcOffsets []int) (Request, error) {
	return c.startCollective("StartAlltoallv", sizeOf(src), func() error {
		return coll.StartAlltoallv(c.group, dst, src, dstCounts, dstOffsets, srcCounts, srcOffsets, 0)
	})
}
