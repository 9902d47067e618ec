package dispatch

import (
	"context"
	"sync"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

const (
	// linger is how long a worker with nothing to do keeps driving progress.
	// It outlasts the time for which automatic progress stands back.
	linger = 2 * time.Millisecond
	// maxNotices bounds the remote writes that await the handler. Nothing else
	// does, since they need no receive.
	maxNotices = 1 << 18
	// maxFailures is the number of errors awaiting the handler at which quiet posts
	// wait. Their caller hears of no success, and so cannot bound them itself.
	maxFailures = 1 << 14
	// keptQueue is the capacity that the queue may keep when it is empty.
	keptQueue = 1 << 10
)

// A runner starts handlers one after another. At most one goroutine, the worker,
// has the right to start them. A handler that blocks gives that right up.
type runner struct {
	cfg     Config
	ep      fabric.Endpoint
	ctx     context.Context
	cancel  context.CancelFunc
	wakeups fabric.Counter // an idle worker waits on it

	mu            sync.Mutex
	queue         []fabric.Completion
	head          int                  // the first in queue that has not started
	notices       int                  // remote writes in queue
	failures      int                  // errors in queue
	fewerFailures chan struct{}        // set while there are maxFailures, and closed after
	disconnecting map[fabric.Peer]bool // peers that passed maxNotices, and are being disconnected
	working       bool                 // there is a worker
	idle          bool                 // it waits for a wake-up
	idles         uint64               // times that a worker became idle
	timer         *time.Timer
	current       *turn // the handler that the worker runs
	blocked       int
	stalled       bool
	quiet         chan struct{} // if set, is closed when no handler runs or is due
}

// A turn is one run of the handler, and is its context.
type turn struct {
	context.Context
	r     *runner
	stuck int // its calls that wait with MaxBlocked reached
}

type turnKey struct{}

// turnOf returns the turn of the handler that passed ctx, or nil.
func turnOf(ctx context.Context) *turn {
	t, _ := ctx.Value(turnKey{}).(*turn)
	return t
}

// Value implements [context.Context].
func (t *turn) Value(key any) any {
	if key == (turnKey{}) {
		return t
	}
	return t.Context.Value(key)
}

func newRunner(ep fabric.Endpoint, cfg Config) (*runner, error) {
	wakeups, err := ep.OpenCounter()
	if err != nil {
		return nil, err
	}
	r := &runner{cfg: cfg, ep: ep, wakeups: wakeups, disconnecting: map[fabric.Peer]bool{}}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.timer = time.AfterFunc(time.Hour, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.wakeWorker()
	})
	r.timer.Stop()
	return r, nil
}

func (r *runner) add(c fabric.Completion) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c.Op == fabric.OpRemoteWrite {
		if r.notices == maxNotices || r.disconnecting[c.Peer] {
			r.disconnect(c.Peer)
			return
		}
		r.notices++
	}
	if c.Err != nil {
		r.failures++
		if r.failures == maxFailures {
			r.fewerFailures = make(chan struct{})
		}
	}
	if len(r.queue) == cap(r.queue) && r.head >= len(r.queue)/2 {
		r.queue, r.head = r.queue[:copy(r.queue, r.queue[r.head:])], 0
	}
	r.queue = append(r.queue, c)
	r.wakeWorker()
	r.startWorker()
}

// disconnect breaks the link to a peer whose notice is dropped, so that both sides know.
func (r *runner) disconnect(peer fabric.Peer) {
	if r.disconnecting[peer] {
		return
	}
	r.disconnecting[peer] = true
	go func() {
		_ = r.ep.Disconnect(peer) // fails only if the peer or the endpoint is gone
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.disconnecting, peer)
	}()
}

func (r *runner) wakeWorker() {
	if r.idle {
		r.idle = false
		r.wakeups.Add(1)
	}
}

func (r *runner) startWorker() {
	if !r.working && r.head < len(r.queue) {
		r.working = true
		go r.work()
	}
}

