package coll

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/element"
)

// The first release sends these.
func TestSignaturesOfNumbersAreThoseOfTheRelease(t *testing.T) {
	require.Equal(t, signature(0x3c1_0002_000000005), set[float64](&call{kind: reduce, op: Sum}, nil, nil).sign(2<<countBits|5))
	require.Equal(t, signature(0x100_0000_000000000|6<<elemShift), set[byte](&call{kind: barrier}, nil, nil).sign(0))
	var h uint64
	for _, n := range []uint64{3, 0, 7} {
		h = (h + n + 1) * 0x9e3779b97f4a7c15
		h ^= h >> 29
	}
	detail := hashCounts([]block{{count: 3}, {}, {count: 7}})
	require.Equal(t, signature(0x6e0<<opShift|h&detailMask), set[complex128](&call{kind: allgatherv}, nil, nil).sign(detail))
}

type (
	point struct{ X, Y int32 }
	pair  struct{ X, Y int32 }
)

func TestTypesOfOneSizeAreToldApart(t *testing.T) {
	for _, s := range []setup{overShm, overShm.revised(1), {provider: "released"}} {
		nodes := s.open(t, 2)
		for k := broadcast; k <= exscan; k++ {
			kept := []pair{{-1, -1}, {-1, -1}}
			errs := each(t, nodes, func(n *node) error {
				tr := &trial{variant: variant{kind: k}, dstAt: layout{counts: []int{1, 1}}, srcAt: layout{counts: []int{1, 1}}}
				if k == reduce || k == gather || k == gatherv {
					tr.root = 1
				}
				if n.Rank() == 0 {
					return withOneEach(n, tr, make([]point, 2))
				}
				return withOneEach(n, tr, kept)
			})
			requireRevoked(t, errs, ErrMismatch, k.String())
			require.ErrorContains(t, errs[1], "coll.point")
			require.ErrorContains(t, errs[1], "coll.pair")
			require.Equal(t, []pair{{-1, -1}, {-1, -1}}, kept, k)
			regroup(t, nodes)
		}
	}
}

// withOneEach runs a collective of two members with blocks of one element, and then a barrier.
// It sends copies of what dst holds.
func withOneEach[T any](n *node, tr *trial, dst []T) error {
	src := slices.Clone(dst)
	switch tr.kind {
	case allgather, allgatherv, gather, gatherv:
		src = src[:1]
	case scatter, scatterv, reduceScatter:
		dst = dst[:1]
	}
	tr.custom = Func(func(a, _ T) T { return a })
	if err := runTrial(n.ctx, n.Group, tr, dst, src); err != nil {
		return err
	}
	return Barrier(n.ctx, n.Group)
}

func TestATypeThatThisProcessNeverUsedHasNoName(t *testing.T) {
	elem, err := element.Of[[77]bool]()
	require.NoError(t, err)
	c := call{kind: allreduce, op: Min, elem: elem}
	require.Equal(t, "allreduce of another type by min", c.sign(5).describe(4))
	require.Equal(t, "broadcast of 5 bool with root 3", set[bool](&call{kind: broadcast}, nil, nil).sign(3<<countBits|5).describe(4))
}

func TestElementsWithoutASize(t *testing.T) {
	nodes := overShm.open(t, 2)
	for k := broadcast; k <= exscan; k++ {
		must(t, nodes, func(n *node) error {
			ones := layout{counts: []int{1, 1}}
			return withOneEach(n, &trial{variant: variant{kind: k}, dstAt: ones, srcAt: ones}, make([]struct{}, 2))
		})
	}
	errs := each(t, nodes, func(n *node) error {
		err := Gatherv(n.ctx, n.Group, make([]struct{}, 3), make([]struct{}, 1), []int{1, 2}, nil, 0)
		return errors.Join(err, Barrier(n.ctx, n.Group))
	})
	requireRevoked(t, errs, ErrMismatch, "")
	require.ErrorContains(t, errs[0], "rank 1 sent 1 struct {} where rank 0 expected 2")
}

