// Join measures how long a job takes to start.
//
//	weft run -n 1024 ./join
//
// Rank 0 prints the time from the first rank's start to the last one's return from Join, and the
// processor time that all ranks had used by then.
package main

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/comm"
)

type cost struct {
	Began, Joined int64 // by the host's clock
	Used          time.Duration
}

func main() {
	began := time.Now()
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		var usage syscall.Rusage
		if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
			return err
		}
		own := cost{began.UnixNano(), time.Now().UnixNano(), time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
		all, err := comm.AllreduceValue(ctx, world, own, comm.Func(func(a, b cost) cost {
			return cost{min(a.Began, b.Began), max(a.Joined, b.Joined), a.Used + b.Used}
		}))
		if err == nil && world.Rank() == 0 {
			fmt.Printf("%d ranks: %.2f s, and %.2f s of processor time\n", world.Size(), time.Duration(all.Joined-all.Began).Seconds(), all.Used.Seconds())
		}
		return err
	})
}
