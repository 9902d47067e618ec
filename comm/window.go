package comm

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
	"github.com/weft-fabric/weft/internal/request"
)

// A Window is a slice on each rank of a communicator, which the others read and change with no
// call by its owner. Offsets count elements.
//
// An access that has ended has taken effect at its target. So what ranks did before a
// [Barrier] or a message is seen by everyone after it, the owner too. Accesses that are in
// flight together have no order, except one rank's accumulates to one target.
type Window[T any] struct {
	window
}

// A window is a Window without its element type.
type window struct {
	comm    *Comm
	elem    element.Type
	region  fabric.Region
	handles []fabric.Handle // by rank
	closed  atomic.Bool
}

// A posting is what each rank tells the others of its part of a window.
type posting struct {
	Elem   element.Type
	Len    uint8
	Handle [127]byte
}

// NewWindow makes a window of each rank's buf, which may have any length. It is a collective.
func NewWindow[T any](ctx context.Context, c *Comm, buf []T) (*Window[T], error) {
	defer c.begin("NewWindow").end(0)
	w := new(Window[T])
	elem, err := element.Of[T]()
	if err == nil {
		w.comm, w.elem = c, elem
		err = w.open(ctx, element.Bytes(buf))
	}
	if err != nil {
		return nil, failed("new window", c.failCollective(ctx, err))
	}
	return w, nil
}

func (w *window) open(ctx context.Context, buf []byte) (err error) {
	c, access := w.comm, fabric.RemoteRead|fabric.RemoteWrite
	if atomicType(w.elem) != 0 {
		access |= fabric.RemoteAtomic
	}
	if w.region, err = c.ep.Register(buf, fabric.RegionConfig{Access: access}); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			_ = w.region.Close() // the first error says more
		}
	}()
	handle, err := w.region.Handle().MarshalBinary()
	if err != nil {
		return err
	}
	own, all := []posting{{Elem: w.elem}}, make([]posting, c.Size())
	own[0].Len = uint8(copy(own[0].Handle[:], handle))
	if err := coll.Allgather(ctx, c.group, all, own); err != nil {
		return err
	}
	w.handles = make([]fabric.Handle, c.Size())
	for rank, p := range all {
		if p.Elem != w.elem {
			return fmt.Errorf("%w: the window of %s holds %v, and that of %s holds %v", ErrMismatch, c.name(rank), p.Elem, c.name(c.Rank()), w.elem)
		}
		if err := w.handles[rank].UnmarshalBinary(p.Handle[:min(int(p.Len), len(p.Handle))]); err != nil {
			return fmt.Errorf("the window of %s: %w", c.name(rank), err)
		}
	}
	return nil
}

// Len returns the number of elements in a rank's part, or 0 if there is no such rank.
func (w *Window[T]) Len(rank int) int {
	if w.comm.checkRank(rank) != nil {
		return 0
	}
	return w.elem.Count(int(w.handles[rank].Len()))
}

// Close waits until every rank has called it, and gives the caller its slice back, also on an
// error. Call it when the caller's own accesses have ended, and before the communicator is closed.
//
// It is a collective, so do not defer it: a rank that returns an error would wait here for the
// others. In a panic it revokes the communicator, and waits for nobody.
func (w *Window[T]) Close(ctx context.Context) error {
	if w.closed.Swap(true) {
		return nil
	}
	if place, ok := panicPlace(); ok {
		w.comm.Revoke(w.comm.job.notePanic(place))
	}
	err := Barrier(ctx, w.comm)
	if closing := w.region.Close(); !errors.Is(closing, fabric.ErrClosed) { // as it is after the world's Close
		err = errors.Join(err, closing)
	}
	return failed("close window", err)
}

// Put copies src to a rank's part, from an offset on. If it fails, it may have taken effect.
func (w *Window[T]) Put(ctx context.Context, src []T, rank, offset int) error {
	return w.do(ctx, "Put", access{op: fabric.OpWrite, buf: element.Bytes(src)}, rank, offset)
}

