// Package progress holds the lock that guards a group of endpoints, and all that
// drives them: polling, timers, handlers, waiting, and the background goroutine.
//
// Unless it says otherwise, a method is called with the loop's lock held.
package progress

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// A poll that finds nothing must cost a few nanoseconds, so it seldom reads the
// clock, and more seldom asks epoll.
const (
	clockStride = 64                     // polls between two readings of the clock
	slowCaller  = 200 * time.Microsecond // a longer gap between readings makes every poll read it
	epollEvery  = 50 * time.Microsecond  // between two calls of epoll while it has nothing
	keenPolls   = 16                     // polls that ask epoll after it had something
	sweepEvery  = time.Millisecond       // between two thorough polls
)

// A Source is something that polls look at. Its methods are those of engine.Port.
type Source interface {
	Poll(thorough bool) bool
	Arm() bool
}

// Config configures a loop.
type Config struct {
	Manual    bool          // start no background goroutine
	Unlocked  bool          // calls never overlap, so take no lock
	Spin      time.Duration // see Idle
	Scheduler Scheduler
	Log       *slog.Logger
}

// A Loop drives the endpoints of the completion queues that share it.
type Loop struct {
	mu        sync.Mutex
	contended atomic.Int32 // goroutines that are waiting for mu
	unlocked  bool
	manual    bool
	closed    bool
	polling   bool // inside Poll
	unsettled bool // dirty or jobs may hold something
	parked    bool // a goroutine sleeps on the poller, and trusts the sources to stay armed
	armed     int  // descriptors whose owners do the same

	polls     uint64
	countdown int // polls until the clock is read
	sources   []Source
	handlers  handlers

	dirty    []*Output // to flush when this call ends
	deferred []*Output // to flush at the next poll
	jobs     []func()

	// For MayDefer.
	oneThread                 bool
	deferredAt, cautiousUntil time.Duration
	run                       run

	clockRead, epollAsked, swept time.Duration // when each was last done
	keen                         int           // polls that are still to ask epoll

	scheduler   Scheduler
	poller      Poller
	timers      timerHeap
	descriptors []*Descriptor
	waiting     waiting
	log         *slog.Logger

	// Buffers is for all who hold the lock.
	Buffers container.Buffers
}

// New returns a loop, which is running unless it is manual. It needs no lock.
func New(cfg Config) (*Loop, error) {
	poller, err := cfg.Scheduler.NewPoller()
	if err != nil {
		return nil, err
	}
	l := &Loop{manual: cfg.Manual, unlocked: cfg.Unlocked, scheduler: cfg.Scheduler, poller: poller, log: cfg.Log}
	l.waiting.idle, l.oneThread = Idle{Spin: cfg.Spin}, cfg.Scheduler.Threads() == 1
	l.waiting.armAndUnlock = l.armAndUnlock
	if !l.manual {
		l.startBackground()
	}
	return l, nil
}

// Manual and Unlocked are as configured. They need no lock.
func (l *Loop) Manual() bool   { return l.manual }
func (l *Loop) Unlocked() bool { return l.unlocked }

// Now is the time on a monotonic clock. It needs no lock.
func (l *Loop) Now() time.Duration { return l.scheduler.Now() }

// Polls counts the polls so far.
func (l *Loop) Polls() uint64 { return l.polls }

// Polling reports whether the caller is inside a poll, or a flush that stands for one.
func (l *Loop) Polling() bool { return l.polling }

// Closed reports whether Close has been called.
func (l *Loop) Closed() bool { return l.closed }

// Close stops the loop. Join must follow.
func (l *Loop) Close() {
	l.closed = true
	l.WakeAll()
	l.poller.Close()
}

// Lock takes the lock.
func (l *Loop) Lock() {
	if !l.unlocked {
		l.acquire()
	}
}

func (l *Loop) acquire() {
	if !l.mu.TryLock() {
		l.contended.Add(1)
		l.mu.Lock()
		l.contended.Add(-1)
	}
}

// Unlock does the work that the call has left, and releases the lock.
func (l *Loop) Unlock() {
	if l.unsettled || !l.unlocked {
		l.settleAndRelease()
	}
}

//go:noinline
func (l *Loop) settleAndRelease() { // apart, so that Unlock is inlined
	if l.unsettled {
		l.Settle()
	}
	if !l.unlocked {
		l.mu.Unlock()
	}
}

