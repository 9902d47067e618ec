// Heat simulates diffusion on a square plate. Each rank has a band of rows, and
// trades its edge rows with its neighbours at every step.
//
//	weft run -n 4 ./heat --size 512 --steps 200 --png heat.png
//
// Rank 0 prints checksum=HEX, over the bits of the final grid. It is the same
// for any number of ranks, provider and launcher.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"

	"github.com/weft-fabric/weft/comm"
)

// maxSize keeps the whole grid, which rank 0 gathers, within 2 GiB.
const maxSize = 16384

func main() {
	size := flag.Int("size", 512, "cells along each side of the plate")
	steps := flag.Int("steps", 200, "time steps")
	picture := flag.String("png", "", "draw the result in this `file`")
	flag.Parse()
	if *size < 1 || *size > maxSize || *steps < 0 || flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "heat: want --size from 1 to %d, --steps from 0, and no other arguments\n", maxSize)
		os.Exit(2)
	}
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		grid, err := simulate(ctx, world, *size, *steps)
		if err != nil || world.Rank() != 0 {
			return err
		}
		fmt.Printf("checksum=%s\n", checksum(grid))
		if *picture != "" {
			return draw(*picture, grid, *size)
		}
		return nil
	})
}

// simulate returns the final grid on rank 0.
func simulate(ctx context.Context, world *comm.Comm, size, steps int) ([]float64, error) {
	b := newBand(size, world.Rank(), world.Size())
	busy, err := world.Split(ctx, min(b.rows-1, 0), 0) // a rank with no rows joins none
	if busy == nil {
		return nil, err
	}
	line, err := comm.NewGrid(busy, comm.Axis{})
	if err != nil {
		return nil, err
	}
	above, below := line.Shift(0, 1) // NoRank at the plate's edges
	for range steps {
		if _, err := comm.Sendrecv(ctx, busy, b.row(b.rows-1), below, 0, b.row(-1), above, 0); err != nil {
			return nil, err
		}
		if _, err := comm.Sendrecv(ctx, busy, b.row(0), above, 0, b.row(b.rows), below, 0); err != nil {
			return nil, err
		}
		b.step()
	}

	var grid []float64
	var counts []int
	if busy.Rank() == 0 {
		grid = make([]float64, size*size)
		for rank := range busy.Size() {
			_, rows := share(size, rank, world.Size())
			counts = append(counts, rows*size)
		}
	}
	return grid, comm.Gatherv(ctx, busy, grid, b.cells[size:(b.rows+1)*size], counts, nil, 0)
}
