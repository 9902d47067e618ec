package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestMessagesKeepTheirOrder(t *testing.T) {
	const messages = 40
	length := func(i int) int { return []int{0, 1, 100, 20000}[i%4] }
	everywhere(t, 3, func(ctx context.Context, c *Comm) (errs error) {
		left, right := (c.Rank()+2)%3, (c.Rank()+1)%3
		var sends, recvs [messages]Request
		var bufs [messages][]int32
		for i := range messages {
			var sendErr, recvErr error
			bufs[i] = make([]int32, 20000)
			sends[i], sendErr = StartSend(c, slices.Repeat([]int32{int32(i)}, length(i)), right, MaxTag-i)
			recvs[i], recvErr = StartRecv(c, bufs[i], []int{left, AnyRank}[i%2], []int{MaxTag - i, AnyTag, AnyTag}[i%3])
			errs = errors.Join(errs, sendErr, recvErr)
		}
		errs = errors.Join(errs, Barrier(ctx, c)) // its messages match no wildcard
		for i, r := range recvs {
			status, err := r.Wait(ctx)
			errs = errors.Join(errs, err, expect("status", status, Status{left, MaxTag - i, length(i)}),
				expect("payload is right", slices.Equal(bufs[i][:length(i)], slices.Repeat([]int32{int32(i)}, length(i))), true))
		}
		return errors.Join(errs, WaitAll(ctx, sends[:]...))
	})
}

func TestBadMessagesHarmNoOthers(t *testing.T) {
	canceled, cancel := context.WithCancel(context.Background())
	cancel()
	everywhere(t, 2, func(ctx context.Context, c *Comm) error {
		buf := []int16{1, 2, 3}
		recv := func(ctx context.Context, from, tag int) error {
			_, err := Recv(ctx, c, buf, from, tag)
			return err
		}
		errs := errors.Join(
			expectError(Send(ctx, c, buf, 2, 0), fabric.ErrInvalid),
			expectError(Send(ctx, c, buf, AnyRank, 0), fabric.ErrInvalid),
			expectError(Send(ctx, c, buf, 0, AnyTag), fabric.ErrInvalid),
			expectError(recv(ctx, -2, 0), fabric.ErrInvalid),
			expectError(recv(ctx, 0, -2), fabric.ErrInvalid),
			expectError(recv(ctx, 0, MaxTag+1), fabric.ErrInvalid),
			expectError(recv(canceled, 0, 0), context.Canceled),
			Barrier(ctx, c),
		)
		if c.Rank() == 0 {
			return errors.Join(errs, Send(ctx, c, []int16{4, 5, 6, 7}, 1, 0), Send(ctx, c, []float32{1}, 1, 0), Send(ctx, c, buf, 1, 0))
		}
		status, err := Recv(ctx, c, buf, 0, 0)
		errs = errors.Join(errs, expectError(err, fabric.ErrTruncated), expect("count", status.Count, 4), expect("buf", buf, []int16{4, 5, 6}))
		errs = errors.Join(errs, expectError(recv(ctx, 0, 0), ErrMismatch))
		r, err := StartRecv(c, buf, 0, 0)
		return errors.Join(errs, err, WaitAll(ctx, r), expect("buf", buf, []int16{1, 2, 3}), expectError(WaitAll(ctx, r), fabric.ErrInvalid))
	})
}

