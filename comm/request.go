package comm

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
)

// A Request is a send, receive or collective in flight. Call Wait once for each.
// The zero Request has ended, and succeeded.
type Request struct {
	t       *transfer
	use     uint64
	partner *partner
}

// A transfer is the state of a send, a receive or a non-blocking collective. It is
// used again and again, so that they allocate nothing.
type transfer struct {
	comm    *Comm
	request fabric.Request
	home

	message
	size int // of a send, in bytes
	collective

	// use rises when a Request is handed out, and again when it has been waited for.
	// In between it is odd, and mu guards the transfer and the waiting on it.
	// Otherwise the transfer belongs to whoever took it from the pool.
	use    atomic.Uint64
	mu     sync.Mutex
	ended  bool // with this result
	status Status
	err    error
}

func (t *transfer) handOut() Request { return Request{t: t, partner: t.partner, use: t.use.Add(1)} }

func (t *transfer) handedOut() bool { return t.use.Load()%2 == 1 }

// end waits for the result, and keeps it.
func (t *transfer) end(ctx context.Context) {
	switch {
	case t.ended:
	case t.op == fabric.OpCollective:
		t.status, t.err = Status{}, t.comm.awaitCollective(ctx, &t.collective)
	default:
		t.status, t.err = t.comm.await(ctx, t)
	}
	t.ended = true
}

// tryEnd is end if that would return at once, and reports whether it would. It leaves
// alone a transfer that another goroutine is ending.
func (t *transfer) tryEnd() bool {
	if !t.mu.TryLock() {
		return false
	}
	defer t.mu.Unlock()
	switch {
	case !t.handedOut() || t.ended:
		return true
	case t.op == fabric.OpCollective && !t.counted():
		return false
	case t.op != fabric.OpCollective && !t.request.Done():
		return false
	}
	t.end(context.Background())
	return true
}

// endAll waits for the requests of a communicator that has stopped, and shows each to ended.
func (c *Comm) endAll(s *shelf, ended func(*transfer)) {
	for _, t := range c.pool.handedOut(s) {
		t.mu.Lock()
		if t.handedOut() {
			t.end(context.Background())
			ended(t)
		}
		t.mu.Unlock()
	}
}

// Done makes progress without blocking, and reports whether the request has
// ended, so that Wait will return at once.
func (r Request) Done() bool {
	t := r.t
	if t == nil || t.comm.ep.Progress() != nil || t.use.Load() != r.use || t.tryEnd() {
		return true
	}
	if r.partner != nil && r.partner.gone.Load() != nil {
		t.comm.reviewLater(r.partner) // a review may have found tryEnd in its way
	}
	return t.use.Load() != r.use
}

// Wait waits for the request to end, and gives its buffers back. The Status is
// for a receive.
//
// If ctx ends first, Wait cancels the request and returns ctx's error, unless
// it is too late and the request succeeds. A cancelled send or receive had no
// effect. Cancelling a collective revokes the communicator.
func (r Request) Wait(ctx context.Context) (Status, error) {
	status, _, err := r.wait(ctx, nil)
	return status, err
}

// wait is Wait. If ctx ends first it cancels the others too, and says so.
func (r Request) wait(ctx context.Context, others []Request) (status Status, canceled bool, err error) {
	if r.t == nil {
		return Status{}, false, nil
	}
	c := r.t.comm
	status, fresh, err := r.collect(ctx, others, &canceled)
	if !fresh {
		return Status{}, false, &fabric.OpError{Op: "wait", Err: invalid("the request was waited for already")}
	}
	c.recycle(r.t)
	if err != nil {
		c.spreadRevocation(ctx, err)
	}
	return status, canceled, err
}

// collect takes the result, and makes the transfer the caller's, if nobody has yet.
func (r Request) collect(ctx context.Context, others []Request, canceled *bool) (status Status, fresh bool, err error) {
	t := r.t
	if t.use.Load() == r.use { // or else the mutex may be held for long, by its next user
		t.mu.Lock()
		defer t.mu.Unlock()
	}
	if t.use.Load() != r.use {
		return Status{}, false, nil
	}
	if len(others) > 0 && t.expires(ctx) {
		cancelAll(others, ctx.Err())
		*canceled = true
	}
	t.end(ctx)
	status, err = t.status, t.err
	t.ended, t.status, t.err = false, Status{}, nil
	t.use.Add(1)
	return status, true, err
}

// WaitAll waits for every request, and returns their errors joined. If ctx ends
// first, it cancels all that are left at once, as in [Request.Wait].
func WaitAll(ctx context.Context, requests ...Request) error {
	var errs []error
	canceled := false
	for i, r := range requests {
		var rest []Request
		if !canceled {
			rest = requests[i+1:]
		}
		_, stopped, err := r.wait(ctx, rest)
		if canceled = canceled || stopped; err != nil {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// expires waits for the end of t, and reports whether that of ctx came first.
func (t *transfer) expires(ctx context.Context) bool {
	switch {
	case t.ended:
		return false
	case t.op == fabric.OpCollective:
		return t.ends.Wait(ctx, t.uses) != nil && ctx.Err() != nil
	}
	return t.request.Await(ctx) != nil && ctx.Err() != nil
}

// cancelAll goes from the last request to the first, so that the end of one does not
// start another. It leaves alone any that another goroutine is ending.
func cancelAll(requests []Request, cause error) {
	for _, r := range slices.Backward(requests) {
		t := r.t
		if t == nil || !t.mu.TryLock() {
			continue
		}
		switch {
		case t.use.Load() != r.use || t.ended:
		case t.op != fabric.OpCollective:
			t.request.Cancel()
		case !t.counted():
			t.comm.group.Revoke(cause)
		}
		t.mu.Unlock()
	}
}
