package request

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// An operation holds the arguments of any kind of post. The fields that several
// kinds share override those in the op.
type operation struct {
	kind    fabric.Op
	peer    fabric.Peer
	context uint64
	flags   fabric.Flags
	counter fabric.Counter
	buf     []byte
	rest    [][]byte

	send   fabric.SendOp
	recv   fabric.RecvOp
	rma    fabric.RMAOp
	atomic fabric.AtomicOp
}

func (a *adapter) Send(buf []byte, op fabric.SendOp) error {
	return a.submit(&operation{kind: fabric.OpSend, peer: op.To, context: op.Context, flags: op.Flags, counter: op.Counter, buf: buf, rest: op.Rest, send: op}, op.Request)
}

func (a *adapter) Recv(buf []byte, op fabric.RecvOp) error {
	return a.submit(&operation{kind: fabric.OpRecv, peer: op.From, context: op.Context, flags: op.Flags, counter: op.Counter, buf: buf, rest: op.Rest, recv: op}, op.Request)
}

func (a *adapter) Read(buf []byte, op fabric.RMAOp) error {
	return a.submit(&operation{kind: fabric.OpRead, peer: op.Peer, context: op.Context, flags: op.Flags, counter: op.Counter, buf: buf, rest: op.Rest, rma: op}, op.Request)
}

func (a *adapter) Write(buf []byte, op fabric.RMAOp) error {
	return a.submit(&operation{kind: fabric.OpWrite, peer: op.Peer, context: op.Context, flags: op.Flags, counter: op.Counter, buf: buf, rest: op.Rest, rma: op}, op.Request)
}

func (a *adapter) Atomic(operand []byte, op fabric.AtomicOp) error {
	return a.submit(&operation{kind: fabric.OpAtomic, peer: op.Peer, context: op.Context, flags: op.Flags, counter: op.Counter, buf: operand, atomic: op}, op.Request)
}

// postTo makes the post, without what the provider does not know.
func (o *operation) postTo(ch fabric.Channel, context uint64, willWait bool) error {
	flags := o.flags &^ fabric.Detach
	if willWait {
		flags |= fabric.NotifyReady
	}
	if flags&fabric.Transmitted != 0 {
		flags = flags&^fabric.Transmitted | fabric.Delivered
	}
	switch o.kind {
	case fabric.OpSend:
		o.send.Context, o.send.Flags, o.send.Rest, o.send.Request = context, flags, o.rest, nil
		return ch.Send(o.buf, o.send)
	case fabric.OpRecv:
		o.recv.Context, o.recv.Flags, o.recv.Rest, o.recv.Request = context, flags, o.rest, nil
		return ch.Recv(o.buf, o.recv)
	case fabric.OpAtomic:
		o.atomic.Context, o.atomic.Flags, o.atomic.Request = context, flags, nil
		return ch.Atomic(o.buf, o.atomic)
	default:
		o.rma.Context, o.rma.Flags, o.rma.Rest, o.rma.Request = context, flags, o.rest, nil
		if o.kind == fabric.OpRead {
			return ch.Read(o.buf, o.rma)
		}
		return ch.Write(o.buf, o.rma)
	}
}

// queueKey names the provider's queue that the operation needs a place in.
func (o *operation) queueKey() fabric.Peer {
	if o.kind == fabric.OpRecv {
		return fabric.AnyPeer
	}
	return o.peer
}

func (o *operation) detached() bool { return o.flags&fabric.Detach != 0 }

func (o *operation) failure(cause error) error {
	return &fabric.OpError{Op: o.kind.String(), Peer: o.peer, Err: cause}
}

// failed is the completion of an operation that never reached the provider.
func (o *operation) failed(err error) fabric.Completion {
	return fabric.Completion{Op: o.kind, Context: o.context, Peer: o.peer, Tag: o.send.Tag | o.recv.Tag, Err: err}
}

// A post is an operation that a request waits for.
type post struct {
	operation
	id      uint64 // its context at the provider
	request *request
	queue   *queue // set while it waits for room
	copied  []byte
	guarded bool     // the provider receives into copied
	pieces  [][]byte // and these are the caller's buffers
	links   [listKinds]struct{ prev, next *post }
}

// copyPayload frees the caller's buffers.
func (p *post) copyPayload() {
	p.copied = append(p.copied[:0], p.buf...)
	for _, piece := range p.rest {
		p.copied = append(p.copied, piece...)
	}
	p.buf, p.rest = p.copied, nil
}

// guard stands in for [fabric.Guarded].
func (p *post) guard() {
	p.guarded, p.flags, p.pieces = true, p.flags&^fabric.Guarded, append(append(p.pieces, p.buf), p.rest...)
	p.copyPayload()
}

// unguard gives the caller a message that has the right Data.
func (p *post) unguard(c *fabric.Completion) {
	defer clear(p.pieces)
	if c.Data != p.recv.Data && c.Len > 0 {
		c.Len, c.Err = 0, &fabric.OpError{Op: p.kind.String(), Peer: c.Peer, Err: fabric.ErrTruncated}
	}
	got := p.copied[:c.Len]
	for _, piece := range p.pieces {
		got = got[copy(piece, got):]
	}
}

// keepArguments copies what the caller may change as soon as the post returns.
func (p *post) keepArguments() {
	if p.kind == fabric.OpAtomic || p.flags&fabric.Inject != 0 {
		p.copyPayload()
	}
	p.rest, p.atomic.Compare = slices.Clone(p.rest), slices.Clone(p.atomic.Compare)
}

func (p *post) leaveQueue() {
	if p.queue != nil {
		p.queue.waiting.remove(p, inQueue)
		p.queue = nil
	}
}

// A post is in one list of each kind at most.
type listKind int

const (
	inQueue listKind = iota
	inRound
	inContext
	listKinds
)

// A list holds posts, oldest first.
type list struct{ first, last *post }

func (l *list) push(p *post, kind listKind) {
	p.links[kind].prev, p.links[kind].next = l.last, nil
	if l.last == nil {
		l.first = p
	} else {
		l.last.links[kind].next = p
	}
	l.last = p
}

func (l *list) remove(p *post, kind listKind) {
	prev, next := p.links[kind].prev, p.links[kind].next
	if prev == nil {
		l.first = next
	} else {
		prev.links[kind].next = next
	}
	if next == nil {
		l.last = prev
	} else {
		next.links[kind].prev = prev
	}
}
