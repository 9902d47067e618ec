package progress

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/internal/seeded"
)

func TestTimersFireOnceAndInOrder(t *testing.T) {
	seeded.Check(t, func(r *rapid.T) {
		f := newFake(t, true)
		var timers [6]*Timer
		due, last := map[int]time.Duration{}, time.Duration(0)
		for i := range timers {
			timers[i] = f.loop.NewTimer(func() {
				require.Contains(r, due, i)
				require.True(r, last <= due[i] && due[i] <= f.now, "it fired early, or out of order")
				last = due[i]
				delete(due, i)
			})
		}
		some, delay := rapid.IntRange(0, len(timers)-1), rapid.Int64Range(1, 5000)
		r.Repeat(map[string]func(*rapid.T){
			"reset": func(r *rapid.T) {
				i, d := some.Draw(r, "timer"), time.Duration(delay.Draw(r, "delay"))
				due[i] = f.now + d
				f.locked(func() { timers[i].Reset(d) })
			},
			"stop": func(r *rapid.T) {
				i := some.Draw(r, "timer")
				delete(due, i)
				f.locked(timers[i].Stop)
			},
			"poll": func(r *rapid.T) {
				f.now += time.Duration(delay.Draw(r, "time"))
				start := f.now
				f.poll()
				for _, when := range due {
					require.Greater(r, when, start, "it did not fire")
				}
			},
			"": func(r *rapid.T) {
				var next time.Duration
				for i, timer := range timers {
					require.Equal(r, due[i] != 0, timer.Running())
					if due[i] != 0 && (next == 0 || due[i] < next) {
						next = due[i]
					}
				}
				require.Equal(r, next, f.loop.NextTimer())
			},
		})
		require.Zero(r, f.alarmsSet, "the kernel was told, with nobody asleep")
	})
}

func TestTimerExtremes(t *testing.T) {
	f := newFake(t, true)
	var none *Timer
	none.Stop()
	require.False(t, none.Running())

	fired := 0
	var again *Timer
	again = f.loop.NewTimer(func() {
		fired++
		again.Reset(-time.Second)
	})
	never := f.loop.NewTimer(func() { t.Error("a time in the far future has overflowed") })
	f.locked(func() {
		again.Reset(0)
		never.Reset(math.MaxInt64)
	})
	f.now += us
	f.poll()
	require.Equal(t, 1, fired, "a timer that resets itself must wait for the next poll")
}

func TestTimerWakesASleeper(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		c := f.idleCallers(context.Background(), 1)[0]
		timer := f.loop.NewTimer(func() { f.loop.Increment(&c.count) })
		before := f.wakeUps
		f.locked(func() { timer.Reset(time.Millisecond) })
		f.locked(func() { timer.Reset(3 * time.Millisecond) })
		f.pass(2900 * us)
		require.Equal(t, before, f.wakeUps, "setting a timer wakes nobody")
		f.pass(200 * us)
		require.True(t, c.returned)
	})
}

// A caller that polls seldom must not have to count off a stride of polls first.
func TestTimerFiresForASlowCaller(t *testing.T) {
	f := newFake(t, true)
	timer := f.loop.NewTimer(func() {})
	f.locked(func() { timer.Reset(3 * time.Second) })
	for range 4 {
		f.locked(func() { f.loop.Poll() })
		f.now += time.Second
	}
	require.False(t, timer.Running())
}
