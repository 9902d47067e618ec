package progress

import (
	"context"
	"runtime"
	"runtime/metrics"
	"sync"
	"time"

	"github.com/weft-fabric/weft/internal/sys"
)

// A Scheduler is all that a loop knows of time, goroutines and sleeping, so that a
// simulation can take their place. A loop never holds its lock while it yields or sleeps.
type Scheduler interface {
	// Now is the time on a monotonic clock.
	Now() time.Duration
	// Threads is the number of goroutines that can run at once.
	Threads() int
	// OthersRunnable reports whether some goroutine is waiting for a thread.
	OthersRunnable() bool
	// Go starts a goroutine.
	Go(func())
	// YieldGoroutine lets other goroutines run, and YieldThread other threads.
	YieldGoroutine()
	YieldThread()
	NewSleeper() Sleeper
	NewPoller() (Poller, error)
}

// A Sleeper is where one goroutine at a time sleeps.
type Sleeper interface {
	// Sleep returns at a Wake, when ctx ends, or when the time of WakeAfter has come,
	// which it reports.
	Sleep(ctx context.Context) (timedOut bool)
	// WakeAfter sets that time, once, or with 0 clears it. It wakes nobody meanwhile.
	WakeAfter(time.Duration)
	// Wake ends the present Sleep, or else the next.
	Wake()
}

// Runtime is the real scheduler: Go's and the kernel's.
type Runtime struct{}

var start = time.Now()

func (Runtime) Now() time.Duration         { return time.Since(start) }
func (Runtime) Threads() int               { return runtime.GOMAXPROCS(0) }
func (Runtime) Go(f func())                { go f() }
func (Runtime) YieldGoroutine()            { runtime.Gosched() }
func (Runtime) YieldThread()               { sys.Yield() }
func (Runtime) NewPoller() (Poller, error) { return newEpoll() }

var runnableSamples = sync.Pool{New: func() any { // any: as in sync
	return &[1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}
}}

func (Runtime) OthersRunnable() bool {
	sample := runnableSamples.Get().(*[1]metrics.Sample)
	defer runnableSamples.Put(sample)
	metrics.Read(sample[:])
	return sample[0].Value.Uint64() > 0
}

func (Runtime) NewSleeper() Sleeper {
	s := &sleeper{woken: make(chan struct{}, 1), timer: time.NewTimer(time.Hour)}
	s.timer.Stop()
	return s
}

type sleeper struct {
	woken chan struct{}
	timer *time.Timer
}

func (s *sleeper) Sleep(ctx context.Context) (timedOut bool) {
	select {
	case <-s.timer.C:
		return true
	case <-s.woken:
	case <-ctx.Done():
	}
	return false
}

func (s *sleeper) WakeAfter(d time.Duration) {
	if d > 0 {
		s.timer.Reset(d)
	} else {
		s.timer.Stop()
	}
}

func (s *sleeper) Wake() {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}
