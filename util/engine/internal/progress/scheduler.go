package progress

import (
	"context"
	"runtime"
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
	// Sleep returns at a Wake, when ctx ends, or when the limit has passed, which it
	// reports. A limit of 0 is none.
	Sleep(ctx context.Context, limit time.Duration) (timedOut bool)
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
func (Runtime) NewSleeper() Sleeper        { return &sleeper{woken: make(chan struct{}, 1)} }
func (Runtime) NewPoller() (Poller, error) { return newEpoll() }

type sleeper struct {
	woken chan struct{}
	timer *time.Timer
}

func (s *sleeper) Sleep(ctx context.Context, limit time.Duration) (timedOut bool) {
	var expired <-chan time.Time
	if limit > 0 {
		if s.timer == nil {
			s.timer = time.NewTimer(limit)
		}
		s.timer.Reset(limit)
		defer s.timer.Stop()
		expired = s.timer.C
	}
	select {
	case <-expired:
		return true
	case <-s.woken:
	case <-ctx.Done():
	}
	return false
}

func (s *sleeper) Wake() {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}