func TestCollectivesInBothForms(t *testing.T) {
	everywhere(t, 3, func(ctx context.Context, c *Comm) (errs error) {
		me := c.Rank()
		own, row, counts := []int{me + 1}, []int{10 * me, 10*me + 1, 10*me + 2}, []int{0, 1, 2}
		want := [][]int{{2}, {0}, {6}, {1, 2, 3}, {10, 20, 21}, {0, 0, 0}, {20 + me}, {me, 10 + me, 20 + me}}
		if me == 2 {
			want[1], want[5] = []int{3}, []int{1, 2, 3}
		}
		fresh := func() [][]int {
			return [][]int{{me + 1}, {0}, {0}, {0, 0, 0}, {0, 0, 0}, {0, 0, 0}, {0}, {0, 0, 0}}
		}
		got := fresh()
		errs = errors.Join(
			Barrier(ctx, c), Broadcast(ctx, c, got[0], 1), Reduce(ctx, c, got[1], own, Max, 2), Allreduce(ctx, c, got[2], own, Sum),
			Allgather(ctx, c, got[3], own), Allgatherv(ctx, c, got[4], row[:me], counts, nil),
			Gather(ctx, c, got[5], own, 2), Scatter(ctx, c, got[6], row, 2), Alltoall(ctx, c, got[7], row),
		)
		errs = errors.Join(errs, expect("blocking", got, want))

		var requests []Request
		add := func(r Request, err error) { requests, errs = append(requests, r), errors.Join(errs, err) }
		got = fresh()
		add(StartBarrier(c))
		add(StartBroadcast(c, got[0], 1))
		add(StartReduce(c, got[1], own, Max, 2))
		add(StartAllreduce(c, got[2], own, Func(func(a, b int) int { return a + b })))
		add(StartAllgather(c, got[3], own))
		add(StartAllgatherv(c, got[4], row[:me], counts, nil))
		add(StartGather(c, got[5], own, 2))
		add(StartScatter(c, got[6], row, 2))
		add(StartAlltoall(c, got[7], row))
		slices.Reverse(requests)
		errs = errors.Join(errs, WaitAll(ctx, requests...))
		return errors.Join(errs, expect("non-blocking", got, want), expect("offloaded", c.BarrierOffloaded(), c.Provider() != "sockets"))
	})
}

func TestSplit(t *testing.T) {
	everywhere(t, 7, func(ctx context.Context, world *Comm) error {
		color := []int{0, 1, 0, -1, 0, 1, 5}[world.Rank()]
		sub, err := world.Split(ctx, color, -(world.Rank() / 3))
		if err != nil {
			return err
		}
		if color < 0 {
			return errors.Join(expect("communicator", sub == nil, true), sub.Close(), Barrier(ctx, world))
		}
		want := map[int][]int{0: {4, 0, 2}, 1: {5, 1}, 5: {6}}[color]
		got := make([]int, sub.Size())
		err = errors.Join(Allgather(ctx, sub, got, []int{world.Rank()}), Barrier(ctx, world))
		return errors.Join(err, expect("members", got, want), expect("rank", sub.Rank(), slices.Index(want, world.Rank())))
	})
}

func TestSlotsAreUsedAgainWithoutOldMessages(t *testing.T) {
	errs := launch(t, Config{}, 2, func(ctx context.Context, world *Comm) error {
		for round := range slotCount + 10 {
			sub, err := world.Split(ctx, 0, 0)
			if err != nil {
				return err
			}
			got := []int{-1}
			if sub.Rank() == 0 {
				// The second is never received, and often comes after the Close.
				err = errors.Join(Send(ctx, sub, []int{round}, 1, 0), Send(ctx, sub, got, 1, 0))
			} else if _, err = Recv(ctx, sub, got, 0, AnyTag); err == nil {
				err = expect("message", got[0], round)
			}
			if err := errors.Join(err, sub.Close()); err != nil {
				return err
			}
		}
		return Barrier(ctx, world)
	})
	require.NoError(t, errors.Join(errs...))
}

func TestTooManyCommunicators(t *testing.T) {
	errs := launch(t, Config{}, 1, func(ctx context.Context, world *Comm) error {
		for open := 1; ; open++ {
			if _, err := world.Split(ctx, 0, 0); err != nil {
				return errors.Join(expectError(err, fabric.ErrBusy), expect("open", open, slotCount), Barrier(ctx, world))
			}
		}
	})
	require.NoError(t, errs[0])
}

