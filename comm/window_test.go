package comm

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestWindow(t *testing.T) {
	const n, ranks = 3000, 3 // more than one atomic takes
	everywhere(t, ranks, checking(func(ctx context.Context, c *Comm, k *checker) {
		own, next := make([]int, n+c.Rank()), (c.Rank()+1)%ranks
		w, err := NewWindow(ctx, c, own)
		k.ok(err, expect("the length", w.Len(2), n+2))
		k.ok(w.Put(ctx, []int{10 + c.Rank()}, next, n-1), w.Put(ctx, own, NoRank, 0), Barrier(ctx, c))
		k.equal("what was put", own[n-1], 10+(c.Rank()+2)%ranks)
		k.ok(Barrier(ctx, c))

		ones, old := slices.Repeat([]int{1}, n-1), make([]int, n-1)
		k.ok(WaitAll(ctx, started(w.StartAccumulate(nil, ones, Sum, 0, 0)), started(w.StartAccumulate(old, ones, Sum, 0, 0))))
		k.ok(expect("the first of two came first", slices.Min(old) > 0, true), Barrier(ctx, c))
		k.ok(WaitAll(ctx, started(w.StartGet(old, 0, 0))), expect("the sums", []int{slices.Min(old), slices.Max(old)}, []int{2 * ranks, 2 * ranks}))

		was, err := w.CompareAndSwap(ctx, 0, 1+c.Rank(), 1, 5)
		k.ok(err)
		winners, err := AllreduceValue(ctx, c, map[bool]int{true: 1}[was == 0], Sum)
		k.ok(err, expect("the winners", winners, 1))

		k.fails(w.Get(ctx, old, 1, 3), fabric.ErrInvalid, "outside the 3001 in the window of rank 1")
		k.fails(w.Get(ctx, old, AnyRank, 0), fabric.ErrInvalid)
		k.fails(w.Accumulate(ctx, nil, ones, Prod, 1, 0), fabric.ErrInvalid)
		k.fails(w.Accumulate(ctx, old[:1], ones, Sum, 1, 0), fabric.ErrInvalid)
		k.ok(w.Accumulate(ctx, nil, nil, Sum, 1, 0), w.Close(ctx))
		k.fails(w.Get(ctx, old, 1, 0), fabric.ErrClosed)

		cells, err := NewWindow(ctx, c, particles(c.Rank()))
		got := make([]particle, 1)
		k.ok(err, cells.Get(ctx, got, 2, 1), expect("the struct", got, particles(2)[1:]))
		k.fails(cells.Accumulate(ctx, nil, got, Sum, 2, 0), fabric.ErrInvalid, "comm.particle")
		k.ok(cells.Close(ctx))
	}))
}

func TestWindowsOfTwoTypes(t *testing.T) {
	require.NoError(t, errors.Join(launch(t, Config{}, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
		var err error
		if c.Rank() == 0 {
			_, err = NewWindow(ctx, c, []int64{0})
		} else {
			_, err = NewWindow(ctx, c, []float64{0})
		}
		k.fails(err, ErrMismatch, "int64", "float64")
	}))...))
}

func TestWindowOfARankThatIsLost(t *testing.T) {
	for _, slowly := range []bool{false, true} {
		require.NoError(t, errors.Join(launch(t, Config{}, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
			w, err := NewWindow(ctx, c, []int{0})
			if k.ok(err, Barrier(ctx, c)); c.Rank() == 1 {
				if slowly { // it stops after the first step of its endpoint's Close
					k.ok(w.region.Close())
					_, _ = Recv[byte](ctx, c, nil, 0, 0)
				}
				return
			}
			for err == nil {
				err = w.Accumulate(ctx, nil, []int{1}, Sum, 1, 0)
			}
			k.equal("an error for a rank that has gone", errors.Is(err, fabric.ErrPeerLost), true)
			k.fails(err, ErrRevoked, "at offset 0 in the window of rank 1")
		}))...))
	}
}

func TestAPanicPassesADeferredCloseOfAWindow(t *testing.T) {
	trouble := errors.New("the real cause")
	require.ErrorIs(t, RunLocal(patient(t), 3, func(ctx context.Context, c *Comm) error {
		w, err := NewWindow(ctx, c, []int{0})
		if err != nil {
			return err
		}
		defer func() { _ = w.Close(ctx) }()
		if c.Rank() == 1 {
			panic(trouble)
		}
		if _, err = Recv[byte](ctx, c, nil, 1, 0); errors.Is(err, context.DeadlineExceeded) {
			t.Error("the panic was held up")
		}
		return err
	}), trouble)
}
