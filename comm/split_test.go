package comm

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// Ranks 0 and 1 keep every other slot each, so that they have none in common.
func TestSplitReachesItsLimitWithNoSlotInCommon(t *testing.T) {
	for _, cfg := range []Config{{}, {Provider: "sockets", CQ: unlocked}, {Provider: "released"}} {
		errs := launch(t, cfg, 3, func(ctx context.Context, world *Comm) error {
			var own []*Comm
			for range slotCount - 1 {
				c, err := world.Split(ctx, []int{0, 1, -1}[world.Rank()], 0)
				if err != nil {
					return err
				}
				own = append(own, c)
			}
			for i := world.Rank(); i < len(own); i += 2 {
				if err := own[i].Close(); err != nil {
					return err
				}
			}
			// Rank 1 has one more open than rank 0.
			var last *Comm
			for range slotCount/2 - 1 {
				var err error
				sum := []int{1}
				if last, err = world.Split(ctx, 0, 0); err == nil {
					err = Allreduce(ctx, last, sum, sum, Sum)
				}
				if err = errors.Join(err, expect("sum", sum[0], 3)); err != nil {
					return err
				}
			}
			sent, err := StartSend(last, make([]byte, large), (last.Rank()+1)%3, 0)
			status, recvErr := Recv(ctx, last, make([]byte, large), AnyRank, 0)
			err = errors.Join(err, recvErr, WaitAll(ctx, sent), expect("sender", status.Rank, (last.Rank()+2)%3), Barrier(ctx, last))

			_, full := world.Split(ctx, min(world.Rank(), 1), 0)
			if world.Rank() > 0 {
				full = errors.Join(expectError(full, fabric.ErrBusy), expectText(full, "rank 1: in use: it has 768 communicators open"))
			}
			return errors.Join(err, full, expect("few endpoints", len(world.job.slots.allEndpoints()) <= 3, true), Barrier(ctx, world))
		})
		require.NoError(t, errors.Join(errs...), cfg.Provider)
	}
}
