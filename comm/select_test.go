package comm

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestWaitAny(t *testing.T) {
	everywhere(t, 2, checking(func(ctx context.Context, world *Comm, k *checker) {
		other, err := world.Dup(ctx)
		k.ok(err)
		buf := []int{0, 0}
		if world.Rank() == 0 {
			next := func() {
				_, err := Recv[byte](ctx, world, nil, 1, 9)
				k.ok(err)
			}
			next()
			k.ok(Send(ctx, other, []int{5}, 1, 2))
			next()
			k.ok(Barrier(ctx, world))
			next()
			k.ok(Send(ctx, world, []int{4}, 1, 1))
			return
		}
		requests := []Request{started(StartRecv(world, buf[:1], 0, 1)), {}, started(StartRecv(other, buf[1:], 0, 2)), started(StartBarrier(world))}
		i, _, err := WaitAny(brief(ctx), requests)
		k.fails(err, context.DeadlineExceeded, "recv from rank 0 with tag 1", "with tag 2", "barrier")
		k.equal("the index", i, -1)
		k.fails(requests[0].Await(brief(ctx)), context.DeadlineExceeded, "recv from rank 0 with tag 1")
		for _, want := range []int{2, 3, 0} {
			sends := []Request{started(StartSend[byte](world, nil, 0, 9))}
			i, _, err = WaitAny(ctx, sends)
			k.ok(err, expect("the index of a send", i, 0))
			i, _, err = WaitAny(ctx, requests)
			k.ok(err, expect("the index", i, want))
		}
		i, _, err = WaitAny(ctx, requests)
		k.ok(err, expect("the index with none left", i, -1), expect("the messages", buf, []int{4, 5}))
	}))
}

func TestRequestsInASelect(t *testing.T) {
	for _, cfg := range []Config{{}, {Provider: "released"}, {CQ: fabric.CQConfig{ManualProgress: true}}} {
		require.NoError(t, errors.Join(launch(t, cfg, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
			ready := func(r Request) error {
				select {
				case <-r.Ready():
					return WaitAll(ctx, r)
				case <-ctx.Done():
					return ctx.Err()
				}
			}
			for round := range 50 {
				in := make([]int, 1+round%2*50_000)
				out := append([]int{round}, in[1:]...)
				recv := started(StartRecv(c, in, 1-c.Rank(), 0))
				k.ok(ready(started(StartSend(c, out, 1-c.Rank(), 0))), ready(recv), ready(started(StartBarrier(c))))
				k.equal("the message", in[0], round)
			}
			never := started(StartRecv[byte](c, nil, c.Rank(), 1))
			select {
			case <-never.Ready():
				k.ok(errors.New("a receive was ready with no message"))
			case <-brief(ctx).Done():
			}
			k.ok(Barrier(ctx, c), c.Close())
			k.fails(ready(never), fabric.ErrClosed)
		}))...))
	}
}

// Each request is watched in all three ways, one after another, before its communicator ends.
func TestWatchedRequestsEndWithTheirCommunicator(t *testing.T) {
	for _, cfg := range []Config{{}, {Provider: "released"}, {CQ: fabric.CQConfig{ManualProgress: true}}} {
		require.NoError(t, errors.Join(launch(t, cfg, 1, checking(func(ctx context.Context, world *Comm, k *checker) {
			for _, want := range []error{ErrRevoked, fabric.ErrClosed} {
				c, err := world.Dup(ctx)
				requests := []Request{started(StartRecv[byte](c, nil, 0, 1))}
				_, _, timeout := WaitAny(brief(ctx), requests)
				ready := requests[0].Ready()
				k.ok(err, expectError(timeout, context.DeadlineExceeded), expectError(requests[0].Await(brief(ctx)), context.DeadlineExceeded))
				ended := make(chan error)
				go func() {
					_, _, err := WaitAny(ctx, requests)
					ended <- err
				}()
				if errors.Is(want, ErrRevoked) {
					c.Revoke(nil)
				} else {
					k.ok(c.Close())
				}
				select {
				case <-ready:
				case <-ctx.Done():
				}
				k.fails(<-ended, want)
			}
		}))...))
	}
}

func TestAwaitKeepsNoOtherGoroutineWaiting(t *testing.T) {
	ctx, world := alone(t, Config{ReportAfter: time.Hour}) // whose observer shows the calls in progress
	r := started(StartRecv[byte](world, nil, 0, 1))
	awaited := make(chan error)
	go func() { awaited <- r.Await(ctx) }()
	for !world.job.observer.overdue(time.Millisecond) {
		runtime.Gosched()
	}
	ready := r.Ready()
	require.ErrorIs(t, r.Await(brief(ctx)), context.DeadlineExceeded)
	require.NoError(t, Send[byte](ctx, world, nil, 0, 1))
	<-ready
	require.NoError(t, errors.Join(<-awaited, WaitAll(ctx, r)))
}
