package dispatch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
)

// A span says how long a call lasts.
type span bool

const (
	untilPosted span = false
	untilEnded  span = true
)

// blockingContext is the Context of every blocking call, out of the reach of Cancel.
const blockingContext = MaxContext + 1

// A call is what the calls of every kind have in common. It lives on the caller's
// stack: begin, then the post, then finish.
type call struct {
	span    span
	kind    fabric.Op
	peer    fabric.Peer
	context uint64
	flags   fabric.Flags
	counted bool // the op has a Counter
	named   bool // the op has a Request of the caller's
	request *pooledRequest
}

func (c *call) quiet() bool { return c.counted || c.flags&(fabric.Quiet|fabric.Inject) != 0 }

func (c *call) error(cause error) error {
	return &fabric.OpError{Op: c.kind.String(), Peer: c.peer, Err: cause}
}

// opFields returns the Context, Flags and Request to post with.
func (c *call) opFields() (uint64, fabric.Flags, fabric.Request) {
	if c.span == untilPosted {
		return c.context, c.flags | fabric.Detach, c.request.Request
	}
	return blockingContext, c.flags, c.request.Request
}

// begin checks a call, and gives it a request.
func (d *Dispatcher) begin(ctx context.Context, c *call) (err error) {
	switch {
	case c.named || c.flags&fabric.Detach != 0:
		return invalid(c.kind.String(), "a dispatcher takes no Request or Detach: it does the waiting itself")
	case c.span == untilEnded && (c.quiet() || c.flags&fabric.Multi != 0):
		return invalid(c.kind.String(), "a blocking call takes no Counter, Quiet, Inject or Multi: post the operation instead")
	case c.span == untilPosted && d.handlers == nil && c.flags&fabric.Discard == 0:
		return invalid(c.kind.String(), "a post needs Config.Handler, to take its completion")
	case c.span == untilPosted && c.context > MaxContext:
		return invalid(c.kind.String(), "Context is above dispatch.MaxContext")
	case d.closed.Load() || ctx.Err() != nil:
		return c.error(d.whyStopped(ctx))
	}
	if c.quiet() && d.handlers != nil {
		if err := d.handlers.awaitFewerFailures(ctx); err != nil {
			return c.error(err)
		}
	}
	c.request, err = d.requests.get(d.ch)
	return err
}

// finish waits for a call, unless its post was refused. If result is not nil, it
// gets the completion.
func (d *Dispatcher) finish(ctx context.Context, c *call, refusal error, result *fabric.Completion) error {
	if refusal != nil {
		d.requests.put(c.request)
		return refusal
	}
	if !c.request.Done() {
		if t := turnOf(ctx); t != nil {
			// Many operations end in one step of progress, and that is not blocking.
			_ = d.ep.Progress() // an error is one that the wait meets again
			if !c.request.Done() {
				var resume func()
				ctx, resume = t.block(ctx)
				defer resume()
			}
		}
	}
	// A post that found room has no completion here. Any other call has one.
	completions, err := c.request.Wait(ctx)
	if len(completions) > 0 {
		if err != nil {
			err = d.explain(ctx, c, completions[0].Err)
		}
		if result != nil {
			*result = completions[0]
			result.Context, result.Err = c.context, err
		}
	}
	d.requests.put(c.request)
	return err
}

// explain adds the reason to the error of an operation that was cancelled.
func (d *Dispatcher) explain(ctx context.Context, c *call, err error) error {
	switch {
	case errors.Is(err, fabric.ErrCanceled):
		return c.error(d.whyStopped(ctx))
	case errors.Is(err, fabric.ErrUnconfirmed) && (d.closed.Load() || ctx.Err() != nil):
		return c.error(fmt.Errorf("%w: %w", d.whyStopped(ctx), fabric.ErrUnconfirmed))
	}
	return err
}

// whyStopped says what ended a call early.
func (d *Dispatcher) whyStopped(ctx context.Context) error {
	switch {
	case d.closed.Load():
		return fabric.ErrClosed
	case ctx.Err() == nil:
		return fabric.ErrCanceled
	}
	return whyEnded(ctx)
}

func whyEnded(ctx context.Context) error {
	if errors.Is(context.Cause(ctx), ErrStalled) {
		return ErrStalled
	}
	return ctx.Err()
}

type pooledRequest struct{ fabric.Request }

// A requestPool keeps one request for good, so that a lone caller never allocates.
// The garbage collector takes the rest once they are unused.
type requestPool struct {
	first atomic.Pointer[pooledRequest]
	rest  sync.Pool
}

func (p *requestPool) get(ch fabric.Channel) (*pooledRequest, error) {
	if r := p.first.Swap(nil); r != nil {
		return r, nil
	}
	if r, ok := p.rest.Get().(*pooledRequest); ok {
		return r, nil
	}
	r, err := ch.NewRequest()
	return &pooledRequest{r}, err
}

func (p *requestPool) put(r *pooledRequest) {
	if !p.first.CompareAndSwap(nil, r) {
		p.rest.Put(r)
	}
}
