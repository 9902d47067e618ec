package comm

import (
	"context"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
)

// A Stride picks Count places in a buffer, which are Step elements apart. The first is the
// buffer's start. Several strides nest as loops do, the outermost first. In a grid whose rows have w elements,
//
//	grid[x:], Stride{h, w}                      is column x, and
//	grid[y*w+x:], Stride{3, w}, Stride{2, 1}    is 3 rows of 2 elements.
//
// The message holds the elements end to end, so the other side may use other strides, or none.
type Stride struct{ Count, Step int }

// maxKeptPacked is the size of the largest working buffer that an idle transfer keeps.
const maxKeptPacked = 8 << 20

// SendStrided is [Send] for the elements that the strides pick.
func SendStrided[T any](ctx context.Context, c *Comm, buf []T, to, tag int, strides ...Stride) error {
	elem, err := element.Of[T]()
	if err != nil {
		return refusal(fabric.OpSend, err)
	}
	_, err = c.exchange(ctx, "SendStrided", element.Bytes(buf), message{fabric.OpSend, elem, to, tag}, strides)
	return err
}

// RecvStrided is [Recv] into the elements that the strides pick.
func RecvStrided[T any](ctx context.Context, c *Comm, buf []T, from, tag int, strides ...Stride) (Status, error) {
	elem, err := element.Of[T]()
	if err != nil {
		return Status{}, refusal(fabric.OpRecv, err)
	}
	return c.exchange(ctx, "RecvStrided", element.Bytes(buf), message{fabric.OpRecv, elem, from, tag}, strides)
}

// StartSendStrided is [SendStrided] without blocking. It copies the elements, so buf may change at once.
func StartSendStrided[T any](c *Comm, buf []T, to, tag int, strides ...Stride) (Request, error) {
	return start(c, fabric.OpSend, buf, to, tag, strides)
}

// StartRecvStrided is [RecvStrided] without blocking. The elements are in place when the request
// has been waited for. It never touches the others.
func StartRecvStrided[T any](c *Comm, buf []T, from, tag int, strides ...Stride) (Request, error) {
	return start(c, fabric.OpRecv, buf, from, tag, strides)
}

// strided is the part of a transfer that only strides need.
type strided struct {
	packed  []byte // the elements end to end
	grid    []byte // where a receive's elements belong
	strides []Stride
}

// pack returns the buffer to post in place of buf. On an error it gives t back.
func (c *Comm) pack(t *transfer, buf []byte, strides []Stride) (*transfer, []byte, error) {
	if len(strides) == 0 || t.elem.Size() == 0 {
		return t, buf, nil
	}
	count, err := countPicked(strides, t.elem.Count(len(buf)))
	if err != nil {
		op := t.op
		c.recycle(t)
		return nil, nil, refusal(op, err)
	}
	size := count * t.elem.Size()
	if t.packed == nil || cap(t.packed) < size {
		t.packed = make([]byte, size)
	}
	t.packed = t.packed[:size]
	if t.op == fabric.OpSend {
		walk(buf, t.packed, strides, t.elem.Size(), true)
	} else {
		t.grid, t.strides = buf, append(t.strides[:0], strides...)
	}
	return t, t.packed, nil
}

// unpack puts what has arrived in its places.
func (t *transfer) unpack() { walk(t.grid, t.packed[:t.size], t.strides, t.elem.Size(), false) }

func (s *strided) release() {
	s.grid = nil
	if cap(s.packed) > maxKeptPacked {
		s.packed = nil
	}
}

// countPicked returns the number of elements that the strides pick from a buffer of that length.
func countPicked(strides []Stride, length int) (int, error) {
	empty := false
	for _, s := range strides {
		if s.Count < 0 || s.Step < 0 {
			return 0, invalid("the stride %+v has a negative number", s)
		}
		empty = empty || s.Count == 0
	}
	if empty {
		return 0, nil
	}
	count, left := 1, length-1 // beyond the last place so far
	for _, s := range strides {
		if left < 0 || s.Step > 0 && s.Count-1 > left/s.Step || s.Count > length/count {
			return 0, invalid("the stride %+v goes beyond the buffer's %d elements", s, length)
		}
		count, left = count*s.Count, left-(s.Count-1)*s.Step
	}
	return count, nil
}

// walk copies between the places that strides pick in grid, and packed. It returns what is
// left of packed, and stops when that is nothing.
func walk(grid, packed []byte, strides []Stride, size int, packing bool) []byte {
	s, inner := strides[0], strides[1:]
	run := size
	if len(inner) == 0 && s.Step == 1 {
		s.Count, run = 1, s.Count*size
	}
	for i := 0; i < s.Count && len(packed) > 0; i++ {
		switch at := grid[i*s.Step*size:]; {
		case len(inner) > 0:
			packed = walk(at, packed, inner, size, packing)
		case packing:
			packed = packed[copy(packed, at[:run]):]
		default:
			packed = packed[copy(at[:run], packed):]
		}
	}
	return packed
}
