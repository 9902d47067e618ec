package comm

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

// coll tests the algorithms. This shows that each call hands over its arguments in their order.
func TestScansAndUnevenCollectives(t *testing.T) {
	for name, blocking := range map[string]bool{"blocking": true, "started": false} {
		t.Run(name, func(t *testing.T) {
			require.NoError(t, RunLocal(patient(t), 3, func(ctx context.Context, c *Comm) error {
				var k checker
				rank, counts := c.Rank(), []int{1, 2, 3}
				try := func(what string, want []int, call func(dst []int) error, start func(dst []int) (Request, error)) {
					dst := make([]int, len(want))
					if blocking {
						k.ok(call(dst))
					} else {
						k.ok(WaitAll(ctx, started(start(dst))))
					}
					k.equal(what, dst, want)
				}
				own, six := []int{rank + 1}, []int{1, 2, 3, 4, 5, 6}

				try("Scan", [][]int{{1}, {3}, {6}}[rank],
					func(dst []int) error { return Scan(ctx, c, dst, own, Sum) },
					func(dst []int) (Request, error) { return StartScan(c, dst, own, Sum) })
				try("Exscan", [][]int{{0}, {1}, {3}}[rank],
					func(dst []int) error { return Exscan(ctx, c, dst, own, Sum) },
					func(dst []int) (Request, error) { return StartExscan(c, dst, own, Sum) })
				try("ReduceScatter", [][]int{{3}, {6, 9}, {12, 15, 18}}[rank],
					func(dst []int) error { return ReduceScatter(ctx, c, dst, six, counts, Sum) },
					func(dst []int) (Request, error) { return StartReduceScatter(c, dst, six, counts, Sum) })
				offsets := []int{5, 3, 0}
				try("Scatterv", [][]int{{6}, {4, 5}, {1, 2, 3}}[rank],
					func(dst []int) error { return Scatterv(ctx, c, dst, six, counts, offsets, 1) },
					func(dst []int) (Request, error) { return StartScatterv(c, dst, six, counts, offsets, 1) })
				same := []int{rank + 1, rank + 1, rank + 1}
				try("Alltoallv", [][]int{{6, 6, 6}, {4, 5, 4, 5, 4, 5}, {1, 2, 3, 1, 2, 3, 1, 2, 3}}[rank],
					func(dst []int) error { return Alltoallv(ctx, c, dst, six, same, nil, counts, offsets) },
					func(dst []int) (Request, error) { return StartAlltoallv(c, dst, six, same, nil, counts, offsets) })
				return k.err()
			}))
		})
	}
}

func TestStartedStridedSendAndPut(t *testing.T) {
	require.NoError(t, RunLocal(patient(t), 2, func(ctx context.Context, c *Comm) error {
		other, from, to, part := 1-c.Rank(), []int{1, 2, 3, 4}, make([]int, 4), make([]int, 3)
		sending := started(StartSendStrided(c, from, other, 7, Stride{2, 2}))
		clear(from) // the call has copied the elements
		_, received := RecvStrided(ctx, c, to, other, 7, Stride{2, 3})
		w, err := NewWindow(ctx, c, part)
		if err != nil {
			return err
		}
		put := WaitAll(ctx, sending, started(w.StartPut([]int{c.Rank() + 5}, other, 2)))
		return errors.Join(received, put, w.Close(ctx),
			expect("the grid", to, []int{1, 0, 0, 3}), expect("the window", part, []int{0, 0, other + 5}))
	}))
}
