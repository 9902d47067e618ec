package coll

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// inStep runs one trial on each member of a setup that is together: the first
// blocks if it is asked to, and the others never.
func inStep(nodes []*node, trials []*trial, blocking bool) (err error) {
	started := 0
	for i, n := range nodes {
		if i > 0 || !blocking {
			err = errors.Join(err, trials[i].start(n.Group, 0))
			started++
		}
	}
	if blocking {
		err = errors.Join(err, trials[0].run(nodes[0]))
	}
	for started > 0 && err == nil {
		got, readErr := nodes[0].cq.Read(nodes[0].event[:])
		started, err = started-got, errors.Join(readErr, nodes[0].event[0].Err, nodes[0].ctx.Err())
	}
	return err
}

func TestSuccessAllocatesNothingAndCountsNoError(t *testing.T) {
	const size = 4
	s := setup{provider: "shm", cq: unlocked, together: true}
	apart := s.revised(1)
	apart.hosts = []int{0, 1, 0, 0}
	for _, s := range []setup{s, s.revised(2), apart} {
		nodes := s.open(t, size)
		var linking []*trial
		for rank := range size {
			linking = append(linking, newTrial(alltoall, rank, size, 1, 0))
		}
		require.NoError(t, inStep(nodes, linking, false))
		for k := barrier; k <= exscan; k++ {
			var rounds [][]*trial // which differ, so that each is planned anew
			for i := range size {
				v := variant{kind: k, count: 2, triples: i == 1, sums: i == 2}
				if k.hasRoot() {
					v.root = i
				}
				if i == 3 {
					v.count = largeCount(k)
				}
				rounds = append(rounds, nil)
				for rank := range size {
					rounds[i] = append(rounds[i], v.trial(rank, size))
				}
			}
			for _, blocking := range []bool{false, true} {
				var failure error
				all := func() {
					for _, trials := range rounds {
						failure = errors.Join(failure, inStep(nodes, trials, blocking))
					}
				}
				for range 10 { // the ledger's messages take a while to fill the provider's pools
					all()
				}
				allocs := testing.AllocsPerRun(40, all)
				about := fmt.Sprintf("%v, blocking %v, %+v", k, blocking, s)
				require.NoError(t, failure, about)
				require.Zero(t, allocs, about)
				for _, n := range nodes {
					require.Zero(t, n.ep.Stats().Errors, about)
				}
			}
		}
		require.True(t, nodes[0].BarrierOffloaded())
	}
}

func TestAFloodOfCollectivesIsGivenBack(t *testing.T) {
	const flood = 20000
	nodes := setup{provider: "shm", cq: unlocked, together: true}.open(t, 2)
	var groups [2]*Group
	ended := 0
	for i, n := range nodes {
		cfg := n.config
		var err error
		cfg.Events, err = n.ep.OpenChannel(fabric.ChannelConfig{Number: 9, Handler: func(fabric.Completion) { ended++ }})
		require.NoError(t, err)
		cfg.Channel += Channels
		groups[i], err = NewGroup(n.ep, cfg)
		require.NoError(t, err)
	}
	before := testenv.LiveHeap()
	for _, g := range groups {
		sum := []int{0}
		for range flood {
			require.NoError(t, StartAllreduce(g, sum, sum, Sum, 0))
		}
	}
	for ended < 2*flood {
		require.NoError(t, errors.Join(nodes[0].ep.Progress(), nodes[0].ctx.Err()))
	}
	require.Less(t, testenv.LiveHeap()-before, 4<<20)
	require.NoError(t, errors.Join(groups[0].Err(), groups[1].Err()))
}
