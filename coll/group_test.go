package coll

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestManyInFlightOnSeveralGroups(t *testing.T) {
	for name, s := range map[string]setup{
		"default":  {provider: "sockets"},
		"smallest": {provider: "shm", ep: smallest},
		"released": {provider: "released", ep: smallest},
		"full CQ":  {provider: "shm", cq: fabric.CQConfig{Size: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			must(t, s.open(t, 5), func(n *node) error {
				cfg := n.config
				cfg.Channel, cfg.Rank, cfg.Members = 1+Channels, n.Size()-1-n.Rank(), slices.Clone(cfg.Members)
				slices.Reverse(cfg.Members)
				reversed, err := NewGroup(n.ep, cfg)
				if err != nil {
					return err
				}
				// Members need not agree on the order of the groups.
				groups := []*Group{n.Group, reversed}
				if n.Rank()%2 == 1 {
					slices.Reverse(groups)
				}
				return n.inFlight(groups)
			})
		})
	}
}

func (n *node) inFlight(groups []*Group) error {
	trials := map[uint64]*trial{}
	for _, g := range groups {
		for k := barrier; k <= exscan; k++ {
			for _, count := range []int{3, largeCount(k)} {
				tr, context := newTrial(k, g.Rank(), g.Size(), count, 2), uint64(len(trials))
				trials[context] = tr
				if err := tr.start(g, context); err != nil {
					return err
				}
			}
		}
	}
	events, err := n.await(len(trials))
	for _, e := range events {
		tr := trials[e.Context]
		if tr == nil || e.Op != fabric.OpCollective {
			return fmt.Errorf("unexpected completion %+v", e)
		}
		delete(trials, e.Context)
		err = errors.Join(err, e.Err, tr.verify())
	}
	return err
}

func TestABlockingCollectiveWaitsItsTurn(t *testing.T) {
	must(t, overShm.open(t, 3), func(n *node) error {
		buf := []int{n.Rank() + 1}
		err := errors.Join(StartAllreduce(n.Group, buf, buf, Sum, 0), Allreduce(n.ctx, n.Group, buf, buf, Prod))
		if buf[0] != 6*6*6 {
			return fmt.Errorf("got %d; want the product of the sums (%w)", buf[0], err)
		}
		return err
	})
}

func TestCallersMessagesAreApart(t *testing.T) {
	must(t, overShm.open(t, 3), func(n *node) error {
		got := make([]byte, 64)
		err := errors.Join(
			n.ep.Recv(got, fabric.RecvOp{Ignore: math.MaxUint64}),
			n.try(allreduce, 1, 0),
			n.ep.Send([]byte("mine"), fabric.SendOp{To: n.config.Members[(n.Rank()+1)%3], Tag: n.tag(2, 0), Flags: fabric.Inject}),
			n.try(allgather, 1, 0),
		)
		events, waitErr := n.await(1)
		if waitErr == nil && string(got[:events[0].Len]) != "mine" {
			return fmt.Errorf("the wildcard receive got %q", got[:events[0].Len])
		}
		return errors.Join(err, waitErr)
	})
}

func TestFloatsHaveTheSameBitsEverywhere(t *testing.T) {
	const size, count = 7, splitReductionSize/8 + 5
	nodes := overShm.open(t, size)
	var first []float64
	for run := range 3 {
		var results [size][]float64
		must(t, nodes, func(n *node) error {
			random := rand.New(rand.NewPCG(1, uint64(n.Rank())))
			src := make([]float64, count)
			for i := range src {
				src[i] = math.Ldexp(random.NormFloat64(), random.IntN(40))
			}
			large, small, rooted := make([]float64, count), make([]float64, 100), make([]float64, count)
			results[n.Rank()] = large
			err := errors.Join(
				Allreduce(n.ctx, n.Group, large, src, Sum),
				Allreduce(n.ctx, n.Group, small, src[:100], Sum),
				Reduce(n.ctx, n.Group, rooted, src, Sum, run),
			)
			if !slices.Equal(small, large[:100]) || n.Rank() == run && !slices.Equal(rooted, large) {
				return errors.New("the bits depend on the algorithm")
			}
			return err
		})
		if first == nil {
			first = results[0]
		}
		for rank, got := range results {
			require.True(t, slices.Equal(first, got), "run %d, rank %d", run, rank)
		}
	}
}

func checkOp[T comparable](t *testing.T, nodes []*node, op Op, want T, inputs ...T) {
	t.Helper()
	must(t, nodes, func(n *node) error {
		buf := slices.Repeat(inputs[n.Rank():][:1], 300)
		err := Allreduce(n.ctx, n.Group, buf, buf, op)
		if i := slices.IndexFunc(buf, func(v T) bool { return v != want }); i >= 0 {
			return fmt.Errorf("%v of %T: element %d is %v; want %v (%w)", op, want, i, buf[i], want, err)
		}
		return err
	})
}

func checkReal[T ~float32 | ~float64 | integer](t *testing.T, nodes []*node) {
	t.Helper()
	checkOp[T](t, nodes, Sum, 16, 6, 3, 7)
	checkOp[T](t, nodes, Prod, 126, 6, 3, 7)
	checkOp[T](t, nodes, Min, 3, 6, 3, 7)
	checkOp[T](t, nodes, Max, 7, 6, 3, 7)
}

type integer interface {
	int | int8 | int16 | int32 | int64 | uint | uint8 | uint16 | uint32 | uint64 | uintptr
}

