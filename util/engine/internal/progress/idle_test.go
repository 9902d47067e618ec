package progress

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const us = time.Microsecond

// An idler follows a policy through one spell, in a world that the test describes.
type idler struct {
	yieldTakes time.Duration
	pollTakes  time.Duration // beyond 50 ns
	othersWait bool

	took                 time.Duration
	polls, yields, looks int
}

func (w idler) spell(p *Idle, start time.Duration) idler {
	var s Spell
	for {
		w.polls++
		w.took += 50 + w.pollTakes
		if !p.Due(&s) {
			continue
		}
		switch now := start + w.took; p.Next(&s, now) {
		case Sleep:
			return w
		case YieldThread:
			w.yields++
			w.took += w.yieldTakes
			p.Yielded(&s, now, now+w.yieldTakes)
		case LookAround:
			w.looks++
			p.Looked(&s, now, w.othersWait)
		}
	}
}

func TestWithACoreOfItsOwnAWaitSpinsForItsTime(t *testing.T) {
	got := idler{}.spell(&Idle{Spin: 50 * us}, time.Second)
	require.InDelta(t, 50*us, got.took, float64(3*us))
	require.InDelta(t, 6, got.yields, 1)
	require.InDelta(t, 6, got.looks, 1)

	got = idler{}.spell(&Idle{Spin: -1}, time.Second)
	require.Equal(t, spinStride, got.polls)
	require.Zero(t, got.yields+got.looks)
}

func TestACrowdedWaitCountsYieldsAndNotTime(t *testing.T) {
	p := &Idle{Spin: 50 * us}
	idler{yieldTakes: 30 * us}.spell(p, time.Second)
	got := idler{yieldTakes: 30 * us}.spell(p, 2*time.Second)
	require.Equal(t, crowdedYields, got.yields)
	require.Equal(t, got.yields+got.looks+1, got.polls, "each empty poll is followed by a step")
	require.InDelta(t, crowdedYields/lookEvery, got.looks, 1)

	got = idler{}.spell(p, 3*time.Second)
	require.InDelta(t, crowdedFor, got.yields, 7, "quick yields end it")
}

func TestBesideABusyThreadAWaitSleepsAtOnce(t *testing.T) {
	p := &Idle{Spin: 50 * us}
	require.Equal(t, hoggedAfter, idler{yieldTakes: 2 * hoggedYield}.spell(p, time.Second).yields)
	require.Zero(t, idler{}.spell(p, time.Second+hoggedFor/2).yields)
	require.Positive(t, idler{}.spell(p, time.Second+2*hoggedFor).yields)
}

func TestAWaitLooksAtOnceWhereOtherGoroutinesWereWaiting(t *testing.T) {
	firstStep := func(p *Idle) Step {
		var s Spell
		if !p.Due(&s) {
			return PollAgain
		}
		return p.Next(&s, 9*time.Second)
	}
	p := &Idle{Spin: 50 * us}
	require.Equal(t, PollAgain, firstStep(p))
	idler{othersWait: true}.spell(p, time.Second)
	require.Equal(t, LookAround, firstStep(p))
	for range sharedFor {
		idler{}.spell(p, 2*time.Second)
	}
	require.Equal(t, PollAgain, firstStep(p))
}

func TestSpinningStopsWhileItSparesNoSleep(t *testing.T) {
	p := &Idle{Spin: 50 * us}
	for range futileAfter {
		require.Greater(t, idler{}.spell(p, time.Second).took, 40*us)
		p.Slept(time.Millisecond)
	}
	require.Equal(t, 1, idler{}.spell(p, time.Second).polls)
	p.Slept(30 * us)
	require.Greater(t, idler{}.spell(p, time.Second).took, 40*us)
}

func TestAWaitWhosePollsAreSlowStillFindsOutThatItIsCrowded(t *testing.T) {
	p := &Idle{Spin: 50 * us}
	for range 3 {
		idler{pollTakes: 2 * us, yieldTakes: 30 * us}.spell(p, time.Second)
	}
	require.True(t, p.Crowded(time.Second))
	require.False(t, p.Crowded(2*time.Second), "a caller that only polls never yields again")
}

func TestABusyThreadThatHasGoneIsSoonForgotten(t *testing.T) {
	p := &Idle{Spin: 50 * us}
	sleepsBeforeAYield := func() (n int) {
		for ; (idler{yieldTakes: 2 * hoggedYield}).spell(p, time.Second).yields == 0; n++ {
			p.Slept(10 * us)
		}
		return n
	}
	require.Equal(t, []int{0, hoggedSleeps, 2 * hoggedSleeps}, []int{sleepsBeforeAYield(), sleepsBeforeAYield(), sleepsBeforeAYield()})
}
