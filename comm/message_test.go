package comm

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
)

type (
	particle struct {
		At    [3]float32
		Alive bool
	}
	cell struct {
		At    [3]float32
		Alive bool
	}
)

func particles(n int) []particle {
	s := make([]particle, n)
	for i := range s {
		s[i] = particle{[3]float32{float32(i), 1, 2}, i%2 == 0}
	}
	return s
}

func TestElementsAreCheckedByType(t *testing.T) {
	everywhere(t, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
		for _, n := range []int{3, 40_000} {
			if c.Rank() == 0 {
				k.ok(Send(ctx, c, particles(n), 1, 1), Send(ctx, c, particles(n), 1, 2), Send(ctx, c, particles(n), 1, 3))
				continue
			}
			got, other, short := make([]particle, n), make([]cell, n), make([]particle, 2)
			status, err := Recv(ctx, c, got, 0, 1)
			k.ok(err, expect("the status", status, Status{0, 1, n}), expect("equal", slices.Equal(got, particles(n)), true))
			_, err = Recv(ctx, c, other, AnyRank, AnyTag)
			k.fails(err, ErrMismatch, "from rank 0 with tag 2", "comm.particle", "comm.cell")
			k.equal("untouched", slices.Equal(other, make([]cell, n)), true)
			status, err = Recv(ctx, c, short, 0, 3)
			k.fails(err, fabric.ErrTruncated, "from rank 0 with tag 3", "the buffer holds 2")
			k.equal("the count", status.Count, n)
		}
		k.fails(Send(ctx, c, []string{"a"}, 0, 0), fabric.ErrInvalid, "string", "SendValue")
		_, err := StartRecv(c, make([]*int, 1), 0, 0)
		k.fails(err, fabric.ErrInvalid, "pointers")
		alive, err := AllreduceValue(ctx, c, c.Rank() == 1, Or)
		k.ok(err, expect("alive", alive, true))
		least, err := AllreduceValue(ctx, c, Located[float64]{Value: float64(-c.Rank()), At: c.Rank()}, Min)
		k.ok(err, expect("the least", least, Located[float64]{Value: -1, At: 1}))
	}))
}

func TestErrorsNameWorldRanksAndTags(t *testing.T) {
	require.NoError(t, errors.Join(launch(t, Config{}, 4, checking(func(ctx context.Context, world *Comm, k *checker) {
		c, err := world.Split(ctx, world.Rank()%2, -world.Rank())
		if k.ok(err); world.Rank() == 3 {
			_, err = Recv(brief(ctx), c, []int{0}, 1, 47)
			k.fails(err, context.DeadlineExceeded, "from world rank 1 with tag 47")
			_, err = Probe(brief(ctx), world, AnyRank, AnyTag)
			k.fails(err, context.DeadlineExceeded, "from any rank (ranks 0-2) with any tag")
			k.fails(Send(brief(ctx), world, make([]byte, 1<<20), 2, 48), context.DeadlineExceeded, "to rank 2 with tag 48")
			r := started(StartBarrier(c))
			k.fails(r.Await(brief(ctx)), context.DeadlineExceeded, "barrier", "world rank 1")
			k.fails(WaitAll(brief(ctx), r), context.DeadlineExceeded, "world rank 1")
		}
		k.ok(Barrier(ctx, world))
		if world.Rank() == 2 {
			_, err = Recv(ctx, c, []int{0}, 1, 49)
			k.fails(err, fabric.ErrPeerLost, "from world rank 0 (1 in its communicator) with tag 49")
		}
	}))...))
}

