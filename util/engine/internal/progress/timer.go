package progress

import (
	"container/heap"
	"time"
)

// A Timer calls a function once, from a poll.
type Timer struct {
	loop  *Loop
	fire  func()
	when  time.Duration
	index int // in the loop's heap, from 1; 0 if stopped
}

// NewTimer returns a stopped timer.
func (l *Loop) NewTimer(fire func()) *Timer { return &Timer{loop: l, fire: fire} }

// When is the time that the last Reset set.
func (t *Timer) When() time.Duration { return t.when }

// Running reports whether the timer is yet to fire. A nil timer is not.
func (t *Timer) Running() bool { return t != nil && t.index != 0 }

// Reset makes the timer fire after d.
func (t *Timer) Reset(d time.Duration) {
	const longest = 100 * 365 * 24 * time.Hour // so that the sum cannot overflow
	l := t.loop
	l.AssertLocked()
	t.when = l.Now() + min(max(d, 1), longest)
	if t.Running() {
		heap.Fix(&l.timers, t.index-1)
	} else {
		heap.Push(&l.timers, t)
	}
	l.timersChanged()
}

// Stop keeps the timer from firing. It does nothing to a nil or stopped timer.
func (t *Timer) Stop() {
	if t.Running() {
		heap.Remove(&t.loop.timers, t.index-1)
		t.loop.timersChanged()
	}
}

// NextTimer is the time at which the first timer fires, or 0 if none is running.
func (l *Loop) NextTimer() time.Duration {
	if len(l.timers) == 0 {
		return 0
	}
	return l.timers[0].when
}

// timersChanged tells the kernel only if somebody sleeps: a poller reads the clock.
func (l *Loop) timersChanged() {
	if l.parked || l.armed != 0 {
		l.setAlarm()
	}
}

func (l *Loop) setAlarm() { l.poller.SetAlarm(l.NextTimer(), l.Now()) }

func (l *Loop) fireTimers(now time.Duration) {
	for len(l.timers) > 0 && l.timers[0].when <= now {
		t := l.timers[0]
		t.Stop()
		t.fire()
	}
}

type timerHeap []*Timer

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].when < h[j].when }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i+1, j+1
}

func (h *timerHeap) Push(x any) { // any: as container/heap demands
	t := x.(*Timer)
	*h = append(*h, t)
	t.index = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.index = nil, 0
	*h = (*h)[:last]
	return t
}
