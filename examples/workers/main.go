// Workers counts primes with a manager that deals out ranges, and survives the death of workers.
//
//	weft run --keep-going -n 4 ./workers --below 5000000 --kill 2
//
// With --kill, that rank kills itself in its second task. The ranks that are left shrink the
// communicator, and the manager deals out again whatever has no result yet.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/big"
	"os"
	"syscall"

	"github.com/weft-fabric/weft/comm"
)

// The tags of the messages. A worker sends a result, and gets its next task in return.
const (
	firstTag = iota // it has no result yet
	resultTag
	taskTag
	stopTag
)

const taskSize = 10_000

type task struct{ From, To int }

type result struct {
	Task   task
	Primes int
}

func main() {
	below := flag.Int("below", 1_000_000, "count the primes below this `number`")
	victim := flag.Int("kill", -1, "the `rank` of a worker that is to die")
	flag.Parse()
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		m, tasks := manager{below: *below, counts: map[task]int{}}, 0
		solve := func(t task) result {
			if tasks++; tasks == 2 && world.Rank() == *victim {
				_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
			}
			return count(t)
		}
		err := untilItWorks(ctx, world, func(c *comm.Comm) error {
			if c.Rank() == 0 { // if the manager dies, the next rank starts afresh
				return m.manage(ctx, c)
			}
			return work(ctx, c, solve)
		})
		if err == nil && m.finished {
			fmt.Printf("%d primes below %d\n", m.sum(), *below)
		}
		return err
	})
}

// untilItWorks calls f again, with the ranks that are left, whenever one is lost.
func untilItWorks(ctx context.Context, c *comm.Comm, f func(*comm.Comm) error) error {
	for {
		err := f(c)
		if !errors.Is(err, comm.ErrRevoked) {
			return err
		}
		if c, err = c.Shrink(ctx); err != nil {
			return err
		}
		if c.Rank() == 0 {
			fmt.Fprintf(os.Stderr, "workers: going on with %d ranks\n", c.Size())
		}
	}
}

type manager struct {
	below    int
	counts   map[task]int // the results so far
	finished bool
}

func (m *manager) manage(ctx context.Context, c *comm.Comm) error {
	var todo []task
	for from := 0; from < m.below; from += taskSize {
		t := task{from, min(from+taskSize, m.below)}
		if _, done := m.counts[t]; !done {
			todo = append(todo, t)
		}
	}
	results := make([]result, 1)
	for workers := c.Size() - 1; workers > 0; {
		status, err := comm.Recv(ctx, c, results, comm.AnyRank, comm.AnyTag)
		if err != nil {
			return err
		}
		if status.Tag == resultTag {
			m.counts[results[0].Task] = results[0].Primes
		}
		if len(todo) == 0 {
			workers--
			err = comm.Send[task](ctx, c, nil, status.Rank, stopTag)
		} else {
			err = comm.Send(ctx, c, todo[:1], status.Rank, taskTag)
			todo = todo[1:]
		}
		if err != nil {
			return err
		}
	}
	for _, t := range todo { // no worker is left
		m.counts[t] = count(t).Primes
	}
	m.finished = true
	return nil
}

func (m *manager) sum() (primes int) {
	for _, n := range m.counts {
		primes += n
	}
	return primes
}

func work(ctx context.Context, c *comm.Comm, solve func(task) result) error {
	results, tasks := make([]result, 1), make([]task, 1)
	for tag := firstTag; ; tag = resultTag {
		status, err := comm.Sendrecv(ctx, c, results, 0, tag, tasks, 0, comm.AnyTag)
		if err != nil || status.Tag == stopTag {
			return err
		}
		results[0] = solve(tasks[0])
	}
}

func count(t task) result {
	r := result{Task: t}
	for n := t.From; n < t.To; n++ {
		if big.NewInt(int64(n)).ProbablyPrime(0) { // which is exact below 2⁶⁴
			r.Primes++
		}
	}
	return r
}