func TestNoRank(t *testing.T) {
	ctx, world := alone(t, Config{})
	buf := []int{7}
	require.NoError(t, Send(ctx, world, buf, NoRank, 1))
	for _, receive := range []func() (Status, error){
		func() (Status, error) { return Recv(ctx, world, buf, NoRank, 1) },
		func() (Status, error) { return started(StartRecv(world, buf, NoRank, 1)).Wait(ctx) },
		func() (Status, error) { return Sendrecv(ctx, world, buf, NoRank, 1, buf, NoRank, 1) },
		func() (Status, error) { return Probe(ctx, world, NoRank, 1) },
		func() (s Status, err error) { _, s, err = RecvNew[int](ctx, world, NoRank, 1); return },
		func() (s Status, err error) { _, s, err = RecvValue[string](ctx, world, NoRank, 1); return },
	} {
		status, err := receive()
		require.NoError(t, err)
		require.Equal(t, Status{Rank: NoRank, Tag: AnyTag}, status)
	}
	require.Equal(t, 7, buf[0])
}

func TestSendrecvRoundARing(t *testing.T) {
	everywhere(t, 3, checking(func(ctx context.Context, c *Comm, k *checker) {
		left, right := (c.Rank()+2)%3, (c.Rank()+1)%3
		for _, n := range []int{0, 1, 100_000} {
			buf := slices.Repeat([]int{c.Rank()}, n)
			status, err := Sendrecv(ctx, c, buf, right, 1, buf, left, 1)
			k.ok(err, expect("the status", status, Status{left, 1, n}), expect("replaced", slices.Equal(buf, slices.Repeat([]int{left}, n)), true))
		}
		_, err := Sendrecv(ctx, c, []int{1}, right, 1, []int{0}, 9, 1)
		k.fails(err, fabric.ErrInvalid, "rank 9")
		k.ok(Barrier(ctx, c))
		_, found, err := TryProbe(c, AnyRank, AnyTag)
		k.ok(err, expect("sent by the call that was refused", found, false))
	}))
}

func TestProbeAndRecvNew(t *testing.T) {
	everywhere(t, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
		for tag, n := range []int{0, 5, 50_000} {
			if c.Rank() == 0 {
				_, err := Recv[byte](ctx, c, nil, 1, tag) // so that the other is likely to be waiting
				k.ok(err, Send(ctx, c, particles(n), 1, tag))
				continue
			}
			k.ok(Send[byte](ctx, c, nil, 0, tag))
			status, err := Probe(ctx, c, AnyRank, AnyTag)
			k.ok(err, expect("probed", status, Status{0, tag, n}))
			status, found, err := TryProbe(c, 0, tag)
			k.ok(err, expect("found", found, true), expect("tried", status, Status{0, tag, n}))
			got, status, err := RecvNew[particle](ctx, c, AnyRank, tag)
			k.ok(err, expect("received", status, Status{0, tag, n}), expect("equal", slices.Equal(got, particles(n)), true))
		}
		if c.Rank() == 0 {
			k.ok(Send(ctx, c, []int{1}, 1, 8), Send(ctx, c, []int{1, 2, 3}, 1, 9))
			return
		}
		_, _, err := RecvNew[float64](ctx, c, 0, 8)
		k.fails(err, ErrMismatch)
		c.job.allocationLimit = 16
		_, _, err = RecvNew[int](ctx, c, 0, 9)
		k.fails(err, fabric.ErrTruncated, "AllocationLimit is 16")
		_, err = Probe(ctx, c, 0, AnyTag)
		k.fails(err, fabric.ErrPeerLost, "rank 0")
	}))
}

func TestRecvNewPassesOverAMessageThatIsCancelled(t *testing.T) {
	claimed, canceled := make(chan struct{}), make(chan struct{})
	require.NoError(t, errors.Join(launch(t, Config{Provider: "sockets", CQ: unlocked}, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
		if k.ok(Barrier(ctx, c)); c.Rank() == 0 {
			r := started(StartSend(c, make([]int, 8<<20), 1, 0)) // more than sockets hold
			k.ok(Send[byte](ctx, c, nil, 1, 1))
			<-claimed
			_, err := r.Wait(brief(ctx))
			k.fails(err, context.DeadlineExceeded)
			close(canceled)
			k.ok(Send(ctx, c, []int{7}, 1, 0), Barrier(ctx, c))
			return
		}
		_, err := Recv[byte](ctx, c, nil, 0, 1)
		c.channel = pausing{c.channel, sync.OnceFunc(func() { close(claimed); <-canceled })}
		got, _, recvErr := RecvNew[int](ctx, c, 0, 0)
		k.ok(err, recvErr, expect("the message", got, []int{7}), Barrier(ctx, c))
	}))...))
}

