package coll

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// revised has the group speak revision 2.
func (s setup) revised(crowding int) setup {
	s.revision, s.crowding = 2, crowding
	return s
}

func TestTeamsAgreeWithSerialReference(t *testing.T) {
	for _, c := range [][2]int{{1, 4}, {2, 1}, {2, 2}, {3, 2}, {5, 1}, {6, 100}, {4, 1}, {7, 2}, {8, 4}, {9, 1}, {11, 3}, {16, 2}, {19, 4}, {24, 8}} {
		t.Run(fmt.Sprint(c[0], " members, crowding ", c[1]), func(t *testing.T) {
			s := setup{provider: "sockets", ep: fabric.EndpointConfig{Window: 32 << 10}}
			if c[0] > 6 {
				s.provider = "shm" // which is quicker
			}
			must(t, s.revised(c[1]).open(t, c[0]), (*node).everything)
		})
	}
	for _, s := range []setup{{provider: "released", ep: smallest}, {provider: "shm", cq: unlocked}, {provider: "shm", ep: smallest}} {
		must(t, s.revised(2).open(t, 5), (*node).everything)
	}
}

func TestCrowdingLeavesTheBitsAlone(t *testing.T) {
	const size = 11
	var want []float64
	for _, crowding := range []int{1, 2, 4, 8} {
		var results [size][]float64
		must(t, overShm.revised(crowding).open(t, size), func(n *node) error {
			random, v := rand.New(rand.NewPCG(1, uint64(n.Rank()))), make([]float64, 100)
			for i := range v {
				v[i] = math.Ldexp(random.NormFloat64(), random.IntN(40))
			}
			results[n.Rank()] = v
			return Allreduce(n.ctx, n.Group, v, v, Sum)
		})
		if want == nil {
			want = results[0]
		}
		for rank, got := range results {
			require.Equal(t, want, got, "crowding %d, rank %d", crowding, rank)
		}
	}
}

// plannedSends counts the messages of a collective, on all of eight members.
func plannedSends(t *testing.T, s setup, k kind) (sends int) {
	nodes := s.open(t, 8)
	must(t, nodes, func(n *node) error { return errors.Join(n.try(k, 1, 0), n.try(k, 1, 0)) })
	for _, n := range nodes {
		for _, step := range n.spare[len(n.spare)-1].plan.steps {
			if step.action == doSend || step.action == doGreet {
				sends++
			}
		}
	}
	return sends
}

func TestRevision2SendsFewerMessages(t *testing.T) {
	s := setup{provider: "sockets"}
	require.Equal(t, 15, plannedSends(t, s, broadcast))
	require.Equal(t, 7, plannedSends(t, s.revised(1), broadcast))
	for _, k := range []kind{barrier, allreduce, allgather} {
		require.Equal(t, 24, plannedSends(t, s.revised(1), k), k)
		require.Equal(t, 14, plannedSends(t, s.revised(4), k), k)
	}
}

func TestTheLedgerFindsEveryDisagreement(t *testing.T) {
	for name, s := range map[string]setup{
		"sockets": {provider: "sockets", crowding: 4}, "shm": overShm, "unlocked": {provider: "shm", cq: unlocked, crowding: 2},
		"released": {provider: "released", ep: smallest}, "hosts": {provider: "shm", hosts: inTurn(7, 3)},
	} {
		for _, size := range []int{2, 7} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				s := s
				if s.hosts != nil {
					s.hosts = s.hosts[:size]
				}
				nodes, random := s.revised(s.crowding).open(t, size), rand.New(rand.NewPCG(1, 2))
				for round := range 60 {
					// One member makes another call, after some that all agree on.
					odd, before := random.IntN(size), random.IntN(3)*random.IntN(40)
					var calls [2]struct {
						k           kind
						count, root int
					}
					for i := range calls {
						c := &calls[i]
						c.k = barrier + kind(random.IntN(int(exscan)))
						c.count, c.root = 1+i+random.IntN(2)*largeCount(c.k), random.IntN(size)
					}
					if calls[0].k == barrier && calls[1].k == barrier {
						continue
					}
					errs := each(t, nodes, func(n *node) error {
						for i := range before {
							if err := n.try([]kind{broadcast, barrier, reduce, broadcast}[(i/7+round)%4], 1, i%size); err != nil {
								return err
							}
						}
						c := calls[0]
						if n.Rank() == odd {
							c = calls[1]
						}
						return n.outcome(newTrial(c.k, n.Rank(), size, c.count, c.root))
					})
					requireRevoked(t, errs, ErrMismatch, fmt.Sprintf("%+v, odd rank %d, after %d", calls, odd, before))
					regroup(t, nodes)
				}
			})
		}
	}
}

