package comm

import (
	"context"

	"github.com/weft-fabric/weft/coll"
)

// Number is the element types of messages and collectives.
type Number = coll.Number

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
func Func[T Number](f func(a, b T) T) Op { return coll.Func(f) }

// Barrier returns when every rank has entered it. See [coll.Barrier].
func Barrier(ctx context.Context, c *Comm) error { return c.reported(coll.Barrier(ctx, c.group)) }

// Broadcast copies the root's buf to every other rank's.
// See [coll.Broadcast].
func Broadcast[T Number](ctx context.Context, c *Comm, buf []T, root int) error {
	return c.reported(coll.Broadcast(ctx, c.group, buf, root))
}

// Reduce combines the ranks' src into the root's dst.
// See [coll.Reduce].
func Reduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op, root int) error {
	return c.reported(coll.Reduce(ctx, c.group, dst, src, op, root))
}

// Allreduce combines the ranks' src into every dst, which may be src.
// See [coll.Allreduce].
func Allreduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.reported(coll.Allreduce(ctx, c.group, dst, src, op))
}

// Allgather puts the ranks' src end to end in every dst.
// See [coll.Allgather].
func Allgather[T Number](ctx context.Context, c *Comm, dst, src []T) error {
	return c.reported(coll.Allgather(ctx, c.group, dst, src))
}

// Allgatherv is Allgather with a count for each rank.
// See [coll.Allgatherv].
func Allgatherv[T Number](ctx context.Context, c *Comm, dst, src []T, counts, offsets []int) error {
	return c.reported(coll.Allgatherv(ctx, c.group, dst, src, counts, offsets))
}

// Gather puts the ranks' src end to end in the root's dst.
// See [coll.Gather].
func Gather[T Number](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.reported(coll.Gather(ctx, c.group, dst, src, root))
}

// Scatter deals the root's src out to the ranks' dst.
// See [coll.Scatter].
func Scatter[T Number](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.reported(coll.Scatter(ctx, c.group, dst, src, root))
}

// Alltoall sends block i of src to rank i, and puts that rank's in block i of dst.
// See [coll.Alltoall].
func Alltoall[T Number](ctx context.Context, c *Comm, dst, src []T) error {
	return c.reported(coll.Alltoall(ctx, c.group, dst, src))
}

// StartBarrier is [Barrier] without blocking.
func StartBarrier(c *Comm) (Request, error) {
	return c.startCollective(func() error { return coll.StartBarrier(c.group, 0) })
}

// StartBroadcast is [Broadcast] without blocking.
func StartBroadcast[T Number](c *Comm, buf []T, root int) (Request, error) {
	return c.startCollective(func() error { return coll.StartBroadcast(c.group, buf, root, 0) })
}

// StartReduce is [Reduce] without blocking.
func StartReduce[T Number](c *Comm, dst, src []T, op Op, root int) (Request, error) {
	return c.startCollective(func() error { return coll.StartReduce(c.group, dst, src, op, root, 0) })
}

// StartAllreduce is [Allreduce] without blocking.
func StartAllreduce[T Number](c *Comm, dst, src []T, op Op) (Request, error) {
	return c.startCollective(func() error { return coll.StartAllreduce(c.group, dst, src, op, 0) })
}

// StartAllgather is [Allgather] without blocking.
func StartAllgather[T Number](c *Comm, dst, src []T) (Request, error) {
	return c.startCollective(func() error { return coll.StartAllgather(c.group, dst, src, 0) })
}

// StartAllgatherv is [Allgatherv] without blocking.
func StartAllgatherv[T Number](c *Comm, dst, src []T, counts, offsets []int) (Request, error) {
	return c.startCollective(func() error { return coll.StartAllgatherv(c.group, dst, src, counts, offsets, 0) })
}

// StartGather is [Gather] without blocking.
func StartGather[T Number](c *Comm, dst, src []T, root int) (Request, error) {
	return c.startCollective(func() error { return coll.StartGather(c.group, dst, src, root, 0) })
}

// StartScatter is [Scatter] without blocking.
func StartScatter[T Number](c *Comm, dst, src []T, root int) (Request, error) {
	return c.startCollective(func() error { return coll.StartScatter(c.group, dst, src, root, 0) })
}

// StartAlltoall is [Alltoall] without blocking.
func StartAlltoall[T Number](c *Comm, dst, src []T) (Request, error) {
	return c.startCollective(func() error { return coll.StartAlltoall(c.group, dst, src, 0) })
}
