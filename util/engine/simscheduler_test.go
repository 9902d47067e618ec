package engine

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"runtime/debug"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A simScheduler runs the goroutines of one host as coroutines, in simulated time.
// One runs only when the test gives it a turn, and until it yields or sleeps.
type simScheduler struct {
	net     *simNet
	threads int
	tasks   []*simTask
	current *simTask // nil while the test itself is the caller
}

// A simTask is a simulated goroutine.
type simTask struct {
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool

	wakes func() bool   // while it sleeps, reports whether it may run again
	until time.Duration // when its sleep times out, or 0

	background bool
	parked     bool
	followed   bool // its last sleep was a follower's, with no timer
}

func (t *simTask) runnable() bool { return t.wakes == nil || t.wakes() }

// taskKilled unwinds a goroutine whose process has died.
type taskKilled struct{}

func (s *simScheduler) spawn(f func()) *simTask {
	t := new(simTask)
	t.resume, t.stop = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			switch r := recover().(type) {
			case nil, taskKilled:
			case simFailure:
				panic(r)
			default:
				panic(simFailure(fmt.Sprintf("%v\n%s", r, debug.Stack()))) // the coroutine's stack is about to be lost
			}
		}()
		t.yield = yield
		f()
	})
	s.tasks = append(s.tasks, t)
	return t
}

func (s *simScheduler) run(t *simTask) {
	s.current = t
	if _, alive := t.resume(); !alive {
		s.tasks = without(s.tasks, t)
	}
	s.current = nil
}

// turn runs one goroutine, and reports whether any could run.
func (s *simScheduler) turn() bool {
	for i, first := 0, s.net.rng.IntN(840); i < len(s.tasks); i++ {
		if t := s.tasks[(first+i)%len(s.tasks)]; t.runnable() {
			s.run(t)
			return true
		}
	}
	return false
}

func (s *simScheduler) anyRunnable() bool { return slices.ContainsFunc(s.tasks, (*simTask).runnable) }

// nextTimeout is when the first sleep with a limit ends, or 0.
func (s *simScheduler) nextTimeout() (first time.Duration) {
	for _, t := range s.tasks {
		if t.until != 0 && (first == 0 || t.until < first) {
			first = t.until
		}
	}
	return first
}

func (s *simScheduler) killTasks() {
	for _, t := range s.tasks {
		t.stop()
	}
	s.tasks = nil
}

// block returns in a later turn, and not before wakes, if it is set, reports true.
func (s *simScheduler) block(wakes func() bool) {
	t := s.current
	if t == nil {
		for wakes != nil && !wakes() {
			must(s.turn(), "a call sleeps, and no goroutine is left to wake it")
		}
		return
	}
	t.wakes = wakes
	if !t.yield(struct{}{}) {
		panic(taskKilled{})
	}
	t.wakes = nil
}

// Now moves the clock for a goroutine, which would otherwise spin without end.
func (s *simScheduler) Now() time.Duration {
	if s.current != nil {
		s.net.now += time.Duration(s.net.rng.IntN(2500))
	}
	return s.net.now
}

func (s *simScheduler) Threads() int         { return s.threads }
func (s *simScheduler) OthersRunnable() bool { return s.net.oneIn(8) }
func (s *simScheduler) Go(f func())          { s.spawn(f).background = true }
func (s *simScheduler) YieldGoroutine()      { s.block(nil) }

func (s *simScheduler) YieldThread() {
	s.net.seen["yielded"]++
	s.block(nil)
}

func (s *simScheduler) NewSleeper() progress.Sleeper { return &simSleeper{scheduler: s} }

func (s *simScheduler) NewPoller() (progress.Poller, error) {
	return &simPoller{scheduler: s, fd: -1}, nil
}

type simSleeper struct {
	scheduler *simScheduler
	woken     bool
	until     time.Duration
	task      *simTask // that sleeps on it
}

func (s *simSleeper) Wake() { s.woken = true }

func (s *simSleeper) WakeAfter(d time.Duration) {
	s.until = 0
	if d > 0 {
		s.until = s.scheduler.net.now + d
	}
	if s.task != nil {
		s.task.until = s.until
	}
}

func (s *simSleeper) Sleep(ctx context.Context) (timedOut bool) {
	net, t := s.scheduler.net, s.scheduler.current
	if t == nil {
		t = new(simTask)
	}
	s.task, t.until = t, s.until
	t.followed = s.until == 0 && !t.background
	expired := func() bool { return t.until != 0 && t.until <= net.now }
	s.scheduler.block(func() bool { return s.woken || expired() || ctx.Err() != nil })

	// Like a select, it takes any one of the reasons that hold.
	switch {
	case expired() && (!s.woken && ctx.Err() == nil || net.oneIn(2)):
		timedOut, s.until = true, 0
		if t.background {
			net.seen["background stood by"]++
		} else {
			net.seen["caller stood by"]++
		}
	case ctx.Err() == nil || net.oneIn(2):
		s.woken = false
	}
	s.task, t.until = nil, 0
	return timedOut
}

// A simPoller is ready when its alarm is due, or its port has work that it watches for.
type simPoller struct {
	scheduler           *simScheduler
	port                *simPort
	fd                  int // never readable, and made only for a CQ's descriptor
	alarm               time.Duration
	interrupted, closed bool
	parked              bool
}

func (p *simPoller) FD() int {
	if p.fd < 0 {
		var err error
		p.fd, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
		check(err)
	}
	return p.fd
}

func (p *simPoller) Watch(int, uint32, func(uint32)) error {
	return errors.New("a simulated medium has no descriptors")
}

func (p *simPoller) Unwatch(int)                    {}
func (p *simPoller) Raise()                         { p.alarm = p.scheduler.net.now }
func (p *simPoller) SetAlarm(when, _ time.Duration) { p.alarm = when }
func (p *simPoller) Interrupt()                     { p.interrupted = true }

func (p *simPoller) due() bool { return p.alarm != 0 && p.alarm <= p.scheduler.net.now }

func (p *simPoller) Pending() bool { return p.due() || p.port != nil && p.port.ringing() }

func (p *simPoller) Poll() bool {
	due := p.due()
	if due {
		p.alarm = 0
	}
	return due
}

func (p *simPoller) Park(ctx context.Context, lastLook func() bool) error {
	must(!p.parked, "two goroutines sleep on one poller")
	p.interrupted = false
	if ctx.Err() != nil || !lastLook() {
		return nil
	}
	t, seen := p.scheduler.current, p.scheduler.net.seen
	must(t != nil, "the test's own call has gone to sleep")
	switch {
	case t.background:
		seen["background parked"]++
	case t.followed:
		seen["follower was called"]++
	default:
		seen["caller parked"]++
	}
	p.parked, t.parked, t.followed = true, true, false
	p.scheduler.block(func() bool { return p.interrupted || p.closed || p.Pending() || ctx.Err() != nil })
	p.parked, t.parked = false, false
	return nil
}

func (p *simPoller) Close() {
	must(!p.closed, "a poller closed twice")
	p.closed = true
	if p.fd >= 0 {
		sys.Close(p.fd)
	}
}
