// Samplesort sorts structs that are spread over all ranks, so that each rank ends with one range of keys.
//
//	weft run -n 4 ./samplesort --count 1000000
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/weft-fabric/weft/comm"
)

// A star has no pointers, so it travels as it is.
type star struct {
	Distance float64
	ID       int
	Variable bool
}

// byDistance lets no two stars tie, so even equal distances spread over the ranks.
func byDistance(a, b star) int {
	return cmp.Or(cmp.Compare(a.Distance, b.Distance), cmp.Compare(a.ID, b.ID))
}

func main() {
	count := flag.Uint("count", 100_000, "stars on each rank")
	flag.Parse()
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		stars, err := sampleSort(ctx, world, randomStars(world.Rank(), int(*count)))
		if err != nil {
			return err
		}
		total, err := comm.AllreduceValue(ctx, world, len(stars), comm.Sum)
		most, err2 := comm.AllreduceValue(ctx, world, comm.Located[int]{Value: len(stars), At: world.Rank()}, comm.Max)
		if err = errors.Join(err, err2); err == nil && world.Rank() == 0 {
			fmt.Printf("sorted %d stars; rank %d has the most, %d\n", total, most.At, most.Value)
		}
		return err
	})
}

func randomStars(rank, count int) []star {
	random, stars := rand.New(rand.NewPCG(uint64(rank), 0)), make([]star, count)
	for i := range stars {
		stars[i] = star{Distance: random.ExpFloat64(), ID: rank*count + i, Variable: random.IntN(10) == 0}
	}
	return stars
}

// sampleSort returns the caller's part of the sorted whole.
func sampleSort(ctx context.Context, c *comm.Comm, stars []star) ([]star, error) {
	n := c.Size()
	slices.SortFunc(stars, byDistance)

	// Evenly spaced samples of all ranks show where to cut.
	samples, all := make([]star, n), make([]star, n*n)
	for i := 0; i < n && len(stars) > 0; i++ {
		samples[i] = stars[i*len(stars)/n]
	}
	if err := comm.Allgather(ctx, c, all, samples); err != nil {
		return nil, err
	}
	slices.SortFunc(all, byDistance)
	giving, getting := make([]int, n), make([]int, n)
	rest := stars
	for rank := range n - 1 {
		giving[rank], _ = slices.BinarySearchFunc(rest, all[(rank+1)*n], byDistance)
		rest = rest[giving[rank]:]
	}
	giving[n-1] = len(rest)

	if err := comm.Alltoall(ctx, c, getting, giving); err != nil {
		return nil, err
	}
	total := 0
	for _, count := range getting {
		total += count
	}
	own := make([]star, total)
	err := comm.Alltoallv(ctx, c, own, stars, getting, nil, giving, nil)
	slices.SortFunc(own, byDistance)
	return own, err
}
