package coll

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
)

// input is what a rank gives. No two elements of a test are likely to be equal.
func input(rank, count int) []uint64 {
	s := make([]uint64, count)
	for i := range s {
		s[i] = word(rank, i)
	}
	return s
}

func word(rank, i int) uint64 { return (uint64(rank)<<32 + uint64(i) + 1) * 0x9e3779b97f4a7c15 }

// compose is associative and not commutative: an element is the map x -> hi*x+lo.
func compose(a, b uint64) uint64 {
	hiA, loA, hiB, loB := uint32(a>>32)|1, uint32(a), uint32(b>>32)|1, uint32(b)
	return uint64(hiA*hiB)<<32 | uint64(hiB*loA+loB)
}

// A triple is an element whose size is no power of two.
type triple struct{ a, b, c uint64 }

var (
	composing        = Func(compose)
	composingTriples = Func(func(x, y triple) triple { return triple{compose(x.a, y.a), compose(x.b, y.b), compose(x.c, y.c)} })
)

// A trial is one collective on one rank. It has the serial reference's answer.
// Its buffers are words, of which an element has one or three.
type trial struct {
	variant
	rank, size     int
	dst, src, want []uint64
	dstAt, srcAt   layout
	custom         Op
	pristine       []uint64 // src, if it must not change
}

type variant struct {
	kind        kind
	count, root int
	inPlace     bool
	triples     bool
	sums        bool // in place of compose
}

func newTrial(k kind, rank, size, count, root int) *trial {
	return variant{kind: k, count: count, root: root}.trial(rank, size)
}

func (v variant) trial(rank, size int) *trial {
	count, k := v.count, v.kind
	if v.triples {
		count *= 3
	}
	tr := &trial{variant: v, rank: rank, size: size, src: input(rank, count)}
	uneven := func(r int) int { return count * ((r + 2) % 5) }
	var inDst, inSrc int // in place, where the one lies in the other
	switch isRoot := rank == v.root; k {
	case broadcast:
		tr.want, v.inPlace = input(v.root, count), true
	case reduce, allreduce:
		if k == allreduce || isRoot {
			tr.want = v.serial(size, 0, count)
		}
	case scan:
		tr.want = v.serial(rank+1, 0, count)
	case exscan:
		if tr.want = v.serial(rank, 0, count); rank == 0 {
			tr.want = make([]uint64, count)
			v.inPlace = false
		}
	case reduceScatter:
		tr.src, tr.srcAt, inSrc = tr.layOut(false, func(r int) []uint64 { return make([]uint64, uneven(r)) })
		tr.src, tr.want = input(rank, len(tr.src)), v.serial(size, inSrc, uneven(rank))
		inSrc *= rank % 2
	case allgather, gather:
		for r := 0; r < size && (k == allgather || isRoot); r++ {
			tr.want = append(tr.want, input(r, count)...)
		}
		inDst = rank * count
	case allgatherv, gatherv:
		if tr.src = input(rank, uneven(rank)); k == allgatherv || isRoot {
			tr.want, tr.dstAt, inDst = tr.layOut(rank%2 == 1, func(r int) []uint64 { return input(r, uneven(r)) })
		}
	case scatter:
		tr.src, inSrc = nil, rank*count
		if tr.want = input(v.root, size*count)[inSrc:][:count]; isRoot {
			tr.src = input(v.root, size*count)
		}
	case scatterv:
		if tr.src, tr.want = nil, input(rank, uneven(rank)); isRoot {
			tr.src, tr.srcAt, inSrc = tr.layOut(rank%2 == 1, func(r int) []uint64 { return input(r, uneven(r)) })
		}
	case alltoall:
		tr.src = input(rank, size*count)
		for r := range size {
			tr.want = append(tr.want, input(r, (rank+1)*count)[rank*count:]...)
		}
	case alltoallv:
		between := func(from, to int) []uint64 { return input(from*size+to, uneven(from+2*to)) }
		tr.src, tr.srcAt, _ = tr.layOut(rank%3 == 1, func(r int) []uint64 { return between(rank, r) })
		tr.want, tr.dstAt, _ = tr.layOut(rank%2 == 1 && !v.inPlace, func(r int) []uint64 { return between(r, rank) })
	}
	tr.dst = make([]uint64, len(tr.want))
	switch {
	case !v.inPlace || len(tr.dst) == 0 || len(tr.src) == 0:
		tr.pristine = slices.Clone(tr.src)
	case len(tr.src) > len(tr.dst):
		tr.dst = tr.src[inSrc:][:len(tr.dst)]
	default:
		copy(tr.dst[inDst:], tr.src)
		tr.src = tr.dst[inDst:][:len(tr.src)]
	}
	if v.triples {
		for _, list := range [][]int{tr.dstAt.counts, tr.dstAt.offsets, tr.srcAt.counts, tr.srcAt.offsets} {
			for i := range list {
				list[i] /= 3
			}
		}
	}
	return tr
}