func (r *runner) whenQuiet() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.quiet == nil {
		r.quiet = make(chan struct{})
	}
	quiet := r.quiet
	r.noteQuiet()
	return quiet
}

func (r *runner) noteQuiet() {
	if r.quiet != nil && !r.working && r.blocked == 0 {
		close(r.quiet)
		r.quiet = nil
	}
}

func (r *runner) work() {
	var t *turn
	defer func() {
		if t != nil && r.finish(t) { // the handler called runtime.Goexit, or panicked
			r.mu.Lock()
			defer r.mu.Unlock()
			r.working = false
			r.startWorker()
			r.noteQuiet()
		}
	}()
	for {
		var c fabric.Completion
		t, c = r.next()
		if t == nil {
			return
		}
		r.cfg.Handler(t, c)
		if !r.finish(t) {
			t = nil
			return
		}
	}
}

// next gives the worker a completion, or dismisses it.
func (r *runner) next() (*turn, fabric.Completion) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.head == len(r.queue) {
		r.idle = true
		r.idles++
		idles := r.idles
		r.timer.Reset(linger)
		r.mu.Unlock()
		_ = r.wakeups.Wait(r.ctx, idles) // an error means closed: no reason to linger
		r.mu.Lock()
		r.idle = false
	}
	if r.head == len(r.queue) {
		r.working = false
		r.noteQuiet()
		return nil, fabric.Completion{}
	}
	// A turn is never reused: a goroutine that a handler started may keep it.
	r.current = &turn{Context: r.ctx, r: r}
	return r.current, r.pop()
}

func (r *runner) pop() fabric.Completion {
	c := r.queue[r.head]
	r.head++
	if r.head == len(r.queue) {
		r.queue, r.head = r.queue[:0], 0
		if cap(r.queue) > keptQueue {
			r.queue = nil
		}
	}
	if c.Op == fabric.OpRemoteWrite {
		r.notices--
	}
	if c.Err != nil {
		if r.failures == maxFailures {
			close(r.fewerFailures)
			r.fewerFailures = nil
		}
		r.failures--
	}
	return c
}

// awaitFewerFailures waits while maxFailures errors await the handler. The handler
// that the worker runs does not wait, since the errors are waiting for it.
func (r *runner) awaitFewerFailures(ctx context.Context) error {
	r.mu.Lock()
	fewer, current := r.fewerFailures, r.current
	r.mu.Unlock()
	if fewer == nil {
		return nil
	}
	if t := turnOf(ctx); t != nil {
		if t == current {
			return nil
		}
		var resume func()
		ctx, resume = t.block(ctx)
		defer resume()
	}
	select {
	case <-fewer:
		return nil
	case <-ctx.Done():
		return whyEnded(ctx)
	case <-r.ctx.Done():
		return fabric.ErrClosed
	}
}

// finish ends a turn, and reports whether its goroutine is now the worker.
func (r *runner) finish(t *turn) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current == t {
		r.current = nil
		return true
	}
	r.stalled = false
	if r.current != nil && r.current.stuck > 0 {
		r.current = nil // it takes t's place among the blocked
		return true
	}
	r.blocked--
	if r.working {
		return false
	}
	r.working = true
	return true
}

// block lets dispatch go on without t, if the bound allows. It returns the
// context to wait with, and a function to call afterwards.
func (t *turn) block(ctx context.Context) (context.Context, func()) {
	r := t.r
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current != t {
		return ctx, func() {}
	}
	if r.blocked < r.cfg.MaxBlocked {
		r.blocked++
		r.current, r.working = nil, false
		r.startWorker()
		return ctx, func() {}
	}

	ctx, cancel := context.WithCancelCause(ctx)
	if r.stalled {
		cancel(ErrStalled)
		return ctx, func() {}
	}
	t.stuck++
	timer := time.AfterFunc(r.cfg.StallTimeout, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.current == t && ctx.Err() == nil {
			r.stalled = true
			cancel(ErrStalled)
		}
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
		r.mu.Lock()
		defer r.mu.Unlock()
		t.stuck--
	}
}
