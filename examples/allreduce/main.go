// Allreduce sums a number from every process of a job.
//
//	weft run -n 4 ./allreduce
package main

import (
	"context"
	"fmt"

	"github.com/weft-fabric/weft/comm"
)

func main() {
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		sum, err := comm.AllreduceValue(ctx, world, world.Rank()+1, comm.Sum)
		if err != nil {
			return err
		}
		fmt.Printf("rank %d of %d: sum=%d\n", world.Rank(), world.Size(), sum)
		return nil
	})
}