// AssertLocked panics if nobody holds the lock. It does so only under the build
// tag weftcheck, and otherwise costs nothing.
func (l *Loop) AssertLocked() {
	if checking && !l.unlocked && l.mu.TryLock() {
		l.mu.Unlock()
		panic("weft: the loop's lock is not held")
	}
}

// giveWay lets other goroutines have the lock and the processor. Without it a
// poller would take the lock back before a waiting one has woken.
func (l *Loop) giveWay() {
	l.Unlock()
	l.scheduler.YieldGoroutine()
	l.Lock()
}

// Add has polls look at a source.
func (l *Loop) Add(s Source) { l.sources = append(l.sources, s) }

// Remove undoes Add, if it was called.
func (l *Loop) Remove(s Source) {
	if i := slices.Index(l.sources, s); i >= 0 {
		l.sources = slices.Delete(l.sources, i, i+1)
	}
}

// Sources is the number of sources.
func (l *Loop) Sources() int { return len(l.sources) }

// Poller holds the descriptors that polls serve. It needs no lock.
func (l *Loop) Poller() Poller { return l.poller }

// Poll looks once at all that may have work, and reports whether any had. It may
// release the lock meanwhile.
func (l *Loop) Poll() (busy bool) {
	l.AssertLocked()
	l.polls++
	l.countdown--
	thorough := false
	if l.countdown <= 0 || l.parked || l.armed|len(l.deferred)|int(l.contended.Load()) != 0 {
		busy, thorough = l.beginPoll()
	}
	l.polling = true
	for _, s := range l.sources {
		if s.Poll(thorough) {
			busy = true
		}
	}
	if l.unsettled || l.armed != 0 || l.handlers.queue.Len() != 0 {
		return l.endPoll() || busy
	}
	l.polling = false
	return busy
}

func (l *Loop) beginPoll() (busy, thorough bool) {
	if l.contended.Load() > 0 {
		l.giveWay()
	}
	if l.closed {
		return false, false
	}
	l.polling = true
	l.interrupt() // polling undoes the arming
	if len(l.deferred) > 0 {
		l.FlushDeferred()
		busy = true
	}
	if l.countdown > 0 {
		return busy, false
	}

	now := l.Now()
	slow := now-l.clockRead > slowCaller
	l.clockRead = now
	if l.keen > 0 || now-l.epollAsked >= epollEvery {
		l.epollAsked, l.keen = now, max(l.keen-1, 0)
		if l.poller.Poll() {
			l.keen, busy = keenPolls, true
		}
		l.fireTimers(now)
	}
	l.countdown = clockStride
	if slow || l.keen > 0 {
		l.countdown = 1
	}
	if now-l.swept >= sweepEvery {
		l.swept, thorough = now, true
		l.oneThread = l.scheduler.Threads() == 1
	}
	return busy, thorough
}

// endPoll sends and hands over what a poll has left, and reports whether a handler ran.
func (l *Loop) endPoll() bool {
	l.Settle()
	l.polling = false
	ran := l.handlers.queue.Len() > 0 && l.runHandlers()
	l.keepDescriptorsTrue()
	return ran
}

// TakeIn has the sources hand over all that has come. Unlike Poll it keeps the lock,
// and leaves timers and handlers for later.
func (l *Loop) TakeIn() {
	l.interrupt()
	l.polling = true
	l.poller.Poll()
	for _, s := range l.sources {
		s.Poll(true)
	}
	l.Settle()
	l.polling = false
	l.keepDescriptorsTrue()
}

// PollFullyNext makes the next poll leave nothing out.
func (l *Loop) PollFullyNext() {
	l.AskEpollNext()
	l.swept = -sweepEvery
}

// AskEpollNext makes the next poll serve the descriptors.
func (l *Loop) AskEpollNext() { l.countdown, l.keen = 0, max(l.keen, 1) }

// WakePoller sees to it that a poll follows, if whoever would make it is asleep:
// in epoll, or on a descriptor with no background goroutine to stand in.
func (l *Loop) WakePoller() {
	l.interrupt()
	if l.armed != 0 && l.manual {
		l.raiseDescriptors()
	}
}

func (l *Loop) interrupt() {
	if l.parked {
		l.parked = false
		l.poller.Interrupt()
	}
}

// arm prepares for a sleep on the poller, and returns false if there is work.
func (l *Loop) arm() bool {
	l.PollFullyNext()
	if l.closed || len(l.deferred) > 0 || l.handlers.queue.Len() > 0 && !l.handlers.running {
		return false
	}
	for _, s := range l.sources {
		if !s.Arm() {
			return false
		}
	}
	l.setAlarm()
	return !l.poller.Pending()
}