// A pausing channel calls a function after each receive that it posts.
type pausing struct {
	fabric.Channel
	pause func()
}

func (p pausing) Recv(buf []byte, op fabric.RecvOp) error {
	defer p.pause()
	return p.Channel.Recv(buf, op)
}

func TestRecvNewFromManyGoroutines(t *testing.T) {
	const takers, each = 4, 25
	for _, cfg := range []Config{{}, {Provider: "sockets"}, {Provider: "released"}} {
		require.NoError(t, errors.Join(launch(t, cfg, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
			var want, got [takers * each]int
			for i := range want {
				if want[i] = 1 + i%3*i*500; c.Rank() == 0 {
					k.ok(Send(ctx, c, make([]int, want[i]), 1, i))
				}
			}
			if c.Rank() == 0 {
				return
			}
			var wg sync.WaitGroup
			for range takers {
				wg.Go(func() {
					for range each {
						buf, status, _ := RecvNew[int](ctx, c, AnyRank, AnyTag)
						got[status.Tag] += len(buf)
					}
				})
			}
			wg.Wait()
			k.equal("the lengths", got, want)
		}))...))
	}
}

func TestProbeOfARankThatWentBeforeFirstContact(t *testing.T) {
	gone := make(chan struct{})
	require.NoError(t, errors.Join(launch(t, Config{}, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
		if c.Rank() == 1 {
			k.ok(c.Close())
			close(gone)
			return
		}
		<-gone
		for c.partner(AnyRank).gone.Load() == nil && ctx.Err() == nil {
			_, _, err := TryProbe(c, AnyRank, 0)
			_, _, other := TryProbe(c, 1, 0)
			k.ok(err, other)
		}
		_, _, err := TryProbe(c, AnyRank, 0)
		k.ok(err)
	}))...))
	for _, try := range []bool{false, true} {
		gone := make(chan struct{})
		errs := launch(t, Config{}, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
			if c.Rank() == 1 {
				k.ok(c.job.domain.Close()) // as if it had died
				close(gone)
				_ = c.job.launcher.Close()
				return
			}
			var err error
			for <-gone; try && err == nil && ctx.Err() == nil; {
				_, _, err = TryProbe(c, 1, 0)
			}
			if !try {
				_, err = Probe(ctx, c, 1, 0)
			}
			k.fails(err, fabric.ErrPeerLost, "rank 1")
		}))
		require.NoError(t, errs[0])
	}
}

type tree struct {
	Name     string
	Born     time.Time
	Children map[string]*tree
	cache    []int
}

func TestValues(t *testing.T) {
	born := time.Unix(1e9, 0).UTC()
	everywhere(t, 3, checking(func(ctx context.Context, c *Comm, k *checker) {
		var given *tree
		if c.Rank() == 1 {
			given = &tree{Name: "a", Children: map[string]*tree{"b": {Born: born}}}
			k.ok(SendValue(ctx, c, map[int]string{1: "x"}, 0, 1), SendValue[*tree](ctx, c, nil, 0, 2), SendValue(ctx, c, "text", 0, 3))
			k.fails(SendValue(ctx, c, []any{tree{cache: []int{1}}}, 0, 4), fabric.ErrInvalid, "cache of comm.tree")
			loop, list := &tree{Children: map[string]*tree{}}, []any{nil}
			loop.Children["self"], list[0] = loop, list
			k.fails(SendValue(ctx, c, loop, 0, 4), fabric.ErrInvalid, "cycle through a *comm.tree")
			k.fails(SendValue(ctx, c, list, 0, 4), fabric.ErrInvalid, "cycle")
			k.ok(SendValue(ctx, c, []*tree{given, given}, NoRank, 4))
		}
		if c.Rank() == 0 {
			m, _, err := RecvValue[map[int]string](ctx, c, 1, 1)
			k.ok(err, expect("the map", maps.Equal(m, map[int]string{1: "x"}), true))
			none, _, err := RecvValue[*tree](ctx, c, 1, 2)
			k.ok(err, expect("nil", none == nil, true))
			_, _, err = RecvValue[[]byte](ctx, c, 1, 3)
			k.fails(err, ErrMismatch, "an encoded string")
		}
		got, err := BroadcastValue(ctx, c, given, 1)
		k.ok(err, expect("the tree", got.Name+got.Children["b"].Born.String(), "a"+born.String()))
		k.ok(Barrier(ctx, c))
		_, err = BroadcastValue(ctx, c, func() {}, 1)
		k.fails(err, ErrRevoked)
	}))
}

