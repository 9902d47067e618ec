package coll

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// A spyContext ends once the group is seen to wait for just these ranks.
type spyContext struct {
	context.Context
	g      *Group
	ranks  []int
	seen   Waiting
	cancel func()
}

func (c *spyContext) Err() error {
	if w, ok := c.g.Waiting(); ok && slices.Equal(w.Ranks, c.ranks) {
		c.seen = w
		c.cancel()
	}
	return c.Context.Err()
}

func TestAWaitThatEndsNamesTheAwaited(t *testing.T) {
	for _, provider := range []string{"shm", "sockets", "released"} {
		nodes := setup{provider: provider, cq: unlocked, together: true}.revised(1).open(t, 5)
		for _, n := range nodes {
			n.name = func(rank int) string { return fmt.Sprint("node ", rank) }
		}
		for _, rank := range []int{1, 3} {
			require.NoError(t, StartGatherv(nodes[rank].Group, nil, []int{1}, nil, nil, 0, 0))
		}
		_, err := nodes[0].await(2)
		require.NoError(t, err)
		ctx := &spyContext{g: nodes[0].Group, ranks: []int{2, 4}}
		ctx.Context, ctx.cancel = context.WithCancel(nodes[0].ctx)
		err = Gatherv(ctx, ctx.g, make([]int, 5), []int{1}, []int{1, 1, 1, 1, 1}, nil, 0)
		require.EqualError(t, err, "weft: gatherv: group revoked by node 0: context canceled while waiting for node 2, node 4")
		require.Equal(t, Waiting{"gatherv of int with root 0", 1, []int{2, 4}}, ctx.seen)
		require.Equal(t, []uint64{1, 1, 0}, []uint64{nodes[0].Started(), nodes[1].Started(), nodes[2].Started()})
		require.ErrorContains(t, Barrier(nodes[1].ctx, nodes[1].Group), "by node 0: context canceled while waiting for node 2")
		_, ok := nodes[0].Waiting()
		require.False(t, ok)
	}
}

func TestAnOffloadedBarrierNamesThoseWhoHaveNotEntered(t *testing.T) {
	nodes := overShm.open(t, 10)
	for range 2 {
		must(t, nodes, func(n *node) error { return Barrier(n.ctx, n.Group) })
	}
	n, ended := nodes[2], make(chan error)
	require.True(t, n.BarrierOffloaded())
	require.NoError(t, StartBarrier(nodes[1].Group, 0))
	ctx, cancel := context.WithCancel(n.ctx)
	defer cancel()
	go func() { ended <- Barrier(ctx, n.Group) }()
	var w Waiting // a member enters only once it has checked the earlier collectives
	for absent := []int{0, 3, 4, 5, 6, 7, 8, 9}; !slices.Equal(w.Ranks, absent); w, _ = n.Waiting() {
		require.NoError(t, n.ctx.Err(), "%v", w)
		runtime.Gosched()
	}
	require.Equal(t, Waiting{"barrier", 3, w.Ranks}, w)
	cancel()
	require.ErrorContains(t, <-ended, "waiting for rank 0, rank 3, rank 4, rank 5, rank 6, rank 7, and 2 more")
}

func TestErrorsShowNoHandles(t *testing.T) {
	for _, provider := range providers {
		for _, k := range []kind{barrier, allreduce} {
			nodes := setup{provider: provider}.open(t, 2)
			must(t, nodes, func(n *node) error { return Barrier(n.ctx, n.Group) })
			require.NoError(t, nodes[1].ep.Close())
			err := nodes[0].try(k, 1, 0)
			require.ErrorIs(t, err, fabric.ErrPeerLost)
			require.NotRegexp(t, `peer \d|.weft: `, errors.Join(err, nodes[0].Close()).Error())
		}
	}
}
