package progress

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
)

type fakeOutput struct {
	Output
	inBurst bool
	flushes int
}

func newOutput(inBurst bool) *fakeOutput {
	o := &fakeOutput{inBurst: inBurst}
	o.Owner = o
	return o
}

func (o *fakeOutput) Flush()        { o.flushes++ }
func (o *fakeOutput) InBurst() bool { return o.inBurst }

func TestUnlockDoesWhatTheCallHasLeft(t *testing.T) {
	f := newFake(t, true)
	lone, burst, jobs := newOutput(false), newOutput(true), 0
	f.locked(func() {
		f.loop.FlushSoon(&burst.Output)
		f.loop.Later(func() {
			f.loop.FlushSoon(&lone.Output)
			f.loop.Later(func() { jobs++ })
		})
		f.loop.FlushSoon(&lone.Output)
		require.False(t, f.loop.Settled())
	})
	require.True(t, f.loop.Settled())
	require.Equal(t, []int{1, 1, 0}, []int{jobs, lone.flushes, burst.flushes})
	require.True(t, burst.Deferred())
	f.locked(func() { f.loop.Poll() })
	require.Equal(t, 1, burst.flushes)
	require.False(t, f.loop.HasDeferred())
}

func TestDeferredOutputWakesASleeper(t *testing.T) {
	inBothModes(t, func(t *testing.T, f *fake) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		f.idleCallers(ctx, 1)
		o := newOutput(true)
		f.locked(func() { f.loop.DeferFlush(&o.Output) })
		f.pass(50 * us)
		require.Equal(t, 1, o.flushes)
	})
}

func TestAssertLocked(t *testing.T) {
	f := newFake(t, true)
	f.locked(f.loop.AssertLocked)
	if checking {
		require.Panics(t, f.loop.AssertLocked)
	} else {
		require.NotPanics(t, f.loop.AssertLocked)
	}
}

func TestWaitAllocatesNothing(t *testing.T) {
	f := newFake(t, true)
	var c Count
	work := []func(){func() { f.loop.Increment(&c) }}
	require.Zero(t, testing.AllocsPerRun(100, func() {
		f.work = work
		f.locked(func() { _ = f.loop.Wait(context.Background(), &c.Signal, &c, c.Value+1) })
	}))
	require.EqualValues(t, 101, c.Value)
}