// Get fills dst from a rank's part, from an offset on.
func (w *Window[T]) Get(ctx context.Context, dst []T, rank, offset int) error {
	return w.do(ctx, "Get", access{op: fabric.OpRead, buf: element.Bytes(dst)}, rank, offset)
}

// Accumulate combines src into a rank's part, from an offset on, and each element atomically. If old
// is not nil, it is as long as src, and gets what the elements were.
//
// The elements are integers or floats of 32 or 64 bits, and op is [Sum], [Min], [Max], [And], [Or] or
// [Xor]. Min and Max ignore a NaN in src.
func (w *Window[T]) Accumulate(ctx context.Context, old, src []T, op Op, rank, offset int) error {
	return w.do(ctx, "Accumulate", accumulation(old, src, op), rank, offset)
}

// CompareAndSwap sets an element of a rank's part to value, if it has the bits of expected, and returns what it
// was. It takes the types that Accumulate does, and is atomic with it.
func (w *Window[T]) CompareAndSwap(ctx context.Context, expected, value T, rank, offset int) (old T, _ error) {
	v := []T{value, expected, old}
	err := w.do(ctx, "CompareAndSwap", access{
		op: fabric.OpAtomic, kind: fabric.AtomicCompareSwap, buf: element.Bytes(v[:1]), compare: element.Bytes(v[1:2]), old: element.Bytes(v[2:]),
	}, rank, offset)
	return v[2], err
}

// StartPut is [Window.Put] without blocking.
func (w *Window[T]) StartPut(src []T, rank, offset int) (Request, error) {
	return w.start("StartPut", access{op: fabric.OpWrite, buf: element.Bytes(src)}, rank, offset)
}

// StartGet is [Window.Get] without blocking.
func (w *Window[T]) StartGet(dst []T, rank, offset int) (Request, error) {
	return w.start("StartGet", access{op: fabric.OpRead, buf: element.Bytes(dst)}, rank, offset)
}

// StartAccumulate is [Window.Accumulate] without blocking.
func (w *Window[T]) StartAccumulate(old, src []T, op Op, rank, offset int) (Request, error) {
	return w.start("StartAccumulate", accumulation(old, src, op), rank, offset)
}

// An access is the arguments of one, apart from its place.
type access struct {
	op           fabric.Op
	kind         fabric.AtomicKind // or 0 for an Op that has none
	buf          []byte
	old, compare []byte
}

var atomicKinds = map[string]fabric.AtomicKind{
	Sum.String(): fabric.AtomicAdd, Min.String(): fabric.AtomicMin, Max.String(): fabric.AtomicMax,
	And.String(): fabric.AtomicAnd, Or.String(): fabric.AtomicOr, Xor.String(): fabric.AtomicXor,
}

func accumulation[T any](old, src []T, op Op) access {
	return access{op: fabric.OpAtomic, kind: atomicKinds[op.String()], buf: element.Bytes(src), old: element.Bytes(old)}
}

// atomicType returns 0 for elements that have no atomics.
func atomicType(e element.Type) fabric.DataType {
	var types [2]fabric.DataType
	switch k := e.Kind(); {
	case k >= reflect.Int && k <= reflect.Int64:
		types = [...]fabric.DataType{fabric.Int32, fabric.Int64}
	case k >= reflect.Uint && k <= reflect.Uintptr:
		types = [...]fabric.DataType{fabric.Uint32, fabric.Uint64}
	case k == reflect.Float32 || k == reflect.Float64:
		types = [...]fabric.DataType{fabric.Float32, fabric.Float64}
	}
	if e.Size() != 4 && e.Size() != 8 {
		return 0
	}
	return types[e.Size()/8]
}