func checkInteger[T integer](t *testing.T, nodes []*node) {
	t.Helper()
	checkReal[T](t, nodes)
	checkOp[T](t, nodes, And, 2, 6, 3, 14)
	checkOp[T](t, nodes, Or, 15, 6, 3, 14)
	checkOp[T](t, nodes, Xor, 11, 6, 3, 14)
	checkOp(t, nodes, Min, min(^T(0), 1), 1, ^T(0), 1) // signed or not
}

func TestEveryTypeAndOperation(t *testing.T) {
	type kelvin float64
	nodes := overShm.open(t, 3)
	for _, check := range []func(*testing.T, []*node){
		checkInteger[int], checkInteger[int8], checkInteger[int16], checkInteger[int32], checkInteger[int64],
		checkInteger[uint], checkInteger[uint8], checkInteger[uint16], checkInteger[uint32], checkInteger[uint64],
		checkInteger[uintptr], checkReal[float32], checkReal[float64], checkReal[kelvin],
	} {
		check(t, nodes)
	}
	checkOp[complex64](t, nodes, Sum, 3+3i, 1i, 1+2i, 2)
	checkOp[complex64](t, nodes, Prod, -4+2i, 1i, 1+2i, 2)
	checkOp[complex128](t, nodes, Sum, 3+3i, 1i, 1+2i, 2)
	checkOp[complex128](t, nodes, Prod, -4+2i, 1i, 1+2i, 2)
	checkOp[kelvin](t, nodes, Func(func(_, b kelvin) kelvin { return b }), 7, 6, 3, 7)
}

func TestBarrier(t *testing.T) {
	const size, rounds = 5, 200
	for _, c := range []struct {
		name, provider string
		oneRefuses     bool
		offloaded      bool
	}{
		{"sockets", "sockets", false, false},
		{"shm", "shm", false, true},
		{"auto", "auto", false, true},
		{"one member refuses", "shm", true, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			nodes := setup{provider: c.provider}.open(t, size)
			nodes[3].config.NoOffload = c.oneRefuses
			regroup(t, nodes)
			var entered atomic.Int64
			var sends [size]uint64
			must(t, nodes, func(n *node) error {
				for round := range int64(rounds) {
					if round == 1 {
						sends[n.Rank()] = n.ep.Stats().Sends
					}
					entered.Add(1)
					if err := Barrier(n.ctx, n.Group); err != nil {
						return err
					}
					if entered.Load() < (round+1)*size {
						return fmt.Errorf("left round %d before all had entered", round)
					}
				}
				return nil
			})
			for rank, n := range nodes {
				require.Equal(t, c.offloaded, n.BarrierOffloaded())
				require.Equal(t, c.offloaded, n.ep.Stats().Sends == sends[rank], "only a software barrier sends messages")
			}
		})
	}
}

func TestTicketsOutgrowTheTag(t *testing.T) {
	nodes := overShm.open(t, 3)
	for _, n := range nodes {
		n.mu.lock()
		n.started, n.ended = math.MaxUint16-5, math.MaxUint16-5
		n.mu.unlock()
	}
	must(t, nodes, (*node).everything)
}

func TestNoAllocations(t *testing.T) {
	for name, call := range hotCalls {
		t.Run(name, func(t *testing.T) {
			const runs = 200
			nodes := setup{provider: "shm", cq: unlocked}.open(t, 2)
			// One goroutine drives both members, so that neither ever sleeps.
			starts := []func() error{call.starter(nodes[0]), call.starter(nodes[1])}
			var event [1]fabric.Completion
			var failure error
			allocs := testing.AllocsPerRun(runs, func() {
				failure = errors.Join(failure, starts[0](), starts[1]())
				for ended := 0; ended < 2 && failure == nil; failure = errors.Join(failure, nodes[0].ctx.Err()) {
					for _, n := range nodes {
						got, err := n.cq.Read(event[:])
						ended, failure = ended+got, errors.Join(failure, err, event[0].Err)
					}
				}
			})
			require.NoError(t, failure)
			require.Zero(t, allocs)
		})
	}
	t.Run("blocking", func(t *testing.T) {
		n, buf := overShm.open(t, 1)[0], make([]float64, 2)
		require.Zero(t, testing.AllocsPerRun(100, func() { _ = Allreduce(n.ctx, n.Group, buf[:1], buf[1:], Sum) }))
		require.NoError(t, n.Err())
	})
}

type hotCall struct {
	gathers bool
	count   int
}

var hotCalls = map[string]hotCall{
	"allreduce/8":   {false, 1},
	"allreduce/1M":  {false, 1 << 17},
	"allgather/64K": {true, 1 << 13},
}

func (c hotCall) starter(n *node) func() error {
	dst, src := make([]float64, 2*c.count), make([]float64, c.count)
	if c.gathers {
		return func() error { return StartAllgather(n.Group, dst, src, 0) }
	}
	return func() error { return StartAllreduce(n.Group, dst[:c.count], src, Sum, 0) }
}

func BenchmarkTwoRanks(b *testing.B) {
	for name, c := range hotCalls {
		b.Run(name, func(b *testing.B) {
			nodes := setup{provider: "shm", cq: unlocked}.open(b, 2)
			b.ReportAllocs()
			b.ResetTimer()
			must(b, nodes, func(n *node) (err error) {
				dst, src := make([]float64, 2*c.count), slices.Repeat([]float64{float64(n.Rank() + 1)}, c.count)
				for i := 0; i < b.N && err == nil; i++ {
					if c.gathers {
						err = Allgather(n.ctx, n.Group, dst, src)
					} else {
						err = Allreduce(n.ctx, n.Group, dst[:c.count], src, Sum)
					}
				}
				if err == nil && dst[c.count-1]+dst[2*c.count-1] != 3 {
					return errors.New("wrong result")
				}
				return err
			})
		})
	}
}
