package engine

import (
	"github.com/weft-fabric/weft/fabric"
)

// A Multi buffer is an operation that stays posted, and lends a part of itself to
// each message. Its moved counts the bytes that are lent.

const multiAlign = 8

func checkMulti(buf []byte, r *fabric.RecvOp) error {
	switch {
	case r.Flags&fabric.Multi == 0:
		return nil
	case r.Flags&fabric.Untagged == 0 || r.Flags&fabric.Quiet != 0 || r.Counter != nil || len(r.Rest) > 0 || r.Claimed != 0:
		return invalid("a Multi receive must be Untagged, in one piece, and neither Quiet, counted nor claimed")
	case len(buf) == 0 || r.MinFree < 0 || r.MinFree > len(buf):
		return invalid("a Multi buffer of %d bytes with MinFree %d; want a buffer, and MinFree from 0 to its length", len(buf), r.MinFree)
	}
	return nil
}

// postMulti gives a buffer the messages that wait.
func (ep *endpoint) postMulti(q *matchQueue, o *operation) {
	pattern := o.pattern()
	o.state, o.place = opPosted, q.Receives.Post(pattern, o)
	for m := q.find(pattern); m != nil; m = q.find(pattern) {
		part := o.lend(m.size)
		if part == nil {
			return
		}
		full := o.state != opPosted
		ep.deliver(m, part)
		if full {
			return
		}
	}
}

// takeUntagged takes the receive for an untagged message, which may be part of a
// Multi buffer, or returns nil.
func (f *flow) takeUntagged(tag uint64, size int) *operation {
	for {
		o := f.space.untagged.Receives.Find(tag, f.link.from)
		if o == nil {
			return nil
		}
		if o.flags&fabric.Multi == 0 {
			o.unpost()
			return o
		}
		if part := o.lend(size); part != nil {
			return part
		}
	}
}

// lend returns a receive for the next message in a Multi buffer, or retires the
// buffer and returns nil if the message does not fit.
func (o *operation) lend(size int) *operation {
	free := o.room - o.moved
	if size > free && o.moved > 0 {
		o.retire(nil)
		return nil
	}
	size = min(size, free)
	part := o.ch.newOperation(fabric.OpRecv, o.peer, o.context, fabric.Untagged)
	part.more().parent, part.extra.offset = o, uint64(o.moved)
	part.place, part.ignore = o.place, 0
	part.setBuffer(o.pieces[0][o.moved:][:size])
	o.extra.parts++
	// An empty message takes room too, so that a buffer bounds its completions.
	o.moved += min(free, (max(size, 1)+multiAlign-1)&^(multiAlign-1))
	if o.room-o.moved < o.extra.minFree {
		o.retire(nil)
	}
	return part
}

// retire takes a Multi buffer out of matching. It ends when its parts have.
func (o *operation) retire(err error) {
	o.unpost()
	o.state, o.extra.err = opRetired, err
	o.releaseIfDone()
}

func (o *operation) partEnded() {
	o.extra.parts--
	o.releaseIfDone()
}

func (o *operation) releaseIfDone() {
	if o.state == opRetired && o.extra.parts == 0 {
		o.complete(o.extra.err)
	}
}
