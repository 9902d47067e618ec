package engine

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A wakeCounter is the real scheduler, and counts what its sleepers do.
type wakeCounter struct {
	progress.Runtime
	asleep, wakes atomic.Int64
}

type countedSleeper struct {
	progress.Sleeper
	counter *wakeCounter
}

func (c *wakeCounter) NewSleeper() progress.Sleeper { return countedSleeper{c.Runtime.NewSleeper(), c} }

func (s countedSleeper) Sleep(ctx context.Context) bool {
	s.counter.asleep.Add(1)
	defer s.counter.asleep.Add(-1)
	return s.Sleeper.Sleep(ctx)
}

func (s countedSleeper) Wake() {
	s.counter.wakes.Add(1)
	s.Sleeper.Wake()
}

// Each completion wakes one of those who wait on a CQ, and none is left lying.
func TestCostOfWaitersOnOneCQ(t *testing.T) {
	const waiters = 240
	for _, atOnce := range []int{1, 7, waiters} {
		var counter wakeCounter
		net := newSimNet(1)
		dom, err := (&provider{name: "sim", transports: []Transport{net}, world: world{&counter, net.random}}).Open(fabric.DomainConfig{})
		require.NoError(t, err)
		opened, err := dom.OpenCQ(fabric.CQConfig{ManualProgress: true})
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		results := make(chan error, waiters)
		for range waiters {
			go func() {
				_, err := opened.Wait(ctx, make([]fabric.Completion, 1))
				results <- err
			}()
		}
		for counter.asleep.Load() < waiters-1 && ctx.Err() == nil { // the leader sleeps on the poller
			runtime.Gosched()
		}

		counter.wakes.Store(0)
		for left := waiters; left > 0; left -= atOnce {
			q := opened.(*cq).lock()
			for range min(left, atOnce) {
				q.completion(nil)
			}
			q.loop.Unlock()
			for range min(left, atOnce) {
				require.NoError(t, <-results)
			}
		}
		require.NoError(t, ctx.Err(), "a waiter slept on beside a completion")
		require.LessOrEqual(t, counter.wakes.Load(), int64(4*waiters)) // some are woken to lead
		cancel()
		require.NoError(t, dom.Close())
	}
}