func (w *window) do(ctx context.Context, name string, a access, rank, offset int) error {
	v := w.comm.begin(name)
	t, err := w.transferFor(&a, rank, offset)
	if t == nil {
		v.end(0)
		return err
	}
	_, err = w.comm.complete(ctx, v, t, w.post(t, &a))
	return err
}

func (w *window) start(name string, a access, rank, offset int) (Request, error) {
	defer w.comm.begin(name).end(len(a.buf))
	t, err := w.transferFor(&a, rank, offset)
	if err != nil {
		return Request{}, err
	} else if t == nil {
		return Request{use: withNobody}, nil
	}
	return w.comm.started(t, w.post(t, &a)), nil
}

func (w *window) transferFor(a *access, rank, offset int) (*transfer, error) {
	t, err := w.comm.transferFor(message{a.op, w.elem, rank, 0})
	if t == nil {
		return nil, err
	}
	if err := w.check(a, rank, offset); err != nil {
		w.comm.recycle(t)
		return nil, refusal(a.op, err)
	}
	t.tag, t.size = offset, len(a.buf)
	return t, nil
}

func (w *window) check(a *access, rank, offset int) error {
	count, room, kind := w.elem.Count(len(a.buf)), w.elem.Count(int(w.handles[rank].Len())), atomicType(w.elem)
	bitwise := a.kind == fabric.AtomicAnd || a.kind == fabric.AtomicOr || a.kind == fabric.AtomicXor
	switch {
	case w.closed.Load():
		return fabric.ErrClosed
	case offset < 0 || offset > room-count:
		return invalid("%d elements at offset %d are outside the %d in the window of %s", count, offset, room, w.comm.name(rank))
	case a.op != fabric.OpAtomic:
	case kind == 0:
		return invalid("the window holds %v; want integers or floats of 32 or 64 bits", w.elem)
	case a.kind == 0 || bitwise && (kind == fabric.Float32 || kind == fabric.Float64):
		return invalid("that Op cannot be accumulated into %v; want Sum, Min, Max or, for integers, And, Or or Xor", w.elem)
	case a.old != nil && len(a.old) != len(a.buf):
		return invalid("old has %d elements; want nil, or %d as in src", w.elem.Count(len(a.old)), count)
	}
	return nil
}

// post hands an access to the channel. A long accumulate takes several posts.
func (w *window) post(t *transfer, a *access) error {
	c, p := w.comm, t.partner
	if !p.asked.Load() {
		c.ask(p)
	}
	op := fabric.RMAOp{Peer: p.peer, Region: w.handles[p.rank], Offset: uint64(t.tag * w.elem.Size()), Context: contextOf(p.rank), Request: t.request}
	err := c.whyGone(p)
	switch {
	case err != nil:
	case a.op == fabric.OpWrite:
		err = c.channel.Write(a.buf, op)
	case a.op == fabric.OpRead:
		err = c.channel.Read(a.buf, op)
	default:
		err = w.postAtomics(a, &op)
	}
	if err != nil {
		t.request.Cancel()
		_, _ = t.request.Wait(context.Background()) // for the posts before the one that failed
		return c.failure(t.message, err)
	}
	return nil
}

func (w *window) postAtomics(a *access, at *fabric.RMAOp) error {
	c := w.comm
	op := fabric.AtomicOp{
		Peer: at.Peer, Region: at.Region, Context: at.Context, Request: at.Request,
		Kind: a.kind, Type: atomicType(w.elem), Compare: a.compare, Flags: fabric.Ordered,
	}
	if request.Adapted(c.channel) {
		op.Flags = fabric.Fence
	}
	for from := 0; from < len(a.buf); from += c.job.atomicSize {
		to := min(from+c.job.atomicSize, len(a.buf))
		op.Offset = at.Offset + uint64(from)
		if a.old != nil {
			op.Result = a.old[from:to]
		}
		if err := c.channel.Atomic(a.buf[from:to], op); err != nil {
			return err
		}
	}
	return nil
}
