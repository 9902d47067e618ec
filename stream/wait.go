package stream

import (
	"context"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// A waiter is the place where one goroutine at a time waits. It waits on a counter,
// so the endpoint decides who polls and who sleeps. The mux's mutex guards it.
type waiter struct {
	wakeups fabric.Counter
	waits   uint64 // each is ended by one wake-up
	waiting bool

	deadline time.Time
	timer    *time.Timer
	expired  bool
}

// wake ends the wait, if there is one.
func (w *waiter) wake() {
	if w.waiting {
		w.waiting = false
		w.wakeups.Add(1)
	}
}

// wait releases m.mu until w is woken, or the endpoint is closed.
func (m *Mux) wait(w *waiter) {
	var err error
	if w.wakeups == nil {
		w.wakeups, err = m.ep.OpenCounter()
	}
	if err == nil {
		m.posted = 0
		w.waiting = true
		w.waits++
		m.waiting++
		m.mu.Unlock()
		err = w.wakeups.Wait(context.Background(), w.waits)
		m.mu.Lock()
		m.waiting--
	}
	if err != nil {
		m.collapse(err)
	}
}

// setDeadline makes w expire at t, or never if t is zero.
func (m *Mux) setDeadline(w *waiter, t time.Time) {
	w.deadline, w.expired = time.Time{}, false
	if t.IsZero() {
		if w.timer != nil {
			w.timer.Stop()
		}
		return
	}
	now := time.Now()
	left := t.Sub(now)
	if left <= 0 {
		w.expired = true
		w.wake()
		return
	}
	w.deadline = now.Add(left) // on the monotonic clock, as the timer is
	if w.timer != nil {
		w.timer.Reset(left)
		return
	}
	w.timer = time.AfterFunc(left, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if !w.deadline.IsZero() && !time.Now().Before(w.deadline) {
			w.expired = true
			w.wake()
		}
	})
}

// linger waits on w until done reports true, for at most the limit.
func (m *Mux) linger(w *waiter, limit time.Duration, done func() bool) bool {
	if done() {
		return true
	}
	m.setDeadline(w, time.Now().Add(limit))
	for !done() && !w.expired {
		m.wait(w)
	}
	m.setDeadline(w, time.Time{})
	return done()
}
