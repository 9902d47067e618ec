package comm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/weft-fabric/weft/comm"
)

// Under "weft run -n 4", every rank prints 10. With no launcher there is one.
func Example() {
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		sum, err := comm.AllreduceValue(ctx, world, world.Rank()+1, comm.Sum)
		fmt.Println(sum)
		return err
	})
	// Output: 1
}

func ExampleSendStrided() {
	err := comm.RunLocal(context.Background(), 2, func(ctx context.Context, world *comm.Comm) error {
		if world.Rank() == 0 {
			const width, height = 3, 2
			grid := []int{11, 12, 13, 21, 22, 23}
			return comm.SendStrided(ctx, world, grid[1:], 1, 0, comm.Stride{Count: height, Step: width})
		}
		column, _, err := comm.RecvNew[int](ctx, world, 0, 0)
		fmt.Println(column)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: [12 22]
}

// Four ranks take tickets from a counter on rank 0.
func ExampleWindow() {
	err := comm.RunLocal(context.Background(), 4, func(ctx context.Context, world *comm.Comm) error {
		counter, ticket := []int{0}, []int{0}
		w, err := comm.NewWindow(ctx, world, counter)
		if err != nil {
			return err
		}
		if err := w.Accumulate(ctx, ticket, []int{1}, comm.Sum, 0, 0); err != nil {
			return err
		}
		if err = w.Close(ctx); world.Rank() == 0 {
			fmt.Println(counter[0], "tickets")
		}
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: 4 tickets
}
