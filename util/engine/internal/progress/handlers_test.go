package progress

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func (f *fake) handle(handler func(fabric.Completion), context uint64, err error) {
	f.locked(func() { f.loop.Handle(handler, err).Context = context })
}

func TestHandlersRunInOrderWithoutTheLock(t *testing.T) {
	f := newFake(t, true)
	var got []uint64
	var handler func(fabric.Completion)
	handler = func(c fabric.Completion) {
		require.True(t, f.loop.InHandlers())
		require.Equal(t, c.Context == 2, c.Err != nil)
		if c.Context == 1 {
			f.handle(handler, 4, nil)
			f.poll() // which must not run the next handler inside this one
		}
		got = append(got, c.Context)
	}
	f.handle(handler, 1, nil)
	f.handle(handler, 2, errors.New("failed"))
	f.handle(handler, 3, nil)
	require.Empty(t, got)
	require.Equal(t, 1, f.loop.UnhandledErrors())

	f.poll()
	require.Equal(t, []uint64{1, 2, 3}, got, "a handler that adds work must not keep a poll from returning")
	require.Zero(t, f.loop.UnhandledErrors())
	f.poll()
	require.Equal(t, []uint64{1, 2, 3, 4}, got)
	require.False(t, f.loop.InHandlers())
}

func TestHandlerWakesASleeper(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		c := f.idleCallers(context.Background(), 1)[0]
		f.handle(func(fabric.Completion) { f.locked(func() { f.loop.Increment(&c.count) }) }, 0, nil)
		f.pass(50 * us)
		require.True(t, c.returned)
	})
}

// The leader goes back to sleep, since handlers must not overlap. The goroutine that
// is running them does not poll again, so it has to wake the leader.
func TestHandlerQueuedBehindASlowOne(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		c := f.idleCallers(context.Background(), 1)[0]
		slow := true
		f.Go(func() {
			f.handle(func(fabric.Completion) { f.block(func() bool { return !slow }) }, 0, nil)
			f.poll()
		})
		f.pass(50 * us)
		f.handle(func(fabric.Completion) { f.locked(func() { f.loop.Increment(&c.count) }) }, 0, nil)
		f.requireAtRest()
		require.False(t, c.returned)
		slow = false
		f.pass(50 * us)
		require.True(t, c.returned)
	})
}

func TestFinishHandlersWaitsForAnotherGoroutine(t *testing.T) {
	f := newFake(t, true)
	slow, ran, finished := true, 0, false
	f.handle(func(fabric.Completion) {
		f.block(func() bool { return !slow })
		ran++
	}, 0, nil)
	f.Go(f.poll)
	f.turn()
	f.handle(func(fabric.Completion) { ran++ }, 0, nil)
	f.Go(func() {
		f.locked(f.loop.FinishHandlers)
		finished = true
	})
	for range 10 {
		f.turn()
	}
	require.False(t, finished)
	slow = false
	f.turn()
	require.True(t, finished)
	require.Equal(t, 2, ran)
}

func TestLoopOutlivesAHandlersPanic(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		other := f.idleCallers(context.Background(), 1)[0]
		ran := false
		f.Go(func() {
			f.handle(func(fabric.Completion) { panic("in a handler") }, 0, nil)
			f.handle(func(fabric.Completion) { ran = true }, 0, nil)
			var c Count
			f.loop.Lock()
			require.PanicsWithValue(t, "in a handler", func() { _ = f.loop.Wait(context.Background(), &c.Signal, &c, 1) })
		})
		f.pass(100 * us)
		require.True(t, ran)
		f.requireAtRest()
		f.arrive(&other.count)
		f.pass(100 * us)
		require.True(t, other.returned)
	})
}

// A handler may peek, which polls. That is no sign of another caller to stand back for.
func TestAHandlerThatPollsLeavesItsCallerTheLead(t *testing.T) {
	const events = 8 * often
	inBothModes(t, func(t *testing.T, f *fake) {
		var handled Count
		var next func()
		next = func() {
			f.loop.Handle(func(fabric.Completion) {
				f.locked(func() {
					f.loop.Poll()
					f.loop.Increment(&handled)
					if handled.Value < events {
						f.work = append(f.work, next)
					}
				})
			}, nil)
		}
		f.requireAtRest()
		returned := false
		f.Go(func() {
			f.work = append(f.work, next)
			f.locked(func() { require.NoError(t, f.loop.Wait(context.Background(), &handled.Signal, &handled, events)) })
			returned = true
		})
		for f.turn() && !returned {
		}
		require.True(t, returned, "it fell asleep with work to do, after %d events", handled.Value)
	})
}