// serial reduces a range of the inputs of the first ranks.
func (v variant) serial(ranks, from, count int) []uint64 {
	result := make([]uint64, count)
	for i := range result {
		result[i] = word(0, from+i)
		for r := 1; r < ranks; r++ {
			if v.sums {
				result[i] += word(r, from+i)
			} else {
				result[i] = compose(result[i], word(r, from+i))
			}
		}
	}
	return result
}

// layOut puts a block for each rank end to end or, if scattered, in reverse and with gaps.
func (tr *trial) layOut(scattered bool, block func(rank int) []uint64) (buf []uint64, l layout, own int) {
	offsets := make([]int, tr.size)
	l.counts = make([]int, tr.size)
	for r := range tr.size {
		if scattered {
			r, l.offsets, buf = tr.size-1-r, offsets, append(buf, 0, 0, 0)
		}
		b := block(r)
		l.counts[r], offsets[r], buf = len(b), len(buf), append(buf, b...)
	}
	return buf, l, offsets[tr.rank]
}

func (tr *trial) op() Op {
	switch {
	case tr.custom.fn != nil:
		return tr.custom
	case tr.sums:
		return Sum
	case tr.triples:
		return composingTriples
	}
	return composing
}

func triples(words []uint64) []triple { return element.View[triple](element.Bytes(words)) }

func (tr *trial) run(n *node) error {
	if tr.triples {
		return runTrial(n.ctx, n.Group, tr, triples(tr.dst), triples(tr.src))
	}
	return runTrial(n.ctx, n.Group, tr, tr.dst, tr.src)
}

func (tr *trial) start(g *Group, context uint64) error {
	if tr.triples {
		return startTrial(g, tr, triples(tr.dst), triples(tr.src), context)
	}
	return startTrial(g, tr, tr.dst, tr.src, context)
}

func runTrial[T any](ctx context.Context, g *Group, tr *trial, dst, src []T) error {
	switch tr.kind {
	case broadcast:
		return Broadcast(ctx, g, dst, tr.root)
	case reduce:
		return Reduce(ctx, g, dst, src, tr.op(), tr.root)
	case allreduce:
		return Allreduce(ctx, g, dst, src, tr.op())
	case allgather:
		return Allgather(ctx, g, dst, src)
	case allgatherv:
		return Allgatherv(ctx, g, dst, src, tr.dstAt.counts, tr.dstAt.offsets)
	case gather:
		return Gather(ctx, g, dst, src, tr.root)
	case scatter:
		return Scatter(ctx, g, dst, src, tr.root)
	case alltoall:
		return Alltoall(ctx, g, dst, src)
	case gatherv:
		return Gatherv(ctx, g, dst, src, tr.dstAt.counts, tr.dstAt.offsets, tr.root)
	case scatterv:
		return Scatterv(ctx, g, dst, src, tr.srcAt.counts, tr.srcAt.offsets, tr.root)
	case alltoallv:
		return Alltoallv(ctx, g, dst, src, tr.dstAt.counts, tr.dstAt.offsets, tr.srcAt.counts, tr.srcAt.offsets)
	case reduceScatter:
		return ReduceScatter(ctx, g, dst, src, tr.srcAt.counts, tr.op())
	case scan:
		return Scan(ctx, g, dst, src, tr.op())
	case exscan:
		return Exscan(ctx, g, dst, src, tr.op())
	}
	return Barrier(ctx, g)
}

