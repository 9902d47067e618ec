package coll

import (
	"errors"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func (n *node) asRoot() error { return Broadcast(n.ctx, n.Group, []int{1}, n.Rank()) }

func TestARootRunsAheadWithinBounds(t *testing.T) {
	for _, provider := range providers {
		nodes := setup{provider: provider, cq: unlocked, together: true}.open(t, 3)
		root := nodes[0]
		for i := range maxUnchecked {
			require.NoError(t, Broadcast(root.ctx, root.Group, []int{i}, 0), provider)
		}
		sends := root.ep.Stats().Sends
		require.NoError(t, StartBroadcast(root.Group, []int{maxUnchecked}, 0, 0))
		for range 100 {
			require.NoError(t, root.ep.Progress())
		}
		require.Equal(t, sends, root.ep.Stats().Sends, "%s: the root went past the bound", provider)

		for i := range maxUnchecked + 1 {
			for _, n := range nodes[1:] {
				got := []int{-1}
				require.NoError(t, Broadcast(n.ctx, n.Group, got, 0))
				require.Equal(t, i, got[0])
			}
		}
		events, err := root.await(1)
		require.NoError(t, errors.Join(err, events[0].Err))
	}
}

// Two roots need nothing from each other, so a broadcast may succeed on both.
func TestADisagreementIsFoundAfterItsCollective(t *testing.T) {
	for name, findOut := range map[string]func(*node) error{
		"by a barrier":    func(n *node) error { return Barrier(n.ctx, n.Group) },
		"by an allreduce": func(n *node) error { return n.try(allreduce, 1, 0) },
		"by progress alone": func(n *node) (err error) {
			for err == nil {
				err = errors.Join(n.ep.Progress(), n.Err(), n.ctx.Err())
			}
			return err
		},
		"by Close": (*node).Close,
	} {
		for _, provider := range providers {
			nodes := setup{provider: provider, cq: unlocked, together: true}.open(t, 2)
			require.NoError(t, nodes[0].asRoot(), "%s, %s", name, provider)
			require.NoError(t, StartBroadcast(nodes[1].Group, []int{1}, 1, 0))
			err := findOut(nodes[0])
			requireRevoked(t, []error{err}, ErrMismatch, name+", "+provider)
			require.ErrorContains(t, err, "broadcast of 1 int with root 1")
		}
	}
}

// A member that waits for its data must not miss an earlier disagreement.
func TestADisagreementEndsALaterWait(t *testing.T) {
	for _, s := range []setup{{provider: "sockets", cq: unlocked}, {provider: "shm", ep: smallest}, {provider: "released", ep: smallest}} {
		errs := each(t, s.open(t, 2), func(n *node) error {
			got := []int{0}
			return errors.Join(Broadcast(n.ctx, n.Group, got, 0), n.asRoot(), Broadcast(n.ctx, n.Group, got, 1-n.Rank()))
		})
		requireRevoked(t, errs, ErrMismatch, s.provider)
	}
}

func TestACollectiveWithoutARootWaitsForEarlierOpenings(t *testing.T) {
	n := setup{provider: "shm", cq: unlocked, together: true}.open(t, 2)[0]
	require.NoError(t, n.asRoot())
	sends := n.ep.Stats().Sends
	require.NoError(t, StartAllreduce(n.Group, []int{0}, []int{0}, Sum, 0))
	require.Equal(t, sends, n.ep.Stats().Sends)
}

// The last rank finds out that the root has left before it greets it, or by doing so.
func TestARootMayLeaveBeforeTheOthersCome(t *testing.T) {
	for _, provider := range providers {
		for _, knows := range []bool{false, true} {
			nodes := setup{provider: provider, cq: fabric.CQConfig{ManualProgress: true}}.open(t, 4)
			root, last := nodes[0], nodes[3]
			early := nodes[:3]
			if knows {
				early = nodes
				must(t, nodes, func(n *node) error { return n.try(alltoall, 1, 0) })
			}
			var left atomic.Bool
			must(t, early, func(n *node) (err error) {
				if n == root {
					defer left.Store(true)
					return errors.Join(n.try(broadcast, 1, 0), n.ep.Close())
				}
				for err == nil && (!left.Load() || n == last && n.members[0].lost == nil) {
					err = errors.Join(n.ep.Progress(), n.ctx.Err())
					runtime.Gosched()
				}
				return err
			})
			must(t, nodes[1:], func(n *node) error { return errors.Join(n.try(broadcast, 1, 0), n.Close()) })
		}
	}
}

func TestCloseReportsAMemberThatNeverCame(t *testing.T) {
	nodes := overShm.open(t, 2)
	require.NoError(t, nodes[0].asRoot())
	require.NoError(t, nodes[1].ep.Close())
	requireRevoked(t, []error{nodes[0].Close()}, fabric.ErrPeerLost, "")
}

func TestANonBlockingOffloadedBarrierMeetsAnotherCollective(t *testing.T) {
	for _, provider := range []string{"shm", "released"} {
		nodes := setup{provider: provider, cq: unlocked}.open(t, 2)
		must(t, nodes, func(n *node) error { return Barrier(n.ctx, n.Group) })
		require.True(t, nodes[0].BarrierOffloaded())
		errs := each(t, nodes, func(n *node) error {
			if n.Rank() == 1 {
				return n.try(allreduce, 1, 0)
			}
			if err := StartBarrier(n.Group, 0); err != nil {
				return err
			}
			events, err := n.await(1)
			if err != nil {
				return err
			}
			n.deliverNotices()
			return events[0].Err
		})
		requireRevoked(t, errs, ErrMismatch, provider)
	}
}

// The receive that watched over a slow barrier must not take what comes next.
func TestASlowOffloadedBarrierLeavesNoReceive(t *testing.T) {
	nodes := setup{provider: "shm", cq: unlocked}.open(t, 2)
	must(t, nodes, func(n *node) error { return Barrier(n.ctx, n.Group) })
	early := nodes[0]
	require.NoError(t, StartBarrier(early.Group, 0))
	for range 4 * briefPolls {
		require.NoError(t, early.ep.Progress())
	}
	require.Len(t, early.openings.unchecked, 1)
	must(t, nodes, func(n *node) (err error) {
		if n != early {
			err = Barrier(n.ctx, n.Group)
		}
		return errors.Join(err, n.try(allgather, 5, 0))
	})
	require.Empty(t, early.openings.unchecked)
	require.Zero(t, early.ep.Stats().Errors, "the barrier succeeded")
}