func TestElementsOfOddSizes(t *testing.T) {
	type huge [splitReductionSize + 1]byte
	nodes := overShm.open(t, 3)
	add := Func(func(a, b [3]byte) [3]byte { return [3]byte{a[0] + b[0], a[1], b[2]} })
	must(t, nodes, func(n *node) error {
		r := byte(n.Rank() + 1)
		buf := slices.Repeat([][3]byte{{r, r, r}}, splitReductionSize/3+1)
		err := Allreduce(n.ctx, n.Group, buf, buf, add)
		last, err2 := AllreduceValue(n.ctx, n.Group, huge{0: r, splitReductionSize: r}, Func(func(_, b huge) huge { return b }))
		if len(slices.Compact(buf)) != 1 || buf[0] != [3]byte{6, 1, 3} || last != (huge{0: 3, splitReductionSize: 3}) {
			return errors.New("wrong result")
		}
		return errors.Join(err, err2)
	})
}

func TestBoolsAndLocated(t *testing.T) {
	nodes := overShm.open(t, 3)
	checkOp(t, nodes, And, false, true, false, true)
	checkOp(t, nodes, And, true, true, true, true)
	checkOp(t, nodes, Or, true, false, false, true)
	checkOp(t, nodes, Xor, false, true, false, true)
	type small = Located[int8]
	checkOp(t, nodes, Min, small{-3, 4}, small{-3, 9}, small{5, 0}, small{-3, 4})
	checkOp(t, nodes, Max, small{5, 1}, small{5, 1}, small{-3, 0}, small{5, 2})
	type kelvin float32
	type at = Located[kelvin]
	nan, minusZero := kelvin(math.NaN()), kelvin(math.Copysign(0, -1))
	for _, c := range []struct {
		inputs   [3]at
		min, max int
	}{
		{[3]at{{1, 0}, {nan, 7}, {nan, 5}}, 5, 5},
		{[3]at{{0, 1}, {minusZero, 2}, {0, 3}}, 2, 1},
		{[3]at{{minusZero, 1}, {0, 2}, {-1, 3}}, 3, 2},
	} {
		must(t, nodes, func(n *node) error {
			least, err := AllreduceValue(n.ctx, n.Group, c.inputs[n.Rank()], Min)
			most, err2 := AllreduceValue(n.ctx, n.Group, c.inputs[n.Rank()], Max)
			if least.At != c.min || most.At != c.max {
				return fmt.Errorf("%v: got %v and %v", c, least, most)
			}
			return errors.Join(err, err2)
		})
	}
}

func TestAllreduceValueAllocatesNothing(t *testing.T) {
	nodes := setup{provider: "shm", cq: unlocked, together: true}.open(t, 2)
	n, theirs, at := nodes[0], make([]Located[float64], 1), 1000
	require.Zero(t, testing.AllocsPerRun(100, func() {
		at++
		theirs[0] = Located[float64]{2, at}
		err := StartAllreduce(nodes[1].Group, theirs, theirs, Max, 0)
		got, err2 := AllreduceValue(n.ctx, n.Group, Located[float64]{1, -at}, Max)
		_, err3 := n.cq.Wait(n.ctx, n.event[:])
		if err := errors.Join(err, err2, err3); err != nil || got.At != at {
			t.Errorf("got %v, %v", got, err)
		}
	}))
}

func TestAllreduceValueFromManyGoroutines(t *testing.T) {
	must(t, overShm.open(t, 2), func(n *node) error {
		var wg sync.WaitGroup
		errs := make([]error, 8)
		for i := range errs {
			wg.Go(func() {
				for range 20 {
					own := (i + 1) << (8 * n.Rank())
					got, err := AllreduceValue(n.ctx, n.Group, own, Or)
					if errs[i] = errors.Join(errs[i], err); got&(255<<(8*n.Rank())) != own || got < 256 || got&255 == 0 {
						errs[i] = fmt.Errorf("gave %x, and got %x", own, got)
					}
				}
			})
		}
		wg.Wait()
		return errors.Join(errs...)
	})
}
