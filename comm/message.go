package comm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"reflect"
	"unsafe" // views numbers as bytes

	"github.com/weft-fabric/weft/fabric"
)

const (
	// AnyRank makes a receive match every sender.
	AnyRank = -1
	// AnyTag makes a receive match every tag.
	AnyTag = -1
	// MaxTag is the largest tag. The smallest is 0.
	MaxTag = math.MaxInt32
)

// A Status describes a message that was received.
type Status struct {
	Rank  int // the sender
	Tag   int
	Count int // the elements in the message: above len(buf) if it was truncated
}

// Send sends buf to a rank, and returns when buf may be used again. That may
// not be until the rank has posted a receive, so two ranks that exchange
// messages use [StartSend] or [StartRecv]. Messages from one rank to another
// are matched in the order sent.
//
// If ctx ends first, the send is cancelled as in [Request.Wait].
func Send[T Number](ctx context.Context, c *Comm, buf []T, to, tag int) error {
	_, err := c.exchange(ctx, asBytes(buf), describe[T](fabric.OpSend, to, tag))
	return err
}

// Recv receives one message into buf. from may be [AnyRank], and tag [AnyTag].
// A message that is longer than buf gives [fabric.ErrTruncated], and one of
// another element type [ErrMismatch].
//
// If ctx ends first, the receive is cancelled as in [Request.Wait].
func Recv[T Number](ctx context.Context, c *Comm, buf []T, from, tag int) (Status, error) {
	return c.exchange(ctx, asBytes(buf), describe[T](fabric.OpRecv, from, tag))
}

// StartSend is [Send] without blocking. buf must not change until the request ends.
func StartSend[T Number](c *Comm, buf []T, to, tag int) (Request, error) {
	return c.startMessage(asBytes(buf), describe[T](fabric.OpSend, to, tag))
}

// StartRecv is [Recv] without blocking. buf must not be used until the request ends.
func StartRecv[T Number](c *Comm, buf []T, from, tag int) (Request, error) {
	return c.startMessage(asBytes(buf), describe[T](fabric.OpRecv, from, tag))
}

// A message is the arguments of a send or receive, apart from its buffer. With a fifth
// field the compiler would not keep it in registers.
type message struct {
	op        fabric.Op
	elem      element
	rank, tag int
}

// An element is a reflect.Kind, and above that the size in bytes.
type element uint16

func (e element) kind() uint64 { return uint64(uint8(e)) }

// count divides by the size, which is a power of two.
func (e element) count(bytes int) int { return bytes >> bits.TrailingZeros8(uint8(e>>8)) }

func describe[T Number](op fabric.Op, rank, tag int) message {
	var elem T
	return message{op, element(reflect.TypeFor[T]().Kind()) | element(unsafe.Sizeof(elem))<<8, rank, tag}
}

func asBytes[T Number](buf []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(buf))), len(buf)*int(unsafe.Sizeof(buf[0])))
}

// exchange is a blocking send or receive.
func (c *Comm) exchange(ctx context.Context, buf []byte, m message) (Status, error) {
	t, err := c.transferFor(m)
	if err != nil {
		return Status{}, err
	}
	var status Status
	err = c.post(t, buf)
	if err == nil {
		c.cancelIfGone(t)
		status, err = c.await(ctx, t)
	}
	c.recycle(t)
	if err != nil {
		c.spreadRevocation(ctx, err)
	}
	return status, err
}

// startMessage is a non-blocking one. Only a wrong argument or a closed
// communicator fails at once.
func (c *Comm) startMessage(buf []byte, m message) (Request, error) {
	t, err := c.transferFor(m)
	if err != nil {
		return Request{}, err
	}
	t.err = c.post(t, buf)
	t.ended = t.err != nil
	if m.op == fabric.OpSend && !t.ended && t.request.Done() {
		_, t.err = c.await(context.Background(), t)
		if t.ended = t.err != nil; !t.ended {
			c.recycle(t)
			return Request{}, nil // which has succeeded, and costs nothing to wait for
		}
	}
	r := t.handOut()
	if c.cancelIfGone(t) && !t.tryEnd() {
		c.reviewLater(t.partner)
	}
	return r, nil
}

