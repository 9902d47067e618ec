package request

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
)

// A request is the adapter's [fabric.Request]. The adapter's mutex guards it while
// it is busy. Otherwise results is the caller's.
type request struct {
	fabric.UnsupportedRequest
	adapter *adapter

	busy    atomic.Bool // posts is not empty
	posts   list
	results []fabric.Completion

	starts uint64         // times that it became busy
	ends   fabric.Counter // times that it ceased to be
	ended  chan struct{}  // has a token after each, for when the endpoint has closed the counter

	notify        bool
	notifyContext uint64
}

func (a *adapter) NewRequest() (fabric.Request, error) {
	counter, err := a.ep.OpenCounter()
	if err != nil {
		return nil, err
	}
	return &request{adapter: a, ends: counter, ended: make(chan struct{}, 1)}, nil
}

func (r *request) add(p *post) {
	if r.posts.first == nil {
		r.starts++
		r.busy.Store(true)
	}
	r.posts.push(p, inRound)
}

func (r *request) remove(p *post) {
	r.posts.remove(p, inRound)
	if r.posts.first != nil {
		return
	}
	r.busy.Store(false)
	r.ends.Add(1)
	select {
	case r.ended <- struct{}{}:
	default:
	}
	r.notifyIfDone()
}

func (r *request) Done() bool { return !r.busy.Load() }

func (r *request) Await(ctx context.Context) error {
	if r.Done() || r.ends.Wait(ctx, r.starts) == nil {
		return nil
	}
	for !r.Done() { // the context has ended, or the endpoint's Close is about to end the round
		select {
		case <-r.ended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (r *request) Wait(ctx context.Context) ([]fabric.Completion, error) {
	stopped := r.Await(ctx)
	if stopped != nil {
		r.Cancel()
		_ = r.Await(context.Background()) // fails only with its context
	}
	results := r.results
	r.results = results[:0]
	if cap(results) > max(maxSpare, 4*len(results)) {
		r.results = nil
	}
	for i := range results {
		if err := results[i].Err; stopped != nil && errors.Is(err, fabric.ErrCanceled) {
			return results, stopped
		} else if stopped != nil && errors.Is(err, fabric.ErrUnconfirmed) {
			return results, fmt.Errorf("%w: %w", stopped, err)
		} else if err != nil {
			return results, err
		}
	}
	return results, nil
}

func (r *request) Ended(to []fabric.Completion) []fabric.Completion {
	r.adapter.mu.Lock()
	defer r.adapter.mu.Unlock()
	return append(to, r.results...)
}

func (r *request) Cancel() {
	r.adapter.mu.Lock()
	defer r.adapter.mu.Unlock()
	r.adapter.cancelAll(r.posts, inRound)
}

func (r *request) Notify(context uint64) {
	r.adapter.mu.Lock()
	defer r.adapter.mu.Unlock()
	r.notify, r.notifyContext = true, context
	r.notifyIfDone()
}

func (r *request) notifyIfDone() {
	if r.notify && r.posts.first == nil {
		r.notify = false
		r.adapter.raise(fabric.Completion{Op: fabric.OpRequest, Context: r.notifyContext})
	}
}
