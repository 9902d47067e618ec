package progress

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func (f *fake) mayDefer() (may bool) {
	f.poll()
	f.locked(func() { may = f.loop.MayDefer() })
	return may
}

func TestALateFlushStopsDeferringForAWhile(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		out := newOutput(true)
		flushAfter := func(d time.Duration) {
			f.locked(func() { f.loop.DeferFlush(&out.Output) })
			f.now += d
			f.poll()
		}
		flushAfter(lateFlush / 2)
		require.True(t, f.mayDefer())
		flushAfter(2 * lateFlush)
		require.Equal(t, 2, out.flushes)
		f.now += cautiousFor / 2
		require.Equal(t, f.loop.Manual(), f.mayDefer(), "only automatic progress promises a flush")
		f.now += cautiousFor
		require.True(t, f.mayDefer())
	})
}

func TestDeferringNeedsAThreadToFlush(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		for _, f.threads = range []int{1, 2, 1} {
			f.now += sweepEvery
			require.Equal(t, f.loop.Manual() || f.threads > 1, f.mayDefer(), "with %d threads", f.threads)
		}
	})
}

// Each goroutine is a server: it waits, answers, and waits again.
func TestWokenFollowersRunBeforeAnybodyPolls(t *testing.T) {
	type sight struct {
		polls       uint64
		othersWoken bool
		flushes     int
	}
	inBothModes(t, func(t *testing.T, f *fake) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		var (
			counts [3]Count
			seen   []sight
			polls  uint64
		)
		l, out := f.loop, newOutput(true)
		for i := range counts {
			c := &counts[i]
			f.Go(func() {
				f.locked(func() {
					require.NoError(t, l.Wait(ctx, &c.Signal, c, 1))
					seen = append(seen, sight{l.Polls(), l.OthersWoken(), out.flushes})
					if l.OthersWoken() {
						l.DeferFlush(&out.Output)
					}
				})
				f.locked(func() { require.Equal(t, context.Canceled, l.Wait(ctx, &c.Signal, c, 2)) })
			})
		}
		f.requireAtRest()
		leader := f.idleCallers(ctx, 1)[0]

		for i := range counts {
			f.arrive(&counts[i])
		}
		f.work = append(f.work, func() { polls = l.Polls() })
		f.pass(100 * us)
		require.Equal(t, []sight{{polls, true, 0}, {polls, true, 0}, {polls, false, 1}}, seen)

		f.arrive(&leader.count)
		f.pass(2*standBack + 100*us)
		require.True(t, leader.returned, "polling goes on afterwards")
	})
}

func TestWithOneThreadOnlyASteadySenderDefers(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		f.threads = 1
		f.now += sweepEvery
		f.poll()
		manual := f.loop.Manual()
		for range 10 * steadyRun {
			f.locked(func() { require.Equal(t, manual, f.loop.MayDefer(), "one long burst shows nothing") })
		}
		for range 2 {
			f.now += 2 * lateFlush
			for i := range steadyRun {
				require.Equal(t, manual, f.mayDefer(), "%d bursts after a pause", i)
			}
			require.True(t, f.mayDefer())
		}
	})
}
