package progress

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const us = time.Microsecond

func TestIdleSteps(t *testing.T) {
	type look struct {
		at   time.Duration
		want Step
	}
	for _, c := range []struct {
		name  string
		idle  Idle
		looks []look
	}{
		{"polls, yields, then sleeps", Idle{Spin: 50 * us}, []look{{100 * us, PollAgain}, {107 * us, PollAgain}, {108 * us, YieldThread}, {149 * us, YieldThread}, {150 * us, Sleep}}},
		{"a short spin never yields", Idle{Spin: 5 * us}, []look{{us, PollAgain}, {5 * us, PollAgain}, {9 * us, Sleep}}},
		{"no spin", Idle{Spin: -1}, []look{{us, PollAgain}, {us, Sleep}}},
		{"crowded", Idle{Spin: 50 * us, crowded: true}, []look{{us, PollAgain}, {us, YieldThread}, {51 * us, Sleep}}},
		{"hogged", Idle{Spin: 50 * us, hoggedUntil: 3 * us}, []look{{us, PollAgain}, {2 * us, Sleep}}},
		{"hogged no longer", Idle{Spin: 50 * us, hoggedUntil: 2 * us}, []look{{us, PollAgain}, {2 * us, PollAgain}}},
	} {
		var s Spell
		for _, l := range c.looks {
			require.Equal(t, l.want, c.idle.Next(&s, l.at), "%s, at %v", c.name, l.at)
		}
	}
}

func TestIdleLearnsFromAYield(t *testing.T) {
	for _, c := range []struct {
		name   string
		took   time.Duration
		looks  int  // at the clock, in four strides of polls
		next   Step // straight after it
		inTime Step // the second step of a spell much later
	}{
		{"nobody else ran", crowdedYield, 4, PollAgain, PollAgain},
		{"another thread ran", crowdedYield + 1, 4 * spinStride, YieldThread, YieldThread},
		{"another thread kept the processor", hoggedYield + 1, 4 * spinStride, Sleep, YieldThread},
	} {
		idle, s := Idle{Spin: time.Second}, Spell{}
		idle.Next(&s, us)
		idle.Yielded(&s, 10*us, 10*us+c.took)
		looks := 0
		for range 4 * spinStride {
			if idle.Due(&s) {
				looks++
			}
		}
		require.Equal(t, c.looks, looks, c.name)
		require.Equal(t, c.next, idle.Next(&s, 10*us+c.took), c.name)

		later, s := 10*us+c.took+hoggedFor, Spell{}
		idle.Next(&s, later)
		require.Equal(t, c.inTime, idle.Next(&s, later), c.name)
		idle.Yielded(&s, later, later)
		require.Equal(t, PollAgain, idle.Next(&s, later), "%s, and then a yield was quick", c.name)
	}
}

func TestIdleGivesWayToGoroutines(t *testing.T) {
	for oneThread, want := range map[bool][]bool{false: {false, true, false}, true: {true, true, true}} {
		idle, s := Idle{Spin: time.Second, OneThread: oneThread}, Spell{}
		idle.Next(&s, 0)
		var got []bool
		for _, at := range []time.Duration{shareAfter - 1, shareAfter, 2 * shareAfter} {
			got = append(got, idle.Yielded(&s, at, at))
		}
		require.Equal(t, want, got, "one thread: %v", oneThread)
	}
}
