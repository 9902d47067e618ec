package engine

import (
	"context"
	"errors"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// A simRound is a request, and the posts that have named it since its last Wait.
type simRound struct {
	fabric.Request
	id       uint64 // its index in the node's list
	ch       fabric.Channel
	number   int
	ops      []*simOp
	used     bool // by an earlier round
	canceled bool
	waited   bool // a goroutine has it
	notify   bool // an OpRequest is due
}

func (r *simRound) free() bool { return !r.waited && !r.notify }

func (r *simRound) markCanceled() {
	r.canceled = true
	for _, o := range r.ops {
		o.canceled = o.canceled || !o.detached() // which may have left the request
	}
}

func (o *simOp) detached() bool { return o.flags&fabric.Detach != 0 }

func (o *simOp) request() fabric.Request {
	if o.round == nil {
		return nil
	}
	return o.round.Request
}

// joinRound has a post name a request, now and then. It comes after the other options.
func (n *simNode) joinRound(o *simOp) {
	if n.calm || n.requestOdds == 0 || !n.oneIn(n.requestOdds) || o.ch != n.channels[o.number] {
		return
	}
	i := slices.IndexFunc(n.rounds, func(r *simRound) bool { return r.ch == o.ch && r.free() && len(r.ops) < 4 })
	if i < 0 {
		request, err := o.ch.NewRequest()
		check(err)
		i = len(n.rounds)
		n.rounds = append(n.rounds, &simRound{Request: request, id: uint64(i), ch: o.ch, number: o.number})
	}
	o.round = n.rounds[i]
	if o.number > 0 && n.oneIn(2) {
		o.flags |= fabric.Detach
	} else {
		o.flags, o.counter, o.collected = o.flags&^(fabric.Quiet|fabric.Multi), nil, true
	}
}

// useRound does one of the things that end a round.
func (n *simNode) useRound() {
	var open []*simRound
	for _, r := range n.rounds {
		if len(r.ops) > 0 {
			open = append(open, r)
		}
	}
	if len(open) == 0 {
		return
	}
	switch r := pick(n.simNet, open...); {
	case n.oneIn(5):
		n.logf("cancel request %d", r.id)
		r.markCanceled()
		r.Cancel()
	case !r.free():
	case n.oneIn(4):
		n.logf("notify for request %d", r.id)
		r.notify = true
		r.Notify(r.id)
	case n.single || n.oneIn(2): // Wait may outlast its context, and would keep a lone goroutine from all else
		n.wait("Request.Await", r.Done, func(w *simWait) {
			r.waited = true
			err := r.Await(w.ctx)
			r.waited = false
			must(n.stopped(w, err) || err == nil && r.Done(), "node %d: Await returned %v before the round's end", n.slot, err)
		})
	default:
		n.wait("Request.Wait", r.Done, func(w *simWait) {
			r.waited, w.round = true, r
			n.collect(w.ctx, r)
			r.waited = false
		})
	}
}

func (n *simNode) collectRounds() {
	for _, r := range n.rounds {
		if len(r.ops) > 0 && r.free() && r.Done() {
			n.collect(context.Background(), r)
		}
	}
}

func (n *simNode) notified(number int, id uint64) {
	r := n.rounds[id]
	must(r.notify && r.number == number && r.Done(), "node %d: a wrong OpRequest for request %d", n.slot, id)
	r.notify = false
	n.collect(context.Background(), r)
}

// collect waits for a round, and judges its completions.
func (n *simNode) collect(ctx context.Context, r *simRound) {
	done, err := r.Wait(ctx)
	n.logf("request %d: %v", r.id, err)
	n.events++
	var first error
	for _, c := range done {
		o := n.opOf(c.Context)
		must(o.round == r, "%v: ended in a request that it did not name", o)
		if o.detached() {
			n.seen["detached post withdrawn"]++
			must(errors.Is(c.Err, fabric.ErrCanceled) || errors.Is(c.Err, fabric.ErrClosed), "%v: ended in its request, with %v", o, c.Err)
			o.canceled, o.withdrawn = o.canceled || r.canceled, true
			if o.counter != nil {
				n.counted--
			}
		}
		o.round = nil
		n.completed(r.number, c)
		if first == nil {
			first = c.Err
		}
	}
	//nolint:errorlint // it must be the very same error
	must(err == first || err != nil && err == ctx.Err() && errors.Is(first, fabric.ErrCanceled) ||
		errors.Is(err, ctx.Err()) && errors.Is(first, fabric.ErrUnconfirmed) && errors.Is(err, first), "node %d: Wait returned %v; the first error is %v", n.slot, err, first)
	for _, o := range r.ops {
		must(o.ended || o.detached(), "%v: its round has ended without it", o)
		o.round = nil
	}
	if r.used && len(done) > 1 {
		n.seen["request used again, for several posts"]++
	}
	r.ops, r.canceled, r.used = nil, false, true
}
