package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/weft-fabric/weft/comm"
)

// counts reach each algorithm that a collective chooses by size.
var counts = []int{0, 1, 100, 3000, 40_000, 300_001}

func checkComm(j *job) {
	checks := []struct {
		name string
		run  func(j *job, count int)
	}{
		{"ring", ring}, {"funnel", funnel}, {"broadcast", broadcast}, {"reduce", reduce}, {"allreduce", allreduce},
		{"gather", gather}, {"scatter", scatter}, {"allgather", allgather}, {"allgatherv", allgatherv}, {"alltoall", alltoall},
	}
	for _, c := range checks {
		for _, count := range counts {
			j.run(fmt.Sprintf("%s of %d", c.name, count), func() { c.run(j, count) })
		}
	}
	j.run("collectives in flight together", func() { overlap(j) })
	j.run("a message of another type", func() { wrongType(j) })
	j.run("split", func() { allreduce(j.split(j.rank/2), 100) })
	j.run("ranks that close early", func() { closeEarly(j) })
	j.run("ranks that disagree", func() { disagree(j.split(0)) })
	for rank := range j.size {
		j.run("revoke", func() { revoke(j.split(0), rank) })
	}
}

// split returns a communicator whose ranks are in the reverse order. It is closed with the world.
func (j *job) split(color int) *job {
	c := value(j.world.Split(j.ctx, color, -j.rank))
	j.meet()
	return &job{ctx: j.ctx, world: c, rank: c.Rank(), size: c.Size()}
}

// numbers returns first, first+step, first+2*step and so on.
func numbers(first, step, count int) []int64 {
	list := make([]int64, count)
	for i := range list {
		list[i] = int64(first + i*step)
	}
	return list
}

func areNumbers(list []int64, first, step int) {
	for i, v := range list {
		equal("an element", v, int64(first+i*step))
	}
}

func ring(j *job, count int) {
	left, right, in := (j.rank+j.size-1)%j.size, (j.rank+1)%j.size, make([]int64, count)
	send := value(comm.StartSend(j.world, numbers(j.rank, 1, count), right, comm.MaxTag))
	status := value(comm.Recv(j.ctx, j.world, in, left, comm.MaxTag))
	must(comm.WaitAll(j.ctx, send))
	equal("the status", status, comm.Status{Rank: left, Tag: comm.MaxTag, Count: count})
	areNumbers(in, left, 1)
}

func funnel(j *job, count int) {
	if j.rank != 0 {
		must(comm.Send(j.ctx, j.world, numbers(j.rank, 1, count), 0, 100+j.rank))
		return
	}
	in := make([]int64, count)
	for range j.size - 1 {
		status := value(comm.Recv(j.ctx, j.world, in, comm.AnyRank, comm.AnyTag))
		equal("the tag", status.Tag, 100+status.Rank)
		areNumbers(in, status.Rank, 1)
	}
}

func broadcast(j *job, count int) {
	for root := range j.size {
		buf := numbers(j.rank, 1, count)
		must(comm.Broadcast(j.ctx, j.world, buf, root))
		areNumbers(buf, root, 1)
	}
}

func (j *job) sumOfRanks() int { return j.size * (j.size - 1) / 2 }

func reduce(j *job, count int) {
	for root := range j.size {
		sum := make([]int64, count)
		must(comm.Reduce(j.ctx, j.world, sum, numbers(j.rank, 1, count), comm.Sum, root))
		if j.rank == root {
			areNumbers(sum, j.sumOfRanks(), j.size)
		}
	}
}

func allreduce(j *job, count int) {
	sum := make([]int64, count)
	must(comm.Allreduce(j.ctx, j.world, sum, numbers(j.rank, 1, count), comm.Sum))
	areNumbers(sum, j.sumOfRanks(), j.size)
}

func gather(j *job, count int) {
	for root := range j.size {
		all := make([]int64, j.size*count)
		must(comm.Gather(j.ctx, j.world, all, numbers(j.rank*count, 1, count), root))
		if j.rank == root {
			areNumbers(all, 0, 1)
		}
	}
}

func scatter(j *job, count int) {
	for root := range j.size {
		part := make([]int64, count)
		must(comm.Scatter(j.ctx, j.world, part, numbers(j.rank, 1, j.size*count), root))
		areNumbers(part, root+j.rank*count, 1)
	}
}

func allgather(j *job, count int) {
	all := make([]int64, j.size*count)
	must(comm.Allgather(j.ctx, j.world, all, numbers(j.rank*count, 1, count)))
	areNumbers(all, 0, 1)
}

func allgatherv(j *job, count int) {
	var lengths, offsets []int
	total := 0
	for rank := range j.size {
		lengths, offsets = append(lengths, count+rank), append(offsets, total)
		total += count + rank
	}
	all := make([]int64, total)
	must(comm.Allgatherv(j.ctx, j.world, all, numbers(offsets[j.rank], 1, lengths[j.rank]), lengths, offsets))
	areNumbers(all, 0, 1)
}

func alltoall(j *job, count int) {
	in := make([]int64, j.size*count)
	must(comm.Alltoall(j.ctx, j.world, in, numbers(j.rank, j.size, j.size*count)))
	for rank := range j.size {
		areNumbers(in[rank*count:][:count], rank+j.rank*count*j.size, j.size)
	}
}

func overlap(j *job) {
	const count = 3000
	sum, copied := make([]int64, count), numbers(j.rank, 1, count)
	must(comm.WaitAll(j.ctx,
		value(comm.StartAllreduce(j.world, sum, numbers(j.rank, 1, count), comm.Sum)),
		value(comm.StartBarrier(j.world)),
		value(comm.StartBroadcast(j.world, copied, 1))))
	areNumbers(sum, j.sumOfRanks(), j.size)
	areNumbers(copied, 1, 1)
}

func wrongType(j *job) {
	send := value(comm.StartSend(j.world, []float64{1}, (j.rank+1)%j.size, 1))
	_, err := comm.Recv(j.ctx, j.world, []int64{0}, comm.AnyRank, 1)
	fails(err, comm.ErrMismatch)
	must(comm.WaitAll(j.ctx, send))
}

// closeEarly has each rank in turn close a communicator that the others go on using,
// and then uses its channels again. No build may take a farewell for a failure.
func closeEarly(j *job) {
	for leaver := range j.size {
		c := value(j.world.Split(j.ctx, 0, 0))
		must(comm.Barrier(j.ctx, c))
		if j.rank == leaver {
			must(c.Close())
		}
		j.meet()
		if j.rank != leaver {
			send := value(comm.StartSend(c, []int64{1}, j.rank, 0))
			value(comm.Recv(j.ctx, c, []int64{0}, comm.AnyRank, 0))
			must(comm.WaitAll(j.ctx, send))
		}
		must(c.Close())
	}
}

// disagree has rank 0 give another count. Each rank sees that, or hears of it.
func disagree(j *job) {
	buf := make([]int64, 1+min(j.rank, 1))
	if err := comm.Allreduce(j.ctx, j.world, buf, buf, comm.Sum); !errors.Is(err, comm.ErrRevoked) {
		fails(err, comm.ErrMismatch)
	}
}

func revoke(j *job, by int) {
	const cause = "the cause, in words"
	if j.rank == by {
		j.world.Revoke(errors.New(cause))
	}
	_, err := comm.Recv(j.ctx, j.world, []int64{0}, comm.AnyRank, comm.AnyTag)
	fails(err, comm.ErrRevoked)
	equal("whether the error has the cause", strings.Contains(err.Error(), cause), true)
}