func TestSplitsFromManyGoroutines(t *testing.T) {
	errs := launch(t, Config{}, 3, func(ctx context.Context, world *Comm) error {
		var errs [4]error
		var wg sync.WaitGroup
		for i := range errs {
			c, err := world.Split(ctx, 0, 0)
			wg.Go(func() {
				for n := 0; n < 10 && err == nil; n++ {
					sum := []int{i}
					if c, err = c.Split(ctx, 0, -c.Rank()); err == nil {
						err = Allreduce(ctx, c, sum, sum, Sum)
						err = errors.Join(err, expect("sum", sum[0], 3*i))
					}
				}
				errs[i] = err
			})
		}
		wg.Wait()
		return errors.Join(errs[:]...)
	})
	require.NoError(t, errors.Join(errs...))
}

func TestRevocationEndsReceivesOfItsCommunicatorOnly(t *testing.T) {
	everywhere(t, 3, func(ctx context.Context, world *Comm) error {
		sub, err := world.Split(ctx, 0, 0)
		if err != nil {
			return err
		}
		if sub.Rank() == 0 {
			err = Broadcast[byte](ctx, sub, nil, 3)
		} else {
			_, err = Recv[byte](ctx, sub, nil, []int{0, 2, AnyRank}[sub.Rank()], 0)
		}
		return errors.Join(expectError(err, ErrRevoked), expectError(err, fabric.ErrInvalid), Barrier(ctx, world))
	})
}

func TestAnyRankOutlastsTheSenders(t *testing.T) {
	everywhere(t, 4, func(ctx context.Context, c *Comm) error {
		if c.Rank() == 3 {
			return nil // it leaves without a word
		} else if c.Rank() > 0 {
			return Send(ctx, c, []int{c.Rank()}, 0, 0)
		}
		sum, got := 0, []int{0}
		for {
			if _, err := Recv(ctx, c, got, AnyRank, 0); err != nil {
				return errors.Join(expectError(err, fabric.ErrPeerLost), expect("the sum before "+err.Error(), sum, 3))
			}
			sum += got[0]
		}
	})
}

func TestCloseEndsRequests(t *testing.T) {
	everywhere(t, 2, func(ctx context.Context, world *Comm) error {
		sub, err := world.Split(ctx, 0, 0)
		if err != nil || world.Rank() == 1 {
			return errors.Join(err, Barrier(ctx, world))
		}
		first, err1 := StartRecv[byte](sub, nil, 1, 0)
		second, err2 := StartRecv[byte](sub, nil, 1, 0)
		send, err3 := StartSend(sub, make([]byte, 1<<20), 1, 0)
		barrier, err4 := StartBarrier(sub)
		err = errors.Join(err1, err2, err3, err4, expectError(sub.Close(), fabric.ErrUndelivered))
		for _, r := range []Request{first, second, send, barrier} {
			err = errors.Join(err, expect("done", r.Done(), true), expectError(WaitAll(ctx, r), fabric.ErrClosed))
		}
		return errors.Join(err, Barrier(ctx, world))
	})
}

func TestCancelledReceivesTakeNothing(t *testing.T) {
	canceled, cancel := context.WithCancel(context.Background())
	cancel()
	everywhere(t, 2, func(ctx context.Context, c *Comm) error {
		other, bufs := 1-c.Rank(), [][]int{{0}, {0}, {0}}
		first, err1 := StartRecv(c, bufs[0], other, 0)
		second, err2 := StartRecv(c, bufs[1], other, 0) // with the smallest queues, it is not yet posted
		third, err3 := StartRecv(c, bufs[2], other, 0)
		err := errors.Join(err1, err2, err3,
			expectError(WaitAll(canceled, second), context.Canceled), expectError(WaitAll(canceled, first), context.Canceled),
			Barrier(ctx, c))
		info, infoErr := c.PeerInfo(other)
		err = errors.Join(err, Send(ctx, c, []int{7}, other, 0), WaitAll(ctx, third))
		_, rankErr := c.PeerInfo(2)
		return errors.Join(err, infoErr, expectError(rankErr, fabric.ErrInvalid), expect("buffers", bufs, [][]int{{0}, {0}, {7}}),
			expect("over shared memory", info.Path == "shm", c.Provider() != "sockets"), expect("links", c.Stats().LinksMade > 0, true))
	})
}

