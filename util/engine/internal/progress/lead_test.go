package progress

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// idleCallers starts so many waits, and lets them fall asleep.
func (f *fake) idleCallers(ctx context.Context, n int) (callers []*caller) {
	for range n {
		callers = append(callers, f.wait(ctx))
	}
	f.turn()
	f.requireAtRest()
	return callers
}

// busyCaller makes so many calls, a few microseconds apart, and lets the other
// goroutines run between them. It returns when the last has.
func (f *fake) busyCaller(calls int, call func()) {
	done := false
	f.Go(func() {
		for range calls {
			f.locked(call)
			f.now += 2 * us
			f.YieldGoroutine()
		}
		done = true
	})
	for !done {
		require.True(f.t, f.turn(), "the busy caller sleeps")
	}
}

// busyCalls are the ways to be busy.
var busyCalls = map[string]func(*fake){
	"waits": func(f *fake) {
		var c Count
		f.arrive(&c)
		require.NoError(f.t, f.loop.Wait(context.Background(), &c.Signal, &c, 1))
	},
	"polls": func(f *fake) { f.loop.Poll() },
}

func withIdleCallers(t *testing.T, test func(t *testing.T, f *fake, idle []*caller, busy func())) {
	for name, call := range busyCalls {
		for _, n := range []int{1, 2, 1000} {
			t.Run(fmt.Sprintf("%d idle, one %s", n, name), func(t *testing.T) {
				inBothModes(t, func(t *testing.T, f *fake) {
					ctx, cancel := context.WithCancel(context.Background())
					defer cancel()
					test(t, f, f.idleCallers(ctx, n), func() { call(f) })
				})
			})
		}
	}
}

func TestIdleCallersCostABusyOneLittle(t *testing.T) {
	withIdleCallers(t, func(t *testing.T, f *fake, _ []*caller, busy func()) {
		const learning, calls = 4 * often, 2000
		before := f.wakeUps
		f.busyCaller(learning, busy)
		require.LessOrEqual(t, f.wakeUps-before, 2*often+8, "while the loop learns that the caller comes back")

		before, start, polls := f.wakeUps, f.now, f.loop.Polls()
		f.busyCaller(calls, busy)
		require.LessOrEqual(t, f.wakeUps-before, int((f.now-start)/standBack)+1, "only the one that stands by may wake, by its timer")
		require.EqualValues(t, calls, f.loop.Polls()-polls, "nobody else may poll")
	})
}

func TestIdleCallerIsServedWhenABusyOneStops(t *testing.T) {
	withIdleCallers(t, func(t *testing.T, f *fake, idle []*caller, busy func()) {
		f.busyCaller(10*often, busy)
		f.arrive(&idle[0].count)
		f.pass(2*standBack + 50*us)
		require.True(t, idle[0].returned)
		f.requireAtRest()

		// Nothing is left of the standing back.
		last := idle[len(idle)-1]
		f.arrive(&last.count)
		f.pass(50 * us)
		require.True(t, last.returned)
	})
}

func TestIdleCallerIsServedByABusyOne(t *testing.T) {
	withIdleCallers(t, func(t *testing.T, f *fake, idle []*caller, busy func()) {
		f.busyCaller(10*often, busy)
		f.arrive(&idle[0].count)
		f.busyCaller(2, busy)
		require.True(t, idle[0].returned)
	})
}

// Whichever of the waiters leaves, polling goes on at once, and few are woken for it.
func TestLeadIsHandedOn(t *testing.T) {
	for name, order := range map[string][]int{"oldest first": {0, 1, 2, 3}, "newest first": {3, 2, 1, 0}, "mixed": {2, 3, 0, 1}} {
		t.Run(name, func(t *testing.T) {
			inBothModes(t, func(t *testing.T, f *fake) {
				callers := f.idleCallers(context.Background(), len(order))
				for _, i := range order {
					before := f.wakeUps
					require.False(t, callers[i].returned)
					f.arrive(&callers[i].count)
					f.pass(100 * us)
					require.True(t, callers[i].returned)
					require.LessOrEqual(t, f.wakeUps-before, 3) // the leader, the caller, and the next leader
				}
				f.requireAtRest()
			})
		})
	}
}

func TestWaitEndsWithItsContext(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		first, endFirst := context.WithCancel(context.Background())
		last, endLast := context.WithCancel(context.Background())
		follower, stays, leader := f.idleCallers(first, 1)[0], f.idleCallers(context.Background(), 1)[0], f.idleCallers(last, 1)[0]
		endFirst()
		f.pass(100 * us)
		require.Equal(t, context.Canceled, follower.err)
		require.False(t, leader.returned)
		endLast()
		f.pass(100 * us)
		require.Equal(t, context.Canceled, leader.err)

		f.arrive(&stays.count)
		f.pass(100 * us)
		require.True(t, stays.returned)
		require.NoError(t, stays.err)
	})
}

func TestWakeIsOnlyForThoseWhoseWaitIsOver(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		const waiters = 100
		var c Count
		returned := 0
		for threshold := range uint64(waiters) {
			f.Go(func() {
				f.locked(func() { require.NoError(t, f.loop.Wait(context.Background(), &c.Signal, &c, threshold+1)) })
				returned++
			})
		}
		f.requireAtRest()
		for i := range waiters {
			before := f.wakeUps
			f.locked(func() { f.loop.Increment(&c) })
			f.pass(100 * us)
			require.Equal(t, i+1, returned)
			require.LessOrEqual(t, f.wakeUps-before, 2)
		}
	})
}

func TestBackgroundWorksWithNoCaller(t *testing.T) {
	f := newFake(t, false)
	var c Count
	for i, limit := range []time.Duration{50 * us, 2*standBack + 50*us} {
		f.arrive(&c)
		f.pass(limit)
		require.EqualValues(t, i+1, c.Value)
		f.requireAtRest()
		f.busyCaller(1, func() { f.loop.Poll() }) // after which it stands back for a while
	}
	f.close()
}

func TestSleepThatFails(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		f.parkErr = errors.New("no sleep")
		c := f.wait(context.Background())
		f.pass(100 * us)
		require.Equal(t, f.parkErr, c.err)
		if f.loop.Manual() {
			return
		}
		// The background goroutine goes on by its timer, and does not spin.
		polls := f.loop.Polls()
		f.arrive(&c.count)
		f.pass(10 * standBack)
		require.EqualValues(t, 1, c.count.Value)
		require.Less(t, time.Duration(f.loop.Polls()-polls)*pollTime, standBack)
	})
}
