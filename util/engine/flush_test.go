package engine

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// A peer may pull from an offered buffer until its link has drained, so the send
// outlives the link, and Flush must wait for it.
func TestFlushWaitsForALinkThatDrains(t *testing.T) {
	for _, relink := range []bool{false, true} {
		net := newSimNet(1)
		net.direct = true
		r := plainRig(t, net)
		p, h := r.admit(1)
		for len(p.w.peer.offers) == 0 { // the medium declines some
			require.NoError(t, r.ep.Send(noise[:100_000], fabric.SendOp{To: h}))
		}
		require.NoError(t, r.ep.Disconnect(h))
		if relink {
			r.admit(1)
		}
		r.take()

		r.port.pause = func() { p.w.step(true); net.now += lastLook }
		require.ErrorIs(t, r.ep.Flush(context.Background(), h), fabric.ErrPeerLost)
		require.Empty(t, r.ep.liveOperations())
		require.NoError(t, r.ep.Flush(context.Background(), h))
	}
}