// No member's neighbour is waiting, so only what is passed round the ring can find it.
func TestAWaitFindsADistantDisagreement(t *testing.T) {
	for _, blocking := range []bool{true, false} {
		nodes := overShm.revised(1).open(t, 5)
		errs := each(t, nodes, func(n *node) error {
			for range 3 { // of which only the first is shown at once
				if err := Broadcast(n.ctx, n.Group, []int{0}, 4); err != nil {
					return err
				}
			}
			big := make([]byte, directBlock)
			switch {
			case n.Rank() == 2:
				return Gather(n.ctx, n.Group, nil, big, 1)
			case n.Rank() > 0:
				return Gather(n.ctx, n.Group, nil, big, 0)
			case blocking:
				return Gather(n.ctx, n.Group, make([]byte, 5*len(big)), big, 0)
			}
			if err := StartGather(n.Group, make([]byte, 5*len(big)), big, 0, 0); err != nil {
				return err
			}
			events, err := n.await(1)
			return errors.Join(err, events[0].Err)
		})
		requireRevoked(t, errs[:1], ErrMismatch, fmt.Sprint("blocking: ", blocking))
	}
}

func TestCloseChecksTheLedger(t *testing.T) {
	for _, agree := range []bool{true, false} {
		nodes := overShm.revised(1).open(t, 2)
		errs := each(t, nodes, func(n *node) error {
			err := errors.Join(Broadcast(n.ctx, n.Group, []int{0}, 0), Broadcast(n.ctx, n.Group, []int{0}, 0))
			if agree {
				return errors.Join(err, Broadcast(n.ctx, n.Group, []int{0}, 0))
			}
			return errors.Join(err, n.asRoot())
		})
		// The other member makes no more calls, so it must be reminded.
		if err := errors.Join(errs[0], nodes[0].Close()); agree {
			require.NoError(t, err)
			require.Equal(t, uint64(3), nodes[0].ledger.checked)
		} else {
			require.ErrorIs(t, err, ErrMismatch)
		}
	}
}

func TestALedgerBoundsARootAndOutlivesALostNeighbour(t *testing.T) {
	nodes := overShm.revised(1).open(t, 4)
	root := nodes[0]
	for range maxUnchecked {
		require.NoError(t, Broadcast(root.ctx, root.Group, []int{0}, 0))
	}
	require.NoError(t, StartBroadcast(root.Group, []int{0}, 0, 0))
	ended, cancel := context.WithCancel(root.ctx)
	cancel()
	n, _ := root.cq.Wait(ended, root.event[:])
	require.Zero(t, n, "the root went past the bound")

	require.NoError(t, nodes[3].ep.Close()) // the previous rank, which is no child of the root's
	events, err := root.await(1)
	require.NoError(t, errors.Join(err, events[0].Err))
}

func FuzzLedger(f *testing.F) {
	f.Add(uint8(3), []byte{1, 7: 0, 15: 0})
	f.Fuzz(func(t *testing.T, begun uint8, b []byte) {
		l := ledger{begun: uint64(begun)}
		for range 200 {
			if len(b) >= 8 {
				l.add(b[:min(len(b), noticeSize)&^7], 2)
			}
		}
		require.LessOrEqual(t, l.checked, l.begun)
		require.LessOrEqual(t, len(l.theirs), 2*maxUnchecked+ledgerBatch)
	})
}
