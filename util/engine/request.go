package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A request collects the completions of a round of posts.
//
//	          a post that does not end at once
//	  idle  ------------------------------------>  busy   <-- more posts
//	  |  ^  <------------------------------------
//	  +--+    the last of them ends: its waiter is woken, or Notify's completion raised
//	Wait takes the completions
//
// While it is busy the loop's lock guards it. While it is idle the engine leaves
// done and err alone, which is why Wait can then take them without the lock.
type request struct {
	fabric.UnsupportedRequest
	ch   *channel
	busy atomic.Bool
	done []fabric.Completion
	err  error // the first in done

	pending int // its operations, and holds
	ops     container.List[operation]
	signal  progress.Signal
	notify  bool
	context uint64 // for Notify

	canceling bool

	firstDone [1]fabric.Completion // so that a round of one needs no slice of its own
}

func (ch *channel) NewRequest() (fabric.Request, error) {
	ch.loop.Lock()
	defer ch.loop.Unlock()
	if ch.closed {
		return nil, failure("new request", fabric.ErrClosed)
	}
	r := &request{ch: ch}
	r.done = r.firstDone[:0]
	return r, nil
}

// add makes an operation part of the round.
func (r *request) add(o *operation) {
	o.request = r
	r.ops.Push(&o.inRequest)
	r.hold()
}

// remove undoes add. If it ends the round, the caller has its buffers back at once.
func (r *request) remove(o *operation) {
	o.request = nil
	r.ops.Remove(&o.inRequest)
	r.release()
}

// hold keeps the round from ending, until release.
func (r *request) hold() {
	r.pending++
	if r.pending == 1 {
		r.busy.Store(true)
	}
}

func (r *request) release() {
	r.pending--
	if r.pending > 0 {
		return
	}
	r.busy.Store(false)
	r.ch.loop.Wake(&r.signal)
	if r.notify {
		r.notify = false
		r.ch.raise(r.ch.sendCQ, fabric.Completion{Op: fabric.OpRequest, Context: r.context})
	}
}

// completion returns the place of the round's next completion.
func (r *request) completion(err error) *fabric.Completion {
	n := len(r.done)
	r.done = slices.Grow(r.done, 1)[:n+1]
	r.done[n].Err = err
	if err != nil && r.err == nil {
		r.err = err
	}
	return &r.done[n]
}

// Reached implements [progress.Condition].
func (r *request) Reached(uint64) bool { return r.pending == 0 }

func (r *request) Done() bool { return !r.busy.Load() }

func (r *request) Await(ctx context.Context) error {
	if r.Done() {
		return nil
	}
	loop := r.ch.loop
	loop.Lock()
	err := loop.Wait(ctx, &r.signal, r, 0)
	loop.Unlock()
	return waitFailure(ctx, "wait for request", err)
}

func (r *request) Wait(ctx context.Context) ([]fabric.Completion, error) {
	stopped := r.Await(ctx)
	if stopped != nil {
		r.Cancel()
		for !r.Done() {
			_ = r.Await(context.Background()) // fails only if it cannot sleep, and then this polls
		}
	}
	done, err := r.done, r.err
	r.done, r.err = done[:0], nil
	if cap(done) > container.Kept {
		r.done = r.firstDone[:0]
	}
	if stopped != nil && errors.Is(err, fabric.ErrCanceled) {
		err = stopped
	} else if stopped != nil && errors.Is(err, fabric.ErrUnconfirmed) {
		err = fmt.Errorf("%w: %w", stopped, err)
	}
	return done, err
}

func (r *request) Ended(to []fabric.Completion) []fabric.Completion {
	r.ch.loop.Lock()
	defer r.ch.loop.Unlock()
	return append(to, r.done...)
}

func (r *request) Cancel() {
	r.ch.loop.Lock()
	defer r.ch.loop.Unlock()
	var few [4]*operation
	ops := few[:0]
	for o := range r.ops.All() {
		ops = append(ops, o)
	}
	r.canceling = true
	cancelAll(ops)
	r.canceling = false
}

// errRecvCanceled ends every receive that Cancel stops. Its completion names the peer.
var errRecvCanceled = failure(fabric.OpRecv.String(), fabric.ErrCanceled)

func (r *request) Notify(context uint64) {
	r.ch.loop.Lock()
	defer r.ch.loop.Unlock()
	r.notify, r.context = true, context
	r.hold()
	r.release() // which raises the completion now, if the round has ended
}
