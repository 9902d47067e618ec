package progress

import (
	"context"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// Of the goroutines that wait on a loop, the newest leads: it polls, and then
// sleeps on the poller. The others follow: they sleep until their own condition
// holds, or until they are needed. lead.go says when that is.
//
//	         Wait                  a newer waiter comes
//	──────────────────▶ leading ───────────────────────▶ following
//	                    │   ▲ ◀─────────────────────────   │
//	     idle for Spin  ▼   │     it is called, or it stands by
//	                    parked    and nobody polls

// A Condition is what a goroutine waits for.
type Condition interface {
	// Reached reports whether a wait with this threshold is over.
	Reached(threshold uint64) bool
}

// A Signal holds the goroutines that sleep until one Condition changes.
type Signal struct {
	sleepers container.List[waiter]
}

// Watched reports whether Wake has anybody to wake.
func (s *Signal) Watched() bool { return !s.sleepers.Empty() }

// A Count is the simplest Condition, with its Signal.
type Count struct {
	Signal
	Value uint64
}

// Reached implements [Condition].
func (c *Count) Reached(threshold uint64) bool { return c.Value >= threshold }

// Increment adds 1 to a count, and wakes those for whom that is enough.
func (l *Loop) Increment(c *Count) {
	c.Value++
	l.Wake(&c.Signal)
}

type waiter struct {
	condition Condition
	threshold uint64
	signal    *Signal
	turn      uint64 // its number among all waits
	overtaken int    // times that others have polled while it led
	parked    bool   // or about to be
	called    bool   // to lead
	woken     bool   // since its wait is over, and has yet to run
	sleeper   Sleeper

	inSignal, inFollowers container.Node[waiter]
}

func (w *waiter) over() bool { return w.condition.Reached(w.threshold) }

type waiting struct {
	leadership
	idle  Idle
	spare container.Pool[waiter]

	parking      bool // a goroutine is inside park
	slept        bool // and has released the lock
	armAndUnlock func() bool
}

func (l *Loop) newWaiter() *waiter {
	w := l.waiting.spare.Get()
	if w == nil {
		w = &waiter{sleeper: l.scheduler.NewSleeper()}
		w.inSignal.Owner, w.inFollowers.Owner = w, w
	}
	return w
}

// Wait makes progress until the condition is reached, and releases the lock
// meanwhile. Whoever changes the condition must Wake the signal. The error is
// that of ctx, or of a sleep that failed.
func (l *Loop) Wait(ctx context.Context, s *Signal, c Condition, threshold uint64) error {
	l.AssertLocked()
	w := l.newWaiter()
	w.signal, w.condition, w.threshold, w.overtaken = s, c, threshold, 0
	l.takeLead(w)
	err := l.serve(ctx, w)
	l.leave(w)
	w.signal, w.condition = nil, nil
	l.waiting.spare.Put(w)
	return err
}

func (l *Loop) serve(ctx context.Context, w *waiter) (err error) {
	for !w.over() {
		if err != nil {
			return err
		}
		switch {
		case !l.mayLead(w):
			l.follow(ctx, w)
		case l.spin(ctx, w):
			err = l.park(ctx, w)
		}
		if err == nil && !w.over() {
			err = ctx.Err()
		}
	}
	return nil
}

// Wake wakes those who sleep on s and have no more reason to.
func (l *Loop) Wake(s *Signal) {
	if s.Watched() {
		l.wake(s)
	}
}

func (l *Loop) wake(s *Signal) {
	for w := range s.sleepers.All() {
		if w.over() {
			l.wakeWaiter(w)
		}
	}
}

// WakeOne is Wake for a change that one waiter will use up, where all on s wait for
// the same thing. The next call wakes another, also if this one has yet to run.
func (l *Loop) WakeOne(s *Signal) {
	if s.Watched() {
		l.wakeFirst(s)
	}
}

func (l *Loop) wakeFirst(s *Signal) {
	w := s.sleepers.First()
	s.sleepers.Remove(&w.inSignal)
	s.sleepers.Push(&w.inSignal)
	l.wakeWaiter(w)
}

func (l *Loop) wakeWaiter(w *waiter) {
	if w.parked {
		l.interrupt()
		return
	}
	if !w.woken {
		w.woken = true
		l.waiting.woken++
	}
	w.sleeper.Wake()
}

// WakeAll has every waiter look at its condition again.
func (l *Loop) WakeAll() {
	for w := range l.waiting.followers.All() {
		if w.over() {
			w.sleeper.Wake()
		}
	}
	if w := l.waiting.background; w != nil {
		w.sleeper.Wake()
	}
	l.WakePoller()
}

// spin polls until the wait is over or another leads, or until it has been idle
// for long enough, which it reports.
func (l *Loop) spin(ctx context.Context, w *waiter) (idle bool) {
	policy := &l.waiting.idle
	var spell Spell
	for {
		polls := l.polls + 1
		if l.Poll() {
			spell = Spell{polls: spell.polls}
			polls = max(polls, l.handlers.polls) // a handler is not another caller
		}
		if w.over() {
			return false
		}
		if l.waiting.woken > 0 {
			l.stepDown(w) // so that they can have this thread
			return false
		}
		if policy.Due(&spell) {
			if ctx.Err() != nil {
				return false
			}
			switch now := l.Now(); policy.Next(&spell, now) {
			case Sleep:
				return l.stillLeads(w, polls)
			case YieldThread:
				l.yield(&spell, now)
			case LookAround:
				l.lookAround(&spell, now)
			}
		} else if l.polls == polls && l.waiting.leader == w {
			continue
		}
		if w.over() || !l.stillLeads(w, polls) {
			return false
		}
	}
}

// lookAround gives way to goroutines that want a thread. Giving way with none there
// would only wake a spare thread, and so crowd the processors. Where there often are
// some, they may be running on a thread that shares this one's processor.
func (l *Loop) lookAround(spell *Spell, now time.Duration) {
	others := l.scheduler.OthersRunnable()
	if often := l.waiting.idle.Looked(spell, now, others); others {
		l.giveWay()
	} else if often {
		l.yield(spell, now)
	}
}

func (l *Loop) yield(spell *Spell, now time.Duration) {
	l.Unlock()
	l.scheduler.YieldThread()
	after := l.Now()
	l.Lock()
	l.waiting.idle.Yielded(spell, now, after)
}

// Crowded reports whether Go has one thread, which has lately had to share its processor.
// Where there are more, they are as likely to be the cause as other processes are.
func (l *Loop) Crowded() bool { return l.oneThread && l.waiting.idle.Crowded(l.clockRead) }

// park sleeps on the poller until a descriptor is ready, WakePoller, or the end of ctx.
func (l *Loop) park(ctx context.Context, w *waiter) error {
	ws, polls := &l.waiting, l.polls
	if ws.parking { // by an earlier leader, which has been interrupted and has yet to run
		l.giveWay()
		return nil
	}
	w.parked, ws.parking, ws.slept = true, true, false
	w.signal.sleepers.Push(&w.inSignal)
	start := l.Now()
	err := l.poller.Park(ctx, ws.armAndUnlock)
	if ws.slept {
		l.Lock()
		ws.idle.Slept(l.Now() - start)
	}
	w.signal.sleepers.Remove(&w.inSignal)
	w.parked, ws.parking, l.parked = false, false, false
	l.stillLeads(w, polls)
	return err
}

// armAndUnlock is the last look before a leader sleeps.
func (l *Loop) armAndUnlock() (asleep bool) {
	if !l.arm() {
		return false
	}
	l.waiting.slept, l.parked = true, true
	l.waiting.relieveStandby() // an idle loop needs no timer
	l.Unlock()
	return true
}
