package comm

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/weft-fabric/weft/fabric"
)

// This file waits for whichever of several things ends first. A request that is watched
// has the handler called at its end, which raises one counter for the whole job.

// endedContext marks the handler's completions that say so. Below it is the ID of a selection, or 0.
const endedContext = 1 << 62

// endings counts the watched requests that have ended.
type endings struct {
	count  fabric.Counter
	drives bool // a goroutine may make progress for a select

	mu         sync.Mutex
	selections map[uint64]selection
	lastID     uint64
	driving    bool
}

// A selection is the channel from one request's Ready.
type selection struct {
	ready chan struct{}
	visit *visit
}

// watched is the part of a transfer that this file needs. It is zero unless there is a Request.
type watched struct {
	notifies bool
	ready    chan struct{}
}

var alreadyEnded = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Ready returns a channel that is closed when the request has ended, for a select. Call
// Wait afterwards. With both ManualProgress and SingleGoroutine, it is closed only inside other calls.
func (r Request) Ready() <-chan struct{} {
	if r.hasEnded() {
		return alreadyEnded
	}
	t := r.t
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.use.Load() != r.use {
		return alreadyEnded
	}
	if t.ready == nil {
		t.ready = make(chan struct{})
		t.notify(t.comm.job.endings.add(selection{t.ready, t.comm.begin("Ready")}))
	}
	return t.ready
}

// notify has endings.note called with id when t has ended, even if that is now. It needs t.mu.
func (t *transfer) notify(id uint64) {
	t.notifies = true
	if t.op != fabric.OpCollective {
		t.request.Notify(endedContext | id)
		return
	}
	t.comm.mu.Lock()
	defer t.comm.mu.Unlock()
	if t.counted() {
		t.comm.job.endings.note(id)
	} else {
		t.notice = endedContext | id
	}
}

func (e *endings) add(s selection) (id uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lastID++
	e.selections[e.lastID] = s
	if e.drives && !e.driving {
		e.driving = true
		go e.drive()
	}
	return e.lastID
}

// drive makes progress while a select may be waiting, which makes none.
func (e *endings) drive() {
	for {
		n, _ := e.count.Value()
		e.mu.Lock()
		e.driving = len(e.selections) > 0
		needed := e.driving
		e.mu.Unlock()
		if !needed {
			return
		}
		if e.count.Wait(context.Background(), n+1) != nil {
			e.endAll()
		}
	}
}

func (e *endings) note(id uint64) {
	if id != 0 {
		e.mu.Lock()
		e.end(id)
		e.mu.Unlock()
	}
	e.count.Add(1)
}

func (e *endings) end(id uint64) {
	if s, ok := e.selections[id]; ok {
		delete(e.selections, id)
		s.visit.end(0)
		close(s.ready)
	}
}

// endAll is for when no handler will be called any more.
func (e *endings) endAll() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for id := range e.selections {
		e.end(id)
	}
}

func (e *endings) selecting() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.selections) > 0
}

// WaitAny waits for one of the requests, sets it to zero, and returns its index and what its Wait
// returns. It passes over those that are zero. If all are, the index is -1.
//
// If ctx ends first, the index is -1 too, and the requests go on.
func WaitAny(ctx context.Context, requests []Request) (index int, _ Status, _ error) {
	if c := commOf(requests); c != nil {
		defer c.begin("WaitAny").end(0)
	}
	i, err := firstToEnd(ctx, requests)
	if i < 0 {
		return -1, Status{}, err
	}
	r := requests[i]
	requests[i] = Request{}
	status, _, err := r.wait(ctx, nil)
	return i, status, err
}

// firstToEnd waits for a request that is not zero to end, and returns its index or -1. It holds
// no request's mutex meanwhile, so it keeps no other goroutine from its context or its select.
func firstToEnd(ctx context.Context, requests []Request) (int, error) {
	c := commOf(requests)
	var err error
	for first := true; ; first = false {
		var before uint64
		if c != nil && !first {
			before, _ = c.job.endings.count.Value()
		}
		for i, r := range requests {
			if r != (Request{}) && r.hasEnded() {
				return i, nil
			}
		}
		switch {
		case c == nil:
			return -1, nil
		case err != nil:
			return -1, failed("wait", fmt.Errorf("%s: %w", describeAll(requests), err))
		case first:
			err = c.job.watch(requests)
		default:
			err = c.job.endings.count.Wait(ctx, before+1)
		}
	}
}

// commOf returns the communicator of some request, or nil if none needs waiting for.
func commOf(requests []Request) *Comm {
	for _, r := range requests {
		if r.t != nil {
			return r.t.comm
		}
	}
	return nil
}

func (j *job) watch(requests []Request) error {
	for _, r := range requests {
		t := r.t
		if t == nil {
			continue
		} else if t.comm.job != j {
			return invalid("the requests are of different worlds")
		}
		t.mu.Lock()
		if t.use.Load() == r.use && !t.notifies {
			t.notify(0)
		}
		t.mu.Unlock()
	}
	return nil
}

func describeAll(requests []Request) string {
	const shown = 16
	var list []string
	more := 0
	for _, r := range requests {
		if r.t != nil && len(list) == shown {
			more++
		} else if r.t != nil {
			list = append(list, r.t.describe())
		}
	}
	if more > 0 {
		list = append(list, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(list, "; ")
}