func (c *Comm) transferFor(m message) (*transfer, error) {
	var t *transfer
	err := c.check(m)
	if err == nil {
		t, err = c.take(c.partner(m.rank))
	}
	if err != nil {
		return nil, &fabric.OpError{Op: m.op.String(), Err: err}
	}
	t.message = m
	return t, nil
}

func (c *Comm) check(m message) error {
	sends := m.op == fabric.OpSend
	switch {
	case uint(m.rank) >= uint(c.Size()) && (sends || m.rank != AnyRank):
		return c.checkRank(m.rank)
	case uint(m.tag) > MaxTag && (sends || m.tag != AnyTag):
		return invalid("tag %d; want 0 to %d", m.tag, MaxTag)
	case c.closed.Load():
		return fabric.ErrClosed
	}
	return nil
}

// post hands a message to the channel. Its tag has the communicator's ID above the caller's.
func (c *Comm) post(t *transfer, buf []byte) (err error) {
	p, tag, ignore := t.partner, uint64(t.tag), uint64(0)
	if t.tag == AnyTag {
		tag, ignore = 0, MaxTag
	}
	tag |= uint64(c.id) << 32
	if !p.asked.Load() {
		c.ask(p)
	}
	if t.op == fabric.OpRecv {
		// Even a rank that has gone may have left a message.
		err = c.channel.Recv(buf, fabric.RecvOp{From: p.peer, Tag: tag, Ignore: ignore, Context: contextOf(t.rank), Request: t.request})
	} else {
		t.size = len(buf)
		if err = c.whyGone(p); err != nil && c.forgiven(t) {
			return nil // with an empty round
		} else if err == nil {
			err = c.channel.Send(buf, fabric.SendOp{To: p.peer, Tag: tag, Data: t.elem.kind(), Context: contextOf(t.rank), Request: t.request})
		}
	}
	if err != nil {
		return c.failure(t, err)
	}
	return nil
}

// await waits for a message that was posted, and judges how it ended.
func (c *Comm) await(ctx context.Context, t *transfer) (Status, error) {
	results, err := t.request.Wait(ctx)
	if len(results) == 0 { // it was forgiven, and not posted
		return Status{}, nil
	}
	result := &results[0]
	var status Status
	if t.op == fabric.OpRecv && (err == nil || errors.Is(err, fabric.ErrTruncated)) {
		status = Status{Rank: t.rank, Tag: int(result.Tag & MaxTag), Count: t.elem.count(result.Size)}
		if t.rank == AnyRank {
			status.Rank = c.ranks[result.Peer]
		}
		c.hear(c.partner(status.Rank))
		if result.Data != t.elem.kind() {
			err = fmt.Errorf("%w: rank %d sent %v, and the buffer holds %v", ErrMismatch, status.Rank, reflect.Kind(result.Data), reflect.Kind(t.elem.kind()))
		}
	}
	if err == nil {
		return status, nil
	}
	gone := c.whyGone(t.partner)
	switch {
	case c.forgiven(t):
		return status, nil
	case gone != nil && (errors.Is(result.Err, fabric.ErrCanceled) || t.partner.left.Load() && errors.Is(err, fabric.ErrPeerLost)):
		err = gone
	case errors.Is(result.Err, fabric.ErrCanceled) && ctx.Err() != nil: // by WaitAll
		err = ctx.Err()
	case errors.Is(err, fabric.ErrPeerClosed):
		err = fmt.Errorf("rank %d left the job: %w", c.ranks[result.Peer], err)
	case errors.Is(err, fabric.ErrPeerLost):
		err = fmt.Errorf("rank %d: %w", c.ranks[result.Peer], err)
	}
	return status, c.failure(t, err)
}

// failure is the error of a send or receive. Others may be waiting for what this
// rank would have done next, so the loss of its peer revokes the communicator.
// If this rank is closing, they learn that instead.
func (c *Comm) failure(t *transfer, err error) error {
	if errors.Is(err, fabric.ErrPeerLost) && !errors.Is(err, ErrRevoked) && !c.closed.Load() {
		c.group.Revoke(err)
		err = fmt.Errorf("%w by rank %d: %w", ErrRevoked, c.Rank(), err)
	}
	return &fabric.OpError{Op: t.op.String(), Err: err}
}
