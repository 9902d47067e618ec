package dispatch

import (
	"context"

	"github.com/weft-fabric/weft/fabric"
)

// Send sends a message, and returns when the send has completed.
//
// Like the other blocking calls it needs its completion, and so refuses
// op.Counter and the flags Quiet, Inject and Multi. It ignores op.Context.
// No call takes an op.Request.
func (d *Dispatcher) Send(ctx context.Context, buf []byte, op fabric.SendOp) error {
	return d.send(ctx, buf, &op, untilEnded)
}

// Recv receives a message. The completion says who sent it and how long it is,
// also when the error is [fabric.ErrTruncated].
func (d *Dispatcher) Recv(ctx context.Context, buf []byte, op fabric.RecvOp) (fabric.Completion, error) {
	return d.recv(ctx, buf, &op, untilEnded)
}

// Call sends a request and receives its reply. The receive is posted first, so a
// receive with [fabric.Discard] drops the reply only if it comes after Call has
// returned. The peer may have the request even if Call fails.
func (d *Dispatcher) Call(ctx context.Context, request []byte, send fabric.SendOp, reply []byte, recv fabric.RecvOp) (result fabric.Completion, err error) {
	c := recvCall(&recv, untilEnded)
	if err := d.begin(ctx, &c); err != nil {
		return result, err
	}
	recv.Context, recv.Flags, recv.Request = c.opFields()
	refusal := d.ch.Recv(reply, recv)
	if refusal == nil {
		if err := d.Send(ctx, request, send); err != nil {
			c.request.Cancel()
			_ = d.finish(ctx, &c, nil, nil) // the send's error is the cause
			return result, err
		}
	}
	err = d.finish(ctx, &c, refusal, &result)
	return result, err
}

// Read copies from a peer's region to buf.
func (d *Dispatcher) Read(ctx context.Context, buf []byte, op fabric.RMAOp) error {
	return d.access(ctx, fabric.OpRead, buf, &op, untilEnded)
}

// Write copies buf to a peer's region, and returns when the peer can see it.
func (d *Dispatcher) Write(ctx context.Context, buf []byte, op fabric.RMAOp) error {
	return d.access(ctx, fabric.OpWrite, buf, &op, untilEnded)
}

// Atomic applies operand to a peer's region.
func (d *Dispatcher) Atomic(ctx context.Context, operand []byte, op fabric.AtomicOp) error {
	return d.atomic(ctx, operand, &op, untilEnded)
}

// PostSend waits for room, and posts a send whose completion goes to the Handler.
//
// As with the other posts, ctx bounds only the wait, an error means that nothing
// was posted, and op.Context is at most [MaxContext].
func (d *Dispatcher) PostSend(ctx context.Context, buf []byte, op fabric.SendOp) error {
	return d.send(ctx, buf, &op, untilPosted)
}

// PostRecv waits for room, and posts a receive whose completion goes to the Handler.
// One with [fabric.Discard] needs no Handler: see [Dispatcher.Call].
func (d *Dispatcher) PostRecv(ctx context.Context, buf []byte, op fabric.RecvOp) error {
	_, err := d.recv(ctx, buf, &op, untilPosted)
	return err
}

// PostRead waits for room, and posts a read whose completion goes to the Handler.
func (d *Dispatcher) PostRead(ctx context.Context, buf []byte, op fabric.RMAOp) error {
	return d.access(ctx, fabric.OpRead, buf, &op, untilPosted)
}

// PostWrite waits for room, and posts a write whose completion goes to the Handler.
func (d *Dispatcher) PostWrite(ctx context.Context, buf []byte, op fabric.RMAOp) error {
	return d.access(ctx, fabric.OpWrite, buf, &op, untilPosted)
}

// PostAtomic waits for room, and posts an atomic whose completion goes to the Handler.
func (d *Dispatcher) PostAtomic(ctx context.Context, operand []byte, op fabric.AtomicOp) error {
	return d.atomic(ctx, operand, &op, untilPosted)
}

// Cancel is [fabric.Channel.Cancel] for the posted operations with that Context.
// A post that still waits for room returns [fabric.ErrCanceled].
func (d *Dispatcher) Cancel(context uint64) error {
	if context > MaxContext {
		return &fabric.OpError{Op: "cancel", Err: fabric.ErrNotFound}
	}
	return d.ch.Cancel(context)
}

func (d *Dispatcher) send(ctx context.Context, buf []byte, op *fabric.SendOp, s span) error {
	c := call{span: s, kind: fabric.OpSend, peer: op.To, context: op.Context, flags: op.Flags, counted: op.Counter != nil, named: op.Request != nil}
	if err := d.begin(ctx, &c); err != nil {
		return err
	}
	op.Context, op.Flags, op.Request = c.opFields()
	return d.finish(ctx, &c, d.ch.Send(buf, *op), nil)
}

func recvCall(op *fabric.RecvOp, s span) call {
	return call{span: s, kind: fabric.OpRecv, peer: op.From, context: op.Context, flags: op.Flags, counted: op.Counter != nil, named: op.Request != nil}
}

func (d *Dispatcher) recv(ctx context.Context, buf []byte, op *fabric.RecvOp, s span) (result fabric.Completion, err error) {
	c := recvCall(op, s)
	if err := d.begin(ctx, &c); err != nil {
		return result, err
	}
	op.Context, op.Flags, op.Request = c.opFields()
	err = d.finish(ctx, &c, d.ch.Recv(buf, *op), &result)
	return result, err
}

func (d *Dispatcher) access(ctx context.Context, kind fabric.Op, buf []byte, op *fabric.RMAOp, s span) error {
	c := call{span: s, kind: kind, peer: op.Peer, context: op.Context, flags: op.Flags, counted: op.Counter != nil, named: op.Request != nil}
	if err := d.begin(ctx, &c); err != nil {
		return err
	}
	op.Context, op.Flags, op.Request = c.opFields()
	if kind == fabric.OpRead {
		return d.finish(ctx, &c, d.ch.Read(buf, *op), nil)
	}
	return d.finish(ctx, &c, d.ch.Write(buf, *op), nil)
}

func (d *Dispatcher) atomic(ctx context.Context, operand []byte, op *fabric.AtomicOp, s span) error {
	c := call{span: s, kind: fabric.OpAtomic, peer: op.Peer, context: op.Context, flags: op.Flags, counted: op.Counter != nil, named: op.Request != nil}
	if err := d.begin(ctx, &c); err != nil {
		return err
	}
	op.Context, op.Flags, op.Request = c.opFields()
	return d.finish(ctx, &c, d.ch.Atomic(operand, *op), nil)
}
