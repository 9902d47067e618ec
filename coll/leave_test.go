package coll

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestACollectiveFailsWithoutAMemberThatHasLeft(t *testing.T) {
	const size, leaver = 5, 2
	for _, s := range []setup{{provider: "sockets"}, overShm, {provider: "shm", ep: smallest}, {provider: "released", ep: smallest}} {
		for _, k := range []kind{barrier, allreduce, alltoall} {
			for _, before := range []int{0, 2} { // after two, a barrier is offloaded
				about := fmt.Sprint(s.provider, ", ", k, " after ", before)
				errs := each(t, s.open(t, size), func(n *node) error {
					for range before {
						if err := n.try(k, 1, 0); err != nil {
							return errors.New(err.Error()) // so that it is of no wanted kind
						}
					}
					if n.Rank() == leaver {
						return n.Close()
					}
					return n.try(k, 1, 0)
				})
				require.NoError(t, errs[leaver], about)
				errs = append(errs[:leaver], errs[leaver+1:]...)
				requireRevoked(t, errs, fabric.ErrPeerLost, about)
				require.ErrorContains(t, errs[0], "left", about)
			}
		}
	}
}

func TestAFarewellMakesOneLinkAtMost(t *testing.T) {
	nodes := setup{provider: "shm", cq: unlocked, together: true}.open(t, 8)
	require.NoError(t, nodes[0].Close())
	require.NoError(t, nodes[0].ep.Flush(nodes[0].ctx, fabric.AnyPeer))
	require.EqualValues(t, 1, nodes[0].ep.Stats().LinksMade)
}

func TestLingerBoundsTheWaitForThePreviousRank(t *testing.T) {
	nodes := overShm.open(t, 2)
	nodes[0].config.Linger = 20 * time.Millisecond
	regroup(t, nodes)
	require.NoError(t, nodes[0].asRoot())
	require.False(t, nodes[0].Settled())
	start := time.Now()
	require.NoError(t, nodes[0].Close())
	require.Less(t, time.Since(start), defaultLinger/2)
	require.NoError(t, Broadcast(nodes[1].ctx, nodes[1].Group, []int{0}, 0))
}

// The other member makes no progress, so not even a link is made for the notice.
func TestNoticesDoNotOutlastADeadline(t *testing.T) {
	n := setup{provider: "sockets", cq: unlocked}.open(t, 2)[0]
	ctx, cancel := context.WithTimeout(n.ctx, 20*time.Millisecond)
	defer cancel()
	start := time.Now()
	require.ErrorIs(t, Barrier(ctx, n.Group), context.DeadlineExceeded)
	require.Less(t, time.Since(start), noticeWait/2)
}
