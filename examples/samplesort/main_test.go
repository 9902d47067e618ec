package main

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/comm"
)

func TestEqualsASerialSort(t *testing.T) {
	for _, c := range []struct{ ranks, count int }{{1, 10}, {3, 0}, {4, 2}, {5, 3000}} {
		var want []star
		for rank := range c.ranks {
			want = append(want, randomStars(rank, c.count)...)
		}
		slices.SortFunc(want, byDistance)
		parts := make([][]star, c.ranks)
		require.NoError(t, comm.RunLocal(t.Context(), c.ranks, func(ctx context.Context, world *comm.Comm) (err error) {
			parts[world.Rank()], err = sampleSort(ctx, world, randomStars(world.Rank(), c.count))
			return err
		}))
		require.True(t, slices.Equal(want, slices.Concat(parts...)), "%+v", c)
		for _, part := range parts {
			require.LessOrEqual(t, len(part), 2*c.count, "%+v", c)
		}
	}
}