func TestWaysToRevoke(t *testing.T) {
	canceled, cancel := context.WithCancel(context.Background())
	cancel()
	for cause, revoke := range map[error]func(*Comm) error{
		context.Canceled: func(c *Comm) error {
			r, err := StartBarrier(c)
			return errors.Join(err, WaitAll(canceled, r))
		},
		fabric.ErrInvalid: func(c *Comm) error {
			_, err := StartAllreduce(c, []int{0}, nil, Sum)
			return err
		},
		ErrMismatch: func(c *Comm) error {
			c.Revoke(ErrMismatch)
			return Barrier(context.Background(), c)
		},
	} {
		everywhere(t, 3, func(ctx context.Context, world *Comm) error {
			sub, err := world.Split(ctx, 0, 0)
			if err != nil {
				return err
			}
			if sub.Rank() == 0 {
				err = revoke(sub)
			} else {
				_, err = Recv[byte](ctx, sub, nil, 0, 0)
			}
			return errors.Join(expectError(err, ErrRevoked), expectError(err, cause), Barrier(ctx, world))
		})
	}
}

// Rank 0 waits only for rank 1, and rank 1 for rank 0, so only the request that
// nobody waits for can end the job.
func TestALostRankRevokesThroughARequestThatIsNotWaitedFor(t *testing.T) {
	for name, start := range map[string]func(*Comm) (Request, error){
		"receive": func(c *Comm) (Request, error) { return StartRecv[byte](c, nil, 2, 0) },
		"send":    func(c *Comm) (Request, error) { return StartSend(c, make([]byte, 1<<20), 2, 0) },
	} {
		for _, afterLoss := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/after the loss ", afterLoss), func(t *testing.T) {
				everywhere(t, 3, func(ctx context.Context, world *Comm) error {
					c, err := world.Split(ctx, 0, 0)
					if err != nil || c.Rank() == 2 {
						_, leaveErr := Recv[byte](ctx, world, nil, 0, 0)
						return errors.Join(err, leaveErr)
					}
					var r Request
					if c.Rank() == 0 {
						if !afterLoss {
							r, err = start(c)
						}
						err = errors.Join(err, Send[byte](ctx, world, nil, 2, 0))
						for afterLoss && err == nil && c.whyGone(c.partner(2)) == nil {
							err = errors.Join(c.job.ep.Progress(), ctx.Err())
						}
						if afterLoss && err == nil {
							r, err = start(c)
						}
					}
					_, recvErr := Recv[byte](ctx, c, nil, 1-c.Rank(), 0)
					if c.Rank() == 0 {
						err = errors.Join(err, expectError(WaitAll(ctx, r), fabric.ErrPeerLost))
					}
					return errors.Join(err, expectError(recvErr, ErrRevoked), expectError(recvErr, fabric.ErrPeerLost))
				})
			})
		}
	}
}

func TestCloseEndsTheWaitsOfOtherGoroutines(t *testing.T) {
	for _, provider := range []string{"shm", "released"} {
		ctx := patient(t)
		world, err := Config{Provider: provider}.Join(ctx)
		require.NoError(t, err)
		var errs [8]error
		var ready, ended sync.WaitGroup
		for i := range errs {
			ready.Add(1)
			ended.Go(func() {
				for n := 0; errs[i] == nil; n++ {
					r, err := StartRecv[byte](world, nil, 0, i)
					if n < 50 {
						err = errors.Join(err, Send[byte](ctx, world, nil, 0, i))
					} else {
						ready.Done()
					}
					errs[i] = errors.Join(err, WaitAll(ctx, r))
				}
			})
		}
		ready.Wait()
		require.NoError(t, world.Close())
		ended.Wait()
		for _, err := range errs {
			require.ErrorIs(t, err, fabric.ErrClosed)
		}
	}
}

