package shm

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

func TestChooserFollowsTheQuickerWay(t *testing.T) {
	var (
		c     chooser
		clock time.Duration
	)
	now := func() time.Duration { return clock }
	// share is the percentage of messages that go by the ring, at these times for one.
	share := func(size int, took [2]time.Duration) int {
		const spells = 4 * trialEvery
		ring := 0
		for range spells {
			way := c.start(size, now)
			clock += took[way]
			c.arrived(way, size, now)
			ring += way
		}
		return 100 * ring / spells
	}
	require.Greater(t, share(1<<20, [2]time.Duration{byPull: 200, byRing: 100}), 95)
	require.Less(t, share(pullSize, [2]time.Duration{byPull: 10, byRing: 20}), 5, "another size has its own history")
	require.Less(t, share(1<<20, [2]time.Duration{byPull: 200, byRing: 400}), 5, "the way in use got slower")
	require.Greater(t, share(1<<20, [2]time.Duration{byPull: 200, byRing: 100}), 70, "a trial finds that the other got quicker")
}

func TestChooserSoonDoubtsAColdStart(t *testing.T) {
	var (
		c     chooser
		clock time.Duration
		tries [2]int
	)
	now := func() time.Duration { return clock }
	for range 3 * firstTrial {
		way, took := c.start(pullSize, now), [2]time.Duration{byPull: 20, byRing: 10}
		if tries[way]++; way == byRing && tries[way] <= trialLength {
			took[way] = 100 // its pages are new
		}
		clock += took[way]
		c.arrived(way, pullSize, now)
	}
	require.Greater(t, tries[byRing], tries[byPull])
}

func TestMessagesOfManyLapsAreAlwaysPulled(t *testing.T) {
	const ringSize, count = 64 << 10, 3 * trialLength
	cfg := manual
	cfg.Endpoint = fabric.EndpointConfig{Window: ringSize}
	from, to := testenv.Open(t, Provider(), cfg), testenv.Open(t, Provider(), cfg)
	peer, _ := connect(from, to)
	pullsOf := func(size int) int {
		before := to.Count("shm.pulls")
		for range count {
			pass(t, from, to, peer, size)
		}
		return int(to.Count("shm.pulls") - before)
	}
	require.Equal(t, count, pullsOf(maxLaps*ringSize+1))
	require.Less(t, pullsOf(maxLaps*ringSize), count, "a smaller one tries the ring")
}
