package coll_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	_ "github.com/weft-fabric/weft/prov/auto"
)

func must[T any](v T, err error) T { // any: whatever was opened
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// Three endpoints sum their ranks. Each would usually be in a process of its own.
func Example() {
	infos := must(fabric.Discover(fabric.Hints{Config: fabric.DomainConfig{Interface: "lo"}}))
	dom := must(infos[0].Open())
	defer func() { _ = dom.Close() }()
	cq, av := must(dom.OpenCQ(fabric.CQConfig{})), must(dom.OpenAddressVector())

	var endpoints []fabric.Endpoint
	var members []fabric.Peer
	for range 3 {
		ep := must(dom.OpenEndpoint(fabric.EndpointConfig{CQ: cq, Addresses: av}))
		endpoints, members = append(endpoints, ep), append(members, must(av.Insert(ep.Name())))
	}

	sums := make([]float64, 3)
	for rank, ep := range endpoints {
		g := must(coll.NewGroup(ep, coll.Config{Members: members, Rank: rank, Channel: 1}))
		if err := coll.StartAllreduce(g, sums[rank:rank+1], []float64{float64(rank)}, coll.Sum, 0); err != nil {
			log.Fatal(err)
		}
	}
	for range endpoints {
		var done [1]fabric.Completion
		if must(cq.Wait(context.Background(), done[:])); done[0].Err != nil {
			log.Fatal(done[0].Err)
		}
	}
	fmt.Println(sums)
	// Output: [3 3 3]
}

// onThree runs f on each member of a group of three, and prints the results by rank.
func onThree[T any](f func(ctx context.Context, g *coll.Group) (T, error)) { // any: whatever is printed
	infos := must(fabric.Discover(fabric.Hints{Config: fabric.DomainConfig{Interface: "lo"}}))
	dom := must(infos[0].Open())
	defer func() { _ = dom.Close() }()
	av := must(dom.OpenAddressVector())
	var endpoints []fabric.Endpoint
	var members []fabric.Peer
	for range 3 {
		ep := must(dom.OpenEndpoint(fabric.EndpointConfig{CQ: must(dom.OpenCQ(fabric.CQConfig{})), Addresses: av}))
		endpoints, members = append(endpoints, ep), append(members, must(av.Insert(ep.Name())))
	}
	var results [3]T
	var wg sync.WaitGroup
	for rank, ep := range endpoints {
		g := must(coll.NewGroup(ep, coll.Config{Members: members, Rank: rank, Channel: 1}))
		wg.Go(func() { results[rank] = must(f(context.Background(), g)) })
	}
	wg.Wait()
	fmt.Println(results)
}

// Each member learns the least load, and which rank has it.
func ExampleLocated() {
	loads := []float64{0.7, 0.2, 0.2}
	onThree(func(ctx context.Context, g *coll.Group) (coll.Located[float64], error) {
		return coll.AllreduceValue(ctx, g, coll.Located[float64]{Value: loads[g.Rank()], At: g.Rank()}, coll.Min)
	})
	// Output: [{0.2 1} {0.2 1} {0.2 1}]
}

func ExampleFunc() {
	type interval struct{ Lo, Hi int }
	hull := coll.Func(func(a, b interval) interval { return interval{min(a.Lo, b.Lo), max(a.Hi, b.Hi)} })
	onThree(func(ctx context.Context, g *coll.Group) (interval, error) {
		return coll.AllreduceValue(ctx, g, interval{10 * g.Rank(), 10*g.Rank() + 5}, hull)
	})
	// Output: [{0 25} {0 25} {0 25}]
}

// Each member learns where its records start in a file that all share.
func ExampleExscan() {
	records := []int{4, 2, 7}
	onThree(func(ctx context.Context, g *coll.Group) (int, error) {
		start := []int{0}
		err := coll.Exscan(ctx, g, start, []int{records[g.Rank()]}, coll.Sum)
		return start[0], err
	})
	// Output: [0 4 6]
}

// Each member sends its digit i times to rank i. An Alltoall tells the receivers what to expect.
func ExampleAlltoallv() {
	onThree(func(ctx context.Context, g *coll.Group) ([]int, error) {
		src, srcCounts, dstCounts := []int{g.Rank(), g.Rank(), g.Rank()}, []int{0, 1, 2}, make([]int, 3)
		if err := coll.Alltoall(ctx, g, dstCounts, srcCounts); err != nil {
			return nil, err
		}
		dst := make([]int, dstCounts[0]+dstCounts[1]+dstCounts[2])
		return dst, coll.Alltoallv(ctx, g, dst, src, dstCounts, nil, srcCounts, nil)
	})
	// Output: [[] [0 1 2] [0 0 1 1 2 2]]
}

func ExampleReduceScatter() {
	onThree(func(ctx context.Context, g *coll.Group) ([]int, error) {
		counts := []int{1, 0, 3}
		dst := make([]int, counts[g.Rank()])
		return dst, coll.ReduceScatter(ctx, g, dst, []int{1, 2, 3, 4}, counts, coll.Sum)
	})
	// Output: [[3] [] [6 9 12]]
}