func TestNoSendFollowsARevocation(t *testing.T) {
	ctx := patient(t)
	for name, revoke := range map[string]func(*Comm){
		"Revoke":           func(c *Comm) { c.Revoke(nil) },
		"a wrong argument": func(c *Comm) { _ = Broadcast[byte](ctx, c, nil, 1) },
		"a wrong start":    func(c *Comm) { _, _ = StartBroadcast[byte](c, nil, 1) },
	} {
		world, err := Config{CQ: unlocked}.Join(ctx)
		require.NoError(t, err)
		revoke(world)
		err = Send(ctx, world, []int{1}, 0, 0)
		require.NoError(t, world.Close())
		require.ErrorIs(t, err, ErrRevoked, name)
	}
}

func TestNoReceiveWaitsAfterARevocation(t *testing.T) {
	ctx, world := alone(t, Config{CQ: unlocked})
	world.Revoke(nil)
	_, err := Recv[byte](ctx, world, nil, 0, 0)
	require.ErrorIs(t, err, ErrRevoked)
	r, err := StartRecv[byte](world, nil, AnyRank, 0)
	require.NoError(t, err)
	require.ErrorIs(t, WaitAll(ctx, r), ErrRevoked)
	require.NoError(t, ctx.Err())
}

func TestRequestsDoNotAllocate(t *testing.T) {
	ctx := patient(t)
	world, err := Config{CQ: unlocked}.Join(ctx)
	require.NoError(t, err)
	in, out := []float64{0}, []float64{1}
	allocs := testing.AllocsPerRun(100, func() {
		recv, err1 := StartRecv(world, in, 0, 0)
		sum, err2 := StartAllreduce(world, out, out, Sum)
		err = errors.Join(err, err1, err2, WaitAll(ctx, sum), Send(ctx, world, out, 0, 0), WaitAll(ctx, recv))
	})
	require.NoError(t, errors.Join(err, world.Close()))
	require.Zero(t, allocs)
}

// A rank that closes with its link just full has finished, and not died.
func TestAnyRankOutlastsAFullLink(t *testing.T) {
	const depth = 8 // also the frames that a ring of shared memory holds
	cfg := Config{CQ: unlocked, Endpoint: fabric.EndpointConfig{Depth: depth}}
	for count := range depth + 1 {
		heard, closed := make(chan struct{}), make(chan struct{})
		errs := launch(t, cfg, 2, func(ctx context.Context, c *Comm) error {
			sub, err := c.Split(ctx, 0, 0) // it has credit of its own
			if err != nil {
				return err
			}
			if c.Rank() == 1 {
				defer close(closed)
				err = errors.Join(Send[byte](ctx, c, nil, 0, 0), Barrier(ctx, c))
				<-heard
				for i := range count {
					err = errors.Join(err, Send[byte](ctx, []*Comm{c, sub}[i%2], nil, 0, 0))
				}
				return errors.Join(err, c.Close())
			}
			_, err = Recv[byte](ctx, c, nil, 1, 0)
			err = errors.Join(err, Barrier(ctx, c))
			close(heard)
			select {
			case <-closed:
			case <-time.After(50 * time.Millisecond): // it waits for room
			}
			for err == nil {
				_, err = Recv[byte](ctx, c, nil, AnyRank, 0)
			}
			return expect(err.Error(), strings.Contains(err.Error(), "every other rank has gone"), true)
		})
		require.NoError(t, errors.Join(errs...), "%d messages", count)
	}
}