func startTrial[T any](g *Group, tr *trial, dst, src []T, context uint64) error {
	switch tr.kind {
	case broadcast:
		return StartBroadcast(g, dst, tr.root, context)
	case reduce:
		return StartReduce(g, dst, src, tr.op(), tr.root, context)
	case allreduce:
		return StartAllreduce(g, dst, src, tr.op(), context)
	case allgather:
		return StartAllgather(g, dst, src, context)
	case allgatherv:
		return StartAllgatherv(g, dst, src, tr.dstAt.counts, tr.dstAt.offsets, context)
	case gather:
		return StartGather(g, dst, src, tr.root, context)
	case scatter:
		return StartScatter(g, dst, src, tr.root, context)
	case alltoall:
		return StartAlltoall(g, dst, src, context)
	case gatherv:
		return StartGatherv(g, dst, src, tr.dstAt.counts, tr.dstAt.offsets, tr.root, context)
	case scatterv:
		return StartScatterv(g, dst, src, tr.srcAt.counts, tr.srcAt.offsets, tr.root, context)
	case alltoallv:
		return StartAlltoallv(g, dst, src, tr.dstAt.counts, tr.dstAt.offsets, tr.srcAt.counts, tr.srcAt.offsets, context)
	case reduceScatter:
		return StartReduceScatter(g, dst, src, tr.srcAt.counts, tr.op(), context)
	case scan:
		return StartScan(g, dst, src, tr.op(), context)
	case exscan:
		return StartExscan(g, dst, src, tr.op(), context)
	}
	return StartBarrier(g, context)
}

func (tr *trial) verify() error {
	for i, want := range tr.want {
		if tr.dst[i] != want {
			return fmt.Errorf("%v with root %d: element %d of %d is %x; want %x", tr.kind, tr.root, i, len(tr.want), tr.dst[i], want)
		}
	}
	if tr.pristine != nil && !slices.Equal(tr.src, tr.pristine) {
		return fmt.Errorf("%v changed src", tr.kind)
	}
	return nil
}

func (n *node) try(k kind, count, root int) error {
	tr := newTrial(k, n.Rank(), n.Size(), count, root)
	if err := tr.run(n); err != nil {
		return err
	}
	return tr.verify()
}

// largeCount picks a collective's algorithm for large buffers, and divides by
// no size of group.
func largeCount(k kind) int {
	bytes := map[kind]int{
		broadcast: splitBroadcastSize, reduce: splitReductionSize, allreduce: splitReductionSize,
		allgather: ringAllgatherBlock, allgatherv: ringAllgatherBlock,
		gather: directBlock, scatter: directBlock, alltoall: forwardedAlltoallBlock,
		gatherv: directBlock, scatterv: directBlock, alltoallv: 1 << 10, reduceScatter: splitReductionSize / 4, scan: directBlock, exscan: directBlock,
	}[k]
	return bytes/8 + 13
}

// variants has each collective with every root, in place and not. Types and operations take turns.
func variants(size int) (all []variant) {
	for k := barrier; k <= exscan; k++ {
		for i, count := range []int{0, 1, 13, largeCount(k)} {
			for root := 0; root == 0 || k.hasRoot() && root < size; root++ {
				for j, inPlace := range []bool{false, true} {
					if size > 4 && k.hasRoot() && ((root+i)%2 != j || (count > 13 || size > 9) && (root+i)%(size/3+1) > 0 && root > 1) {
						continue // larger groups: roots take turns
					}
					turn := (size + i + j + root) % 3
					v := variant{kind: k, count: count, root: root, inPlace: inPlace, triples: turn == 0, sums: turn == 1}
					if v.triples && count > 13 {
						v.count = count/3 + 1
					}
					all = append(all, v)
				}
			}
		}
	}
	return all
}

// everything runs all variants. Members take turns not to block.
func (n *node) everything() error {
	for i, v := range variants(n.Size()) {
		tr := v.trial(n.Rank(), n.Size())
		var err error
		if (i+n.Rank())%3 > 0 {
			err = tr.run(n)
		} else if err = tr.start(n.Group, 0); err == nil {
			_, err = n.cq.Wait(n.ctx, n.event[:])
			err = errors.Join(err, n.event[0].Err)
		}
		if err == nil {
			err = tr.verify()
		}
		if err != nil {
			return fmt.Errorf("%+v: %w", v, err)
		}
	}
	return nil
}

func TestAgreesWithSerialReference(t *testing.T) {
	for _, size := range []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 24} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			s := setup{provider: "auto", ep: fabric.EndpointConfig{Window: 32 << 10}}
			must(t, s.open(t, size), (*node).everything)
		})
	}
}

func TestEveryProviderAndSetting(t *testing.T) {
	for _, provider := range providers {
		for name, s := range map[string]setup{
			"default":  {provider: provider},
			"unlocked": {provider: provider, cq: unlocked},
			"smallest": {provider: provider, cq: fabric.CQConfig{Size: 1}, ep: smallest},
		} {
			t.Run(provider+"/"+name, func(t *testing.T) {
				must(t, s.open(t, 2), (*node).everything)
				must(t, s.open(t, 5), (*node).everything)
			})
		}
	}
}
