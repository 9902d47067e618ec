package comm

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestFactorsAreNearlyEqual(t *testing.T) {
	for n, want := range map[int][]int{1: {1, 1}, 7: {7, 1}, 12: {4, 3}, 72: {9, 8}, 16: {4, 2, 2}, 360: {9, 8, 5}, 65536: {16, 16, 16, 16}} {
		got, ok := factor(n, len(want), n)
		require.True(t, ok)
		require.Equal(t, want, got)
	}
}

func TestGrid(t *testing.T) {
	require.NoError(t, errors.Join(launch(t, Config{}, 6, checking(func(ctx context.Context, c *Comm, k *checker) {
		for _, axes := range [][]Axis{{{Len: 4}, {}}, {{Len: 3}}, {{Len: -1}}} {
			_, err := NewGrid(c, axes...)
			k.fails(err, fabric.ErrInvalid, "6 ranks")
		}
		g, err := NewGrid(c, Axis{}, Axis{Periodic: true})
		y, x := c.Rank()/2, c.Rank()%2
		k.ok(err, expect("the axes", g.Axes(), []Axis{{3, false}, {2, true}}), expect("the place", g.Coords(c.Rank()), []int{y, x}))
		from, to := g.Shift(0, 1)
		k.equal("the neighbours", []int{from, to}, [][]int{{NoRank, 2 + x}, {x, 4 + x}, {2 + x, NoRank}}[y])
		k.equal("round the edge", []int{g.Neighbor(0, -3), g.At(2, 2), g.At(3, 0)}, []int{c.Rank() ^ 1, 4, NoRank})

		column, err := g.Split(ctx, 0)
		k.ok(err, expect("the column", column.Axes(), []Axis{{3, false}}), expect("the rank", column.Comm().Rank(), y))
		k.equal("the world's ranks", []int{column.Comm().WorldRank(2), column.Comm().WorldRank(3)}, []int{4 + x, NoRank})
		sum, err := AllreduceValue(ctx, column.Comm(), c.Rank(), Sum)
		k.ok(err, expect("the sum", sum, 6+3*x))
	}))...))
}
