package progress

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// handlers holds completions until a poll hands them over, one at a time and
// without the lock.
type handlers struct {
	queue   container.Queue[event]
	errors  int // among those in the queue
	running bool
	ran     uint64
	polls   uint64 // the loop's count when they last ended, which includes any polls of theirs
}

type event struct {
	handler func(fabric.Completion)
	fabric.Completion
}

// Handle returns the place of a completion that a poll will give to the handler.
// The caller fills in every field but Err.
func (l *Loop) Handle(handler func(fabric.Completion), err error) *fabric.Completion {
	e := l.handlers.queue.Push()
	e.handler, e.Err = handler, err
	if err != nil {
		l.handlers.errors++
	}
	if !l.polling {
		l.WakePoller()
	}
	return &e.Completion
}

// UnhandledErrors is the number of errors that wait for their handlers.
func (l *Loop) UnhandledErrors() int { return l.handlers.errors }

// InHandlers reports whether some goroutine is running handlers.
func (l *Loop) InHandlers() bool { return l.handlers.running }

// runHandlers runs those that are due now, unless another goroutine is at it.
func (l *Loop) runHandlers() bool {
	h := &l.handlers
	if h.running {
		return false
	}
	h.running = true
	defer l.recoverHandlers(h.ran + uint64(h.queue.Len()))
	for n := h.queue.Len(); n > 0; n-- {
		e := *h.queue.At(0)
		h.queue.Drop(1)
		if e.Err != nil {
			h.errors--
		}
		l.Unlock()
		e.handler(e.Completion)
		l.Lock()
		h.ran++
	}
	h.running, h.polls = false, l.polls
	if len(l.deferred) > 0 && !l.closed {
		// The caller may not poll again soon, and did not make these posts.
		l.FlushDeferred()
	}
	if h.queue.Len() > 0 || len(l.deferred) > 0 {
		l.WakePoller()
	}
	return true
}

// recoverHandlers keeps the loop usable while a handler's panic goes on up.
// The lock is held if, and only if, all the handlers returned.
func (l *Loop) recoverHandlers(want uint64) {
	if l.handlers.ran == want {
		return
	}
	l.Lock()
	l.handlers.ran++
	l.handlers.running = false
	l.stepDown(l.waiting.leader)
	l.WakePoller()
	l.Unlock()
}

// FinishHandlers returns when every completion queued so far has been handled.
func (l *Loop) FinishHandlers() {
	h := &l.handlers
	want := h.ran + uint64(h.queue.Len())
	if h.running {
		want++
	}
	for h.ran < want {
		if !l.runHandlers() {
			l.giveWay()
		} else if h.queue.Len() == 0 {
			return
		}
	}
}
