package progress

import (
	"context"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// When a leader leaves, the newest follower is called to take its place. But a busy
// caller comes straight back, and would pay for waking an idle one in each of its
// waits. So once that has happened often, nobody is called. One goroutine stands
// by instead: it sleeps on a timer, and leads only if nobody has polled meanwhile.
//
// One poll may end many waits. Nobody leads until all of those goroutines have run,
// so they do not fight a poller for the lock, and what they send leaves together.
//
// The background goroutine of automatic progress is a waiter whose wait lasts as
// long as the loop. It is never called, and only ever stands by.

const (
	// standBack is the timer of the one that stands by. It takes over after up to
	// two such spells without a poll.
	standBack   = 500 * time.Microsecond
	quickReturn = 20 * time.Microsecond // a caller that waits again so soon needed no stand-in
	often       = 32
	timeEvery   = 16 // returns, of which one is timed once they are known to be quick
)

type leadership struct {
	leader       *waiter
	standby      *waiter
	standbyPolls uint64                 // the count of polls when its timer was set
	followers    container.List[waiter] // the last is the one to call
	woken        int                    // followers whose wait is over, and that have yet to run
	callers      int                    // in Wait
	turn         uint64
	leftAt       time.Duration // when a leader left others behind, if that is being timed
	quickTimes   int           // returns in a row that were quick

	background *waiter
	exited     Sleeper // woken when the background goroutine has ended
}

func (l *Loop) takeLead(w *waiter) {
	ws := &l.waiting
	ws.turn++
	ws.callers++
	w.turn = ws.turn
	if ws.woken == 0 {
		ws.leader = w
	}
	if ws.leftAt != 0 {
		ws.quickTimes++
		if l.Now()-ws.leftAt > quickReturn {
			ws.quickTimes = 0
		}
		ws.leftAt = 0
	}
}

// leave ends a caller's wait.
func (l *Loop) leave(w *waiter) {
	ws := &l.waiting
	ws.callers--
	if ws.callers > 0 && ws.leader == w && (ws.quickTimes < often || ws.turn%timeEvery == 0) {
		ws.leftAt = l.Now()
	}
	l.stepDown(w)
}

// outlasted reports whether many other waits have come and gone during this one.
func (ws *leadership) outlasted(w *waiter) bool { return ws.turn-w.turn >= often }

// standsBack reports whether others are likely to do the polling that w needs.
func (ws *leadership) standsBack(w *waiter) bool {
	return w == ws.background || w.overtaken >= often || ws.quickTimes >= often && ws.outlasted(w)
}

func (l *Loop) mayLead(w *waiter) bool {
	ws := &l.waiting
	if ws.leader == nil && ws.woken == 0 && !ws.standsBack(w) {
		ws.leader = w
	}
	return ws.leader == w
}

// stillLeads is asked when the lock has been free since the loop had made so many
// polls. A leader gives up if callers that do not wait are polling.
func (l *Loop) stillLeads(w *waiter, polls uint64) bool {
	ws := &l.waiting
	if ws.leader == w && l.polls != polls {
		w.overtaken++
		if ws.standsBack(w) {
			l.stepDown(w)
		}
	}
	return ws.leader == w
}

// stepDown sees to it that polling goes on without w.
func (l *Loop) stepDown(w *waiter) {
	ws := &l.waiting
	if ws.leader != w && ws.leader != nil {
		return
	}
	ws.leader = nil
	if ws.woken > 0 {
		return
	}
	next := ws.followers.Last()
	if next != nil && !ws.standsBack(next) {
		if !next.called {
			next.called = true
			next.sleeper.Wake()
		}
		return
	}
	if ws.background != nil && ws.background.signal.Watched() { // or else it is busy, perhaps in a handler
		next = ws.background
	}
	if next != nil && ws.standby == nil {
		ws.standby, ws.standbyPolls = next, l.polls
		next.sleeper.WakeAfter(standBack)
	}
}

// relieveStandby stops the timer of the one that stands by, if any does.
func (ws *leadership) relieveStandby() {
	if ws.standby != nil {
		ws.standby.sleeper.WakeAfter(0)
		ws.standby = nil
	}
}

// follow sleeps until the wait is over, ctx has ended, or w leads.
func (l *Loop) follow(ctx context.Context, w *waiter) {
	ws := &l.waiting
	w.signal.sleepers.Push(&w.inSignal)
	switch {
	case w == ws.background:
	case ws.outlasted(w):
		ws.followers.PushFront(&w.inFollowers)
	default:
		ws.followers.Push(&w.inFollowers)
	}
	if ws.leader == nil {
		l.stepDown(w)
	}

	for ws.leader != w && !w.over() && ctx.Err() == nil {
		timedOut := l.sleep(ctx, w) && ws.standby == w
		if w.woken {
			l.resume(w)
		}
		switch {
		case ws.leader == nil && w.called:
			ws.leader = w
		case ws.leader == nil && timedOut && l.polls == ws.standbyPolls:
			ws.leader, ws.quickTimes, w.overtaken = w, 0, 0
		case ws.standby == w && ws.leader != nil && l.parked:
			ws.relieveStandby()
		case ws.standby == w:
			ws.standbyPolls = l.polls
			w.sleeper.WakeAfter(standBack)
		}
		w.called = false
	}

	if ws.standby == w {
		ws.relieveStandby()
	}
	w.called = false
	if w != ws.background {
		ws.followers.Remove(&w.inFollowers)
	}
	w.signal.sleepers.Remove(&w.inSignal)
}

// resume is the first step of a follower that was woken because its wait is over.
func (l *Loop) resume(w *waiter) {
	ws := &l.waiting
	if ws.woken == 1 && l.HasDeferred() {
		l.FlushDeferred() // first, since it may wake w again
	}
	w.woken = false
	ws.woken--
	if ws.leader == nil && !w.over() { // another has taken what it was woken for
		l.stepDown(w)
	}
}

// sleep releases the lock until w is woken or, if it stands by, for a spell.
func (l *Loop) sleep(ctx context.Context, w *waiter) (timedOut bool) {
	l.Unlock()
	for w.sleeper.Sleep(ctx) {
		// A lock that is taken shows a busy caller, who need not be disturbed.
		if l.mu.TryLock() {
			return true
		}
		w.sleeper.WakeAfter(standBack)
	}
	l.Lock()
	return false
}

// untilClosed is the condition of the background goroutine.
type untilClosed struct{ loop *Loop }

func (c untilClosed) Reached(uint64) bool { return c.loop.closed }

func (l *Loop) startBackground() {
	ws, w := &l.waiting, l.newWaiter()
	w.signal, w.condition = new(Signal), untilClosed{l}
	ws.background, ws.leader, ws.exited = w, w, l.scheduler.NewSleeper()
	l.scheduler.Go(func() {
		defer ws.exited.Wake()
		l.Lock()
		for !l.closed {
			if err := l.serve(context.Background(), w); err != nil {
				l.log.Error("cannot sleep", "error", err)
				l.stepDown(w) // and so it polls by its timer
			}
		}
		l.Unlock()
	})
}

// Join waits for the background goroutine of a closed loop, if the loop is not nil. The
// lock must not be held.
func (l *Loop) Join() {
	if l != nil && !l.manual {
		l.waiting.exited.Sleep(context.Background())
	}
}
