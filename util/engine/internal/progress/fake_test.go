package progress

import (
	"context"
	"iter"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A fake is a loop's scheduler, its poller and its one source. Goroutines are
// coroutines, which run in turn while the test lets time pass.
type fake struct {
	Poller // for the methods that no test here reaches
	t      *testing.T
	loop   *Loop
	now    time.Duration

	threads int
	tasks   []*task
	current *task
	wakeUps int // the times that a goroutine has come out of a sleep

	work                []func() // for the source's next poll
	armed               bool
	alarm               time.Duration
	alarmsSet           int
	interrupted, closed bool
	parkErr             error
}

type task struct {
	resume func() (struct{}, bool)
	yield  func(struct{}) bool
	wakes  func() bool   // while it sleeps
	until  time.Duration // when its sleep times out, or 0
}

const pollTime = 100 * time.Nanosecond

func newFake(t *testing.T, manual bool) *fake {
	f := &fake{t: t, now: time.Second, threads: 4}
	var err error
	f.loop, err = New(Config{Manual: manual, Spin: 20 * us, Scheduler: f, Log: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	f.locked(func() { f.loop.Add(source{f}) })
	return f
}

// inBothModes runs a test with manual and with automatic progress, and then closes the loop.
func inBothModes(t *testing.T, test func(*testing.T, *fake)) {
	for name, manual := range map[string]bool{"manual": true, "automatic": false} {
		t.Run(name, func(t *testing.T) {
			f := newFake(t, manual)
			test(t, f)
			f.close()
		})
	}
}

func (f *fake) close() {
	f.Go(func() {
		f.locked(f.loop.Close)
		f.loop.Join()
	})
	f.pass(100 * us)
	require.Empty(f.t, f.tasks, "goroutines outlive the loop")
}

func (f *fake) locked(call func()) {
	f.loop.Lock()
	call()
	f.loop.Unlock()
}

func (f *fake) poll() {
	f.locked(func() {
		f.loop.PollFullyNext()
		f.loop.Poll()
	})
}

// pass runs the goroutines for that long.
func (f *fake) pass(d time.Duration) {
	for end := f.now + d; f.now < end; {
		if !f.turn() {
			f.now += 10 * us
		}
	}
}

// turn runs each goroutine that can run, and reports whether there was any.
func (f *fake) turn() (ran bool) {
	for _, t := range slices.Clone(f.tasks) {
		if t.wakes != nil && !t.wakes() {
			continue
		}
		f.current, ran = t, true
		if _, alive := t.resume(); !alive {
			f.tasks = slices.DeleteFunc(f.tasks, func(other *task) bool { return other == t })
		}
		f.current = nil
	}
	return ran
}

// requireAtRest checks that time can pass with no goroutine running.
func (f *fake) requireAtRest() {
	f.t.Helper()
	f.pass(4 * standBack)
	polls, wakeUps := f.loop.Polls(), f.wakeUps
	f.pass(4 * standBack)
	require.Equal(f.t, polls, f.loop.Polls(), "an idle loop is polled")
	require.Equal(f.t, wakeUps, f.wakeUps, "an idle loop wakes goroutines")
	require.False(f.t, slices.ContainsFunc(f.tasks, func(t *task) bool { return t.until != 0 }), "an idle loop keeps a timer")
}

func (f *fake) block(wakes func() bool) {
	t := f.current
	require.NotNil(f.t, t, "the test's own call blocks")
	t.wakes = wakes
	t.yield(struct{}{})
	t.wakes = nil
	if wakes != nil {
		f.wakeUps++
	}
}

func (f *fake) Go(run func()) {
	t := new(task)
	t.resume, _ = iter.Pull(func(yield func(struct{}) bool) {
		t.yield = yield
		run()
	})
	f.tasks = append(f.tasks, t)
}

func (f *fake) Now() time.Duration         { return f.now }
func (f *fake) Threads() int               { return f.threads }
func (f *fake) OthersRunnable() bool       { return false }
func (f *fake) YieldGoroutine()            { f.block(nil) }
func (f *fake) YieldThread()               { f.block(nil) }
func (f *fake) NewSleeper() Sleeper        { return &fakeSleeper{fake: f} }
func (f *fake) NewPoller() (Poller, error) { return f, nil }

type fakeSleeper struct {
	fake  *fake
	woken bool
	until time.Duration
	task  *task // that sleeps on it
}

func (s *fakeSleeper) Wake() { s.woken = true }

func (s *fakeSleeper) WakeAfter(d time.Duration) {
	s.until = 0
	if d > 0 {
		s.until = s.fake.now + d
	}
	if s.task != nil {
		s.task.until = s.until
	}
}

func (s *fakeSleeper) Sleep(ctx context.Context) (timedOut bool) {
	f := s.fake
	t := f.current
	s.task, t.until = t, s.until
	f.block(func() bool { return s.woken || t.until != 0 && f.now >= t.until || ctx.Err() != nil })
	timedOut = !s.woken && ctx.Err() == nil
	if timedOut {
		s.until = 0
	}
	s.task, t.until, s.woken = nil, 0, false
	return timedOut
}

func (f *fake) Poll() bool { return false }
func (f *fake) Interrupt() { f.interrupted = true }
func (f *fake) Close()     { f.closed = true }

func (f *fake) Pending() bool { return f.armed && len(f.work) > 0 || f.alarm != 0 && f.alarm <= f.now }

func (f *fake) SetAlarm(when, _ time.Duration) {
	f.alarm = when
	f.alarmsSet++
}

func (f *fake) Park(ctx context.Context, lastLook func() bool) error {
	f.interrupted = false
	if f.parkErr == nil && ctx.Err() == nil && lastLook() {
		f.block(func() bool { return f.interrupted || f.closed || f.Pending() || ctx.Err() != nil })
	}
	return f.parkErr
}

// source wakes a sleeper only if it has been armed since its last poll.
type source struct{ *fake }

func (s source) Poll(bool) bool {
	work := s.work
	s.now, s.work, s.armed = s.now+pollTime, nil, false
	for _, do := range work {
		do()
	}
	return len(work) > 0
}

func (s source) Arm() bool {
	s.armed = true
	return len(s.work) == 0
}

// A caller is a goroutine that waits for one event.
type caller struct {
	count    Count
	returned bool
	err      error
}

func (f *fake) wait(ctx context.Context) *caller {
	c := new(caller)
	f.Go(func() {
		f.locked(func() { c.err = f.loop.Wait(ctx, &c.count.Signal, &c.count, 1) })
		c.returned = true
	})
	return c
}

// arrive has the next poll find the event that adds to a count.
func (f *fake) arrive(c *Count) { f.work = append(f.work, func() { f.loop.Increment(c) }) }
