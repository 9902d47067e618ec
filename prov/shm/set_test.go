package shm

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/testenv"
)

// A removal moves at most one other value, so losing many peers costs as much for each as losing one.
func TestSet(t *testing.T) {
	var s set[place]
	var places [50]place
	var present [len(places)]bool
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		i, before := random.IntN(len(places)), places
		present[i] = random.IntN(2) == 0
		if present[i] {
			s.add(&places[i], &places[i])
		} else {
			s.remove(&places[i])
		}
		members, moved := 0, 0
		for j, at := range places {
			require.Equal(t, present[j], at != 0)
			if at != 0 {
				members++
				require.Same(t, &places[j], s[at-1].value)
			}
			if j != i && at != before[j] {
				moved++
			}
		}
		require.Len(t, s, members)
		require.LessOrEqual(t, moved, 1)
	}
}

func TestLostLinksLeaveThePort(t *testing.T) {
	var s spy
	hub := s.open(t, manual)
	var spokes []*testenv.Node
	for range 6 {
		spokes = append(spokes, testenv.Open(t, Provider(), manual))
		connect(spokes[len(spokes)-1], hub)
	}
	hub.Others = nil
	for _, i := range []int{0, 3, 3, 1, 1, 0} {
		peer := hub.Insert(spokes[i].Name())
		require.NoError(t, spokes[i].Disconnect(spokes[i].Insert(hub.Name())))
		_ = awaitLoss(t, hub, peer) // it checks the error
		spokes = slices.Delete(spokes, i, i+1)
		for _, n := range spokes {
			pass(t, n, hub, n.Insert(hub.Name()), 8)
		}
		require.Len(t, s.port.links, len(spokes))
	}
	require.Empty(t, s.port.hot)
	require.Empty(t, s.port.awake)
}
