package comm

import (
	"context"
	"errors"
	"math"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
)

// Here and in the other files an element is "any" since a constraint cannot exclude pointers.

const (
	// AnyRank makes a receive match every sender.
	AnyRank = -1
	// NoRank is nobody, such as the neighbour beyond the edge of a grid. A send to it and a
	// receive from it succeed at once, and do nothing. No slip in arithmetic gives its value.
	NoRank = math.MinInt32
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

// fromNobody is the Status of a receive from NoRank.
var fromNobody = Status{Rank: NoRank, Tag: AnyTag}

// Send sends buf to a rank, and returns when buf may be used again. That may
// not be until the rank has posted a receive, so two ranks that exchange
// messages use [Sendrecv], [StartSend] or [StartRecv]. Messages from one rank to another
// are matched in the order sent.
//
// T is any type without pointers: numbers, bools, and arrays and structs of those. For
// other types see [SendValue].
//
// If ctx ends first, the send is cancelled as in [Request.Wait].
func Send[T any](ctx context.Context, c *Comm, buf []T, to, tag int) error {
	elem, err := element.Of[T]()
	if err != nil {
		return refusal(fabric.OpSend, err)
	}
	_, err = c.exchange(ctx, "Send", element.Bytes(buf), message{fabric.OpSend, elem, to, tag}, nil)
	return err
}

// Recv receives one message into buf. from may be [AnyRank], and tag [AnyTag].
// A message that is longer than buf gives [fabric.ErrTruncated]. One of
// another element type gives [ErrMismatch], and leaves buf as it was. Either is used up.
//
// If ctx ends first, the receive is cancelled as in [Request.Wait].
func Recv[T any](ctx context.Context, c *Comm, buf []T, from, tag int) (Status, error) {
	elem, err := element.Of[T]()
	if err != nil {
		return Status{}, refusal(fabric.OpRecv, err)
	}
	return c.exchange(ctx, "Recv", element.Bytes(buf), message{fabric.OpRecv, elem, from, tag}, nil)
}

// StartSend is [Send] without blocking. buf must not change until the request ends.
func StartSend[T any](c *Comm, buf []T, to, tag int) (Request, error) {
	return start(c, fabric.OpSend, buf, to, tag, nil)
}

// StartRecv is [Recv] without blocking. buf must not be used until the request ends.
func StartRecv[T any](c *Comm, buf []T, from, tag int) (Request, error) {
	return start(c, fabric.OpRecv, buf, from, tag, nil)
}

func start[T any](c *Comm, op fabric.Op, buf []T, rank, tag int, strides []Stride) (Request, error) {
	elem, err := element.Of[T]()
	if err != nil {
		return Request{}, refusal(op, err)
	}
	if c.job.observer != nil {
		return c.startObserved(element.Bytes(buf), message{op, elem, rank, tag}, strides)
	}
	return c.startMessage(element.Bytes(buf), message{op, elem, rank, tag}, strides)
}

// Sendrecv sends out to one rank while it receives in from another, so ranks that all call it
// do not wait for each other. The buffers may overlap.
func Sendrecv[S, R any](ctx context.Context, c *Comm, out []S, to, sendTag int, in []R, from, recvTag int) (Status, error) {
	sent, sendErr := element.Of[S]()
	wanted, recvErr := element.Of[R]()
	send, recv := message{fabric.OpSend, sent, to, sendTag}, message{fabric.OpRecv, wanted, from, recvTag}
	if err := errors.Join(sendErr, recvErr, c.check(recv)); err != nil {
		return Status{}, &fabric.OpError{Op: "sendrecv", Err: err}
	}
	v := c.begin("Sendrecv")
	status, err := c.sendAndReceive(ctx, element.Bytes(out), send, element.Bytes(in), recv)
	if to == NoRank {
		out = nil
	}
	v.end(len(out)*sent.Size() + min(status.Count, len(in))*wanted.Size())
	return status, err
}

func (c *Comm) sendAndReceive(ctx context.Context, out []byte, send message, in []byte, recv message) (Status, error) {
	var copied []Stride
	if element.Overlap(out, in) {
		copied = []Stride{{Count: send.elem.Count(len(out)), Step: 1}}
	}
	sending, err := c.startMessage(out, send, copied)
	if err != nil {
		return Status{}, err
	}
	receiving, refused := c.startMessage(in, recv, nil) // only after Close, which ends the send too
	status, _, recvErr := receiving.wait(ctx, []Request{sending})
	_, _, sendErr := sending.wait(ctx, nil)
	if recvErr != nil && errors.Is(sendErr, ErrRevoked) && errors.Is(recvErr, ErrRevoked) {
		return status, recvErr
	}
	return status, errors.Join(refused, recvErr, sendErr)
}

// A message is the arguments of a send or receive, apart from its buffer. With a fifth
// field the compiler would not keep it in registers.
type message struct {
	op        fabric.Op
	elem      element.Type
	rank, tag int // for an access to a window, tag is the offset
}

// exchange is a blocking send or receive, by the public function of that name.
func (c *Comm) exchange(ctx context.Context, name string, buf []byte, m message, strides []Stride) (Status, error) {
	v := c.begin(name)
	t, err := c.transferFor(m)
	if t != nil && strides != nil {
		t, buf, err = c.pack(t, buf, strides)
	}
	if t == nil {
		v.end(0)
		if err == nil {
			return fromNobody, nil
		}
		return Status{}, err
	}
	return c.complete(ctx, v, t, c.post(t, buf, 0))
}

// complete waits for a transfer that its caller keeps, unless its post was refused.
func (c *Comm) complete(ctx context.Context, v *visit, t *transfer, err error) (status Status, _ error) {
	if err == nil {
		c.cancelIfGone(t)
		status, err = c.await(ctx, t)
	}
	v.end(t.size)
	c.recycle(t)
	if err != nil {
		c.spreadRevocation(ctx, err)
	}
	return status, err
}

// startMessage is a non-blocking send or receive. Only a wrong argument or a closed
// communicator fails at once.
func (c *Comm) startMessage(buf []byte, m message, strides []Stride) (Request, error) {
	t, err := c.transferFor(m)
	if t != nil && strides != nil {
		t, buf, err = c.pack(t, buf, strides)
	}
	if err != nil {
		return Request{}, err
	} else if t == nil {
		return Request{use: withNobody}, nil
	}
	return c.started(t, c.post(t, buf, 0)), nil
}

// started makes the Request for a transfer, after its post.
func (c *Comm) started(t *transfer, err error) Request {
	t.err, t.ended = err, err != nil
	if t.op == fabric.OpSend && !t.ended && t.request.Done() {
		_, t.err = c.await(context.Background(), t)
		if t.ended = t.err != nil; !t.ended {
			c.recycle(t)
			return Request{use: sentAtOnce} // which costs nothing to wait for
		}
	}
	r := t.handOut()
	if c.cancelIfGone(t) && !t.tryEnd() {
		c.reviewLater(t.partner)
	}
	return r
}

// transferFor returns nil if there is an error, or nothing to do.
func (c *Comm) transferFor(m message) (*transfer, error) {
	var t *transfer
	err := c.check(m)
	if err == nil && m.rank != NoRank {
		t, err = c.take(c.partner(m.rank))
	}
	if err != nil {
		return nil, refusal(m.op, err)
	} else if t != nil {
		t.message = m
	}
	return t, nil
}

func (c *Comm) check(m message) error {
	sends := m.op != fabric.OpRecv
	switch {
	case uint(m.rank) >= uint(c.Size()) && m.rank != NoRank && (sends || m.rank != AnyRank):
		return c.checkRank(m.rank)
	case uint(m.tag) > MaxTag && (sends || m.tag != AnyTag):
		return invalid("tag %d; want 0 to %d", m.tag, MaxTag)
	case c.closed.Load():
		return fabric.ErrClosed
	}
	return nil
}

// pattern returns what a tag is on the channel, where the communicator's ID is above it.
func (c *Comm) pattern(tag int) (bits, ignore uint64) {
	if tag == AnyTag {
		return uint64(c.id) << 32, MaxTag
	}
	return uint64(c.id)<<32 | uint64(tag), 0
}

// post hands a message to the channel, with the element type as its data.
func (c *Comm) post(t *transfer, buf []byte, claimed fabric.Ticket) (err error) {
	p := t.partner
	tag, ignore := c.pattern(t.tag)
	if !p.asked.Load() {
		c.ask(p)
	}
	t.size = len(buf)
	if t.op == fabric.OpRecv {
		// Even a rank that has gone may have left a message.
		err = c.channel.Recv(buf, fabric.RecvOp{
			From: p.peer, Tag: tag, Ignore: ignore, Context: contextOf(t.rank), Claimed: claimed,
			Flags: fabric.Guarded, Data: uint64(t.elem), Request: t.request,
		})
	} else if err = c.whyGone(p); err == nil {
		err = c.channel.Send(buf, fabric.SendOp{To: p.peer, Tag: tag, Data: uint64(t.elem), Context: contextOf(t.rank), Request: t.request})
	} else if c.forgiven(t) {
		return nil // with an empty round
	}
	if err != nil {
		return c.failure(t.message, err)
	}
	return nil
}

// await waits for a transfer that was posted, and judges how it ended.
func (c *Comm) await(ctx context.Context, t *transfer) (status Status, _ error) {
	results, err := t.request.Wait(ctx)
	if t.op == fabric.OpRecv {
		result := &results[0]
		t.size = result.Len
		if err == nil || errors.Is(err, fabric.ErrTruncated) {
			status = c.statusOf(t.rank, result.Peer, result.Tag, element.Type(result.Data).Count(result.Size))
			if t.grid != nil {
				t.unpack()
			}
			if err != nil || result.Data != uint64(t.elem) {
				return status, c.misfit(t.elem, status, result)
			}
		}
	}
	if err == nil || c.forgiven(t) {
		return status, nil
	}
	t.size = 0
	return status, c.failure(t.message, c.explain(ctx, t, results, err))
}

// statusOf describes a message to a receive that named from.
func (c *Comm) statusOf(from int, sender fabric.Peer, tag uint64, count int) Status {
	if from == AnyRank {
		from = c.ranks[sender]
	}
	c.hear(c.partner(from))
	return Status{Rank: from, Tag: int(tag & MaxTag), Count: count}
}