func TestStridesPickWhatLoopsWould(t *testing.T) {
	ctx, world := alone(t, Config{})
	rapid.Check(t, func(t *rapid.T) {
		strides := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Stride {
			return Stride{rapid.IntRange(0, 4).Draw(t, "count"), rapid.IntRange(0, 12).Draw(t, "step")}
		}), 1, 3).Draw(t, "strides")
		places := []int{0}
		for _, s := range strides {
			var next []int
			for _, at := range places {
				for i := range s.Count {
					next = append(next, at+i*s.Step)
				}
			}
			places = next
		}
		grid := particles(rapid.IntRange(0, 70).Draw(t, "length"))
		err := SendStrided(ctx, world, grid, 0, 0, strides...)
		if len(places) > len(grid) || len(places) > 0 && slices.Max(places) >= len(grid) {
			require.ErrorIs(t, err, fabric.ErrInvalid)
			return
		}
		require.NoError(t, err)
		got, _, err := RecvNew[particle](ctx, world, 0, 0)
		require.NoError(t, err)
		require.Len(t, got, len(places))

		filled, want := make([]particle, len(grid)), make([]particle, len(grid))
		some := rapid.IntRange(0, len(got)).Draw(t, "sent")
		for i, at := range places[:some] {
			require.Equal(t, grid[at], got[i])
			want[at] = grid[at]
		}
		r := started(StartRecvStrided(world, filled, 0, 0, strides...))
		require.NoError(t, WaitAll(ctx, started(StartSend(world, got[:some], 0, 0)), r))
		require.Equal(t, want, filled)
	})
}

func TestNewCallsAllocateNothing(t *testing.T) {
	ctx, world := alone(t, Config{CQ: fabric.CQConfig{ManualProgress: true}})
	grid, requests, counts := particles(64), make([]Request, 2), []int{64}
	w, err := NewWindow(ctx, world, make([]int, 4))
	require.NoError(t, err)
	line, err := NewGrid(world, Axis{Periodic: true})
	require.NoError(t, err)
	one := []int{1}
	for name, call := range map[string]func() error{
		"sendrecv": func() error {
			from, to := line.Shift(0, 1)
			_, err := Sendrecv(ctx, world, grid, to, 0, grid, from, 0)
			return err
		},
		"strided": func() error {
			r := started(StartRecvStrided(world, grid[1:], 0, 0, Stride{8, 8}))
			return errors.Join(SendStrided(ctx, world, grid, 0, 0, Stride{8, 8}), WaitAll(ctx, r))
		},
		"wait for any": func() error {
			requests[0], requests[1] = started(StartRecv(world, one, 0, 0)), started(StartSend(world, counts, 0, 0))
			_, _, first := WaitAny(ctx, requests)
			_, _, second := WaitAny(ctx, requests)
			return errors.Join(first, second)
		},
		"value":   func() error { _, err := AllreduceValue(ctx, world, 1.5, Sum); return err },
		"gatherv": func() error { return WaitAll(ctx, started(StartGatherv(world, grid, grid, counts, nil, 0))) },
		"window":  func() error { return errors.Join(w.Put(ctx, one, 0, 1), w.Accumulate(ctx, nil, one, Sum, 0, 1)) },
	} {
		var failure error
		require.Zero(t, testing.AllocsPerRun(50, func() { failure = errors.Join(failure, call()) }), name)
		require.NoError(t, failure, name)
	}
}
