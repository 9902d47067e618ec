package engine

import (
	"github.com/weft-fabric/weft/fabric"
)

// This file has what posts of all kinds share: their checks, and their room.

// postFlags apply to every kind of post.
const postFlags = fabric.Quiet | fabric.Report | fabric.NotifyReady | fabric.Detach

// leastUnhandled is the least number of errors, waiting for their handlers, that
// holds posts back. A CQ's Size may raise it.
const leastUnhandled = 1024

// A post is the arguments that all kinds have.
type post struct {
	kind    fabric.Op
	peer    fabric.Peer
	context uint64
	flags   fabric.Flags
	counter fabric.Counter
	request fabric.Request
	buf     []byte
	rest    [][]byte
}

// totalSize is the length of a post's buffers.
func totalSize(buf []byte, rest [][]byte) int {
	size := len(buf)
	for _, piece := range rest {
		size += len(piece)
	}
	return size
}

// owns reports whether a request is one of the channel's.
func (ch *channel) owns(given fabric.Request) bool {
	r, ok := given.(*request)
	return ok && r.ch == ch
}

// check finds the faults of the caller's that any kind of post can have.
func (ch *channel) check(p *post, allowed fabric.Flags) error {
	size, detach := totalSize(p.buf, p.rest), p.flags&fabric.Detach != 0
	switch {
	case ch.closed:
		return fabric.ErrClosed
	case p.flags&^allowed != 0:
		return invalid("the flags %#x do not apply to a %v", uint32(p.flags&^allowed), p.kind)
	case p.flags&fabric.Quiet != 0 && p.flags&fabric.Report != 0:
		return invalid("Quiet and Report exclude each other")
	case len(p.rest) >= maxPieces:
		return invalid("the list has %d pieces; the limit is %d", len(p.rest)+1, maxPieces)
	case p.flags&fabric.Inject != 0 && size > maxInject:
		return invalid("an inject of %d bytes; the limit is %d", size, maxInject)
	case p.request != nil && !ch.owns(p.request):
		return invalid("the Request is not from this channel")
	case detach && (p.request == nil || ch.handler == nil):
		return invalid("Detach needs a Request, and a channel from OpenChannel")
	case p.request != nil && !detach && (p.flags&(fabric.Quiet|fabric.Multi) != 0 || p.counter != nil):
		return invalid("a post with a Request cannot be Quiet or Multi, or have a Counter, unless it has Detach")
	}
	return ch.ep.checkCounter(p.counter)
}

func checkUntagged(flags fabric.Flags, tagBits uint64) error {
	if flags&fabric.Untagged != 0 && tagBits != 0 {
		return invalid("an Untagged operation has a Tag or an Ignore mask; want 0")
	}
	return nil
}

// isQuiet reports whether a post that no request takes has no completion if it succeeds.
func isQuiet(flags fabric.Flags, c fabric.Counter) bool {
	return flags&fabric.Report == 0 && (flags&(fabric.Quiet|fabric.Inject) != 0 || c != nil)
}

// setCounter takes the counter of a post that has been checked, which may be nil.
func (o *operation) setCounter(given fabric.Counter) {
	o.plain = false
	if isQuiet(o.flags, given) {
		o.flags |= fabric.Quiet
	}
	if given != nil {
		o.counter = given.(counter)
	}
}

// refusal is the error of a post. Back-pressure stays bare, and allocates nothing.
func refusal(kind fabric.Op, p fabric.Peer, err error) error {
	if err == fabric.ErrAgain { //nolint:errorlint // it is never wrapped
		return err
	}
	return &fabric.OpError{Op: kind.String(), Peer: p, Err: err}
}

// crowded reports whether a post must wait for completions to be taken. A quiet one
// adds to them only by failing, so only errors hold it back, and likewise one that
// has a handler.
func (ch *channel) crowded(q *queue, quiet bool) bool {
	switch {
	case q == nil:
		return ch.tooManyErrors()
	case quiet:
		return q.errors >= q.size
	}
	return q.done.Len() >= q.size
}

func (ch *channel) tooManyErrors() bool { return ch.loop.UnhandledErrors() >= ch.ep.errorLimit }

// again refuses a post for want of room.
func (ch *channel) again() error {
	ch.ep.stats.Refused++
	return fabric.ErrAgain
}

// refuseCrowded refuses a post for the completions that wait. A handler that asks is
// told when it has had them.
func (ch *channel) refuseCrowded(flags fabric.Flags, p fabric.Peer) error {
	if ch.handler != nil && flags&fabric.NotifyReady != 0 && !ch.readyDue[p] {
		ch.readyDue[p] = true
		ch.afterHandlers(func() {
			delete(ch.readyDue, p)
			ch.raise(nil, fabric.Completion{Op: fabric.OpReady, Peer: p})
		})
	}
	return ch.again()
}

// afterHandlers runs f, with the lock, when all completions so far have been handled.
func (ch *channel) afterHandlers(f func()) {
	ch.loop.Handle(func(fabric.Completion) {
		ch.loop.Lock()
		defer ch.loop.Unlock()
		f()
	}, nil)
}

// takeRoom has an operation count against a queue, unless a request takes its
// completion or it has a trigger. A detached one leaves its request here.
func (o *operation) takeRoom(used *int) {
	if o.isTriggered() {
		return
	}
	if o.request != nil {
		if o.flags&fabric.Detach == 0 {
			return
		}
		o.detach()
	}
	o.hasRoom = true
	*used++
}

// detach ends a request's part in a post. Its caller is still held back while
// errors pile up, as it would be by ErrAgain.
func (o *operation) detach() {
	r := o.request
	if o.ch.tooManyErrors() {
		r.hold()
		o.ch.afterHandlers(r.release)
	}
	r.remove(o)
}

// needsRoom reports whether a parked operation waits for room, and not just its turn.
func (o *operation) needsRoom() bool { return o.flags&fabric.Detach != 0 }

func (ch *channel) recvQueueFull() bool { return ch.recvs >= ch.recvLimit || !ch.parked.Empty() }

func (ch *channel) refuseRecv(flags fabric.Flags) error {
	if !ch.recvQueueFull() {
		return ch.refuseCrowded(flags, fabric.AnyPeer)
	}
	ch.wantsRoom = ch.wantsRoom || flags&fabric.NotifyReady != 0
	return ch.again()
}

// recvRoomMade follows the end of a receive, when some post is waiting for that.
// Parked receives start later, since this may be the middle of a match.
func (ch *channel) recvRoomMade() {
	switch {
	case !ch.parked.Empty():
		if ch.unparkJob == nil {
			ch.unparkJob = ch.unpark
		}
		ch.loop.Later(ch.unparkJob)
	case ch.wantsRoom && !ch.recvQueueFull():
		ch.wantsRoom = false
		ch.raise(ch.recvCQ, fabric.Completion{Op: fabric.OpReady})
	}
}

func (ch *channel) unpark() {
	for o := ch.parked.First(); o != nil; o = ch.parked.First() {
		if o.needsRoom() && ch.recvs >= ch.recvLimit {
			return
		}
		o.leaveLists()
		ch.startRecv(o)
	}
	ch.recvRoomMade()
}
