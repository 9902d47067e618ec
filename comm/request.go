package comm

import (
	"context"
	"errors"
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

// endAll waits for the requests of a communicator that has stopped.
func (c *Comm) endAll(s *shelf) {
	for _, t := range c.pool.handedOut(s) {
		t.mu.Lock()
		if t.handedOut() {
			t.end(context.Background())
		}
		t.mu.Unlock()
	}
}

// Done makes progress without blocking, and reports whether the request has
// ended, so that Wait will return at once.
func (r Request) Done() bool {
	t := r.t
	if t == nil || t.comm.job.ep.Progress() != nil || t.use.Load() != r.use || t.tryEnd() {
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
	if r.t == nil {
		return Status{}, nil
	}
	c := r.t.comm
	status, fresh, err := r.collect(ctx)
	if !fresh {
		return Status{}, &fabric.OpError{Op: "wait", Err: invalid("the request was waited for already")}
	}
	c.recycle(r.t)
	if err != nil {
		c.spreadRevocation(err)
	}
	return status, err
}

// collect takes the result, and makes the transfer the caller's, if nobody has yet.
func (r Request) collect(ctx context.Context) (status Status, fresh bool, err error) {
	t := r.t
	if t.use.Load() == r.use { // or else the mutex may be held for long, by its next user
		t.mu.Lock()
		defer t.mu.Unlock()
	}
	if t.use.Load() != r.use {
		return Status{}, false, nil
	}
	t.end(ctx)
	status, err = t.status, t.err
	t.ended, t.status, t.err = false, Status{}, nil
	t.use.Add(1)
	return status, true, err
}

// WaitAll waits for every request, and returns their errors joined.
func WaitAll(ctx context.Context, requests ...Request) error {
	var errs []error
	for _, r := range requests {
		if _, err := r.Wait(ctx); err != nil {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
