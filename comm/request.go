package comm

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
)

// A Request is a message, an access to a window or a collective in flight. Call Wait once for each.
// The zero Request has ended, and succeeded.
//
// Several goroutines may call Await and Ready on one request at once. Wait, [WaitAll] and [WaitAny]
// use it up, so they must follow those calls.
type Request struct {
	t       *transfer
	use     uint64
	partner *partner
}

// A Request with no transfer is zero, or has one of these as its use.
const (
	sentAtOnce = iota + 1
	withNobody
)

// A transfer is the state of a message, an access or a non-blocking collective. It is
// used again and again, so that they allocate nothing.
type transfer struct {
	comm    *Comm
	request fabric.Request
	home

	message
	size int // in bytes: of its buffer, and then of what was moved
	strided
	collective
	watched
	observed bool // a receive whose bytes the profile lacks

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

// describe says what a transfer that has not ended waits for.
func (t *transfer) describe() string {
	if t.op == fabric.OpCollective {
		return t.comm.describeCollective()
	}
	return opName(t.op) + " " + t.comm.describe(t.message)
}

// hasEnded reports whether Wait would return at once. It makes no progress.
func (r Request) hasEnded() bool {
	switch t := r.t; {
	case t == nil || t.use.Load() != r.use:
		return true
	case t.op == fabric.OpCollective:
		return t.counted()
	}
	return r.t.request.Done()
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
	if r.t == nil {
		return true
	}
	done := r.poll()
	r.t.comm.job.observer.polled(done)
	return done
}

func (r Request) poll() bool {
	t := r.t
	if t.comm.ep.Progress() != nil || t.use.Load() != r.use || t.tryEnd() {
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
	var v *visit
	if r.t != nil {
		v = r.t.comm.begin("Wait")
	}
	status, _, err := r.wait(ctx, nil)
	v.end(0)
	return status, err
}

// Await waits for the request to end, and leaves its result for Wait. If ctx ends first, the
// error matches ctx's and says what is awaited, and the request goes on.
func (r Request) Await(ctx context.Context) error {
	t := r.t
	if t == nil || t.use.Load() != r.use {
		return nil
	}
	defer t.comm.begin("Await").end(0)
	if _, err := firstToEnd(ctx, []Request{r}); err != nil {
		return err
	}
	t.tryEnd()
	return nil
}

// wait is Wait. If ctx ends first it cancels the others too, and says so.
func (r Request) wait(ctx context.Context, others []Request) (status Status, canceled bool, err error) {
	if r.t == nil {
		if r.use == withNobody {
			status = fromNobody
		}
		return status, false, nil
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
	if t.notifies {
		t.watched = watched{}
	}
	if t.observed {
		t.observed = false
		t.comm.job.observer.received(t.size)
	}
	t.use.Add(1)
	return status, true, err
}

// WaitAll waits for every request, and returns their errors joined. If ctx ends
// first, it cancels all that are left at once, as in [Request.Wait].
func WaitAll(ctx context.Context, requests ...Request) error {
	var errs []error
	var v *visit
	if c := commOf(requests); c != nil {
		v = c.begin("WaitAll")
	}
	canceled := false
	for i, r := range requests {
		var rest []Request
		if !canceled {
			rest = requests[i+1:]
		}
		_, stopped, err := r.wait(ctx, rest)
		canceled = canceled || stopped
		if err != nil {
			errs = append(errs, err)
		}
	}
	v.end(0)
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
			t.comm.abandonCollective(cause)
		}
		t.mu.Unlock()
	}
}
