package comm

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// alone returns a job of one, which sends to itself.
func alone(t *testing.T, cfg Config) (context.Context, *Comm) {
	ctx := patient(t)
	world, err := cfg.Join(ctx)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, world.Close()) })
	return ctx, world
}

func startReceives(c *Comm, n, from int) (requests []Request, err error) {
	requests = make([]Request, n)
	for tag := 0; tag < n && err == nil; tag++ {
		requests[tag], err = StartRecv[byte](c, nil, from, tag)
	}
	return requests, err
}

// Nested errors take quadratic time to print.
func TestWaitAllJoinsItsErrorsOnce(t *testing.T) {
	ctx, world := alone(t, Config{})
	requests, err := startReceives(world, 100, 0)
	require.NoError(t, err)
	canceled, cancel := context.WithCancel(ctx)
	cancel()
	var joined interface{ Unwrap() []error }
	require.ErrorAs(t, WaitAll(canceled, requests...), &joined)
	require.Len(t, joined.Unwrap(), len(requests))
}

func TestMessagesAllocateNothingAndCountNoError(t *testing.T) {
	ctx, world := alone(t, Config{CQ: fabric.CQConfig{ManualProgress: true}})
	var failure error
	var requests [10 * shelfSize]Request
	buf := []int{0}
	allocs := testing.AllocsPerRun(100, func() {
		var err error
		for i := range requests {
			requests[i], err = StartSend(world, buf, 0, i)
			failure = errors.Join(failure, err)
		}
		for i := range requests {
			_, err = Recv(ctx, world, buf[:1], -(i % 2), i)
			failure = errors.Join(failure, err)
		}
		failure = errors.Join(failure, WaitAll(ctx, requests[:]...))
	})
	require.NoError(t, failure)
	require.Zero(t, allocs)
	require.Zero(t, world.Stats().Errors)
}

type cancelCounter struct {
	fabric.Channel
	cancels int
}

func (c *cancelCounter) Cancel(context uint64) error {
	c.cancels++
	return c.Channel.Cancel(context)
}

func TestALossCostsNothingForTheRequestsOfOtherRanks(t *testing.T) {
	const size, many = 3, 2000
	errs := launch(t, Config{CQ: unlocked}, size, func(ctx context.Context, c *Comm) error {
		if c.Rank() > 0 {
			_, err := Recv[byte](ctx, c, nil, 0, 0)
			if c.Rank() == 1 {
				return expectError(err, ErrRevoked)
			}
			return err
		}
		counter := &cancelCounter{Channel: c.channel}
		c.channel = counter
		requests, err := startReceives(c, many, 1)
		err = errors.Join(err, Send[byte](ctx, c, nil, 2, 0))
		for err == nil && c.whyGone(c.partner(2)) == nil {
			err = errors.Join(c.job.ep.Progress(), ctx.Err())
		}
		err = errors.Join(err, expect("cancels for a loss", counter.cancels, 1),
			expect("requests to review", len(c.pool.handedOut(&c.partner(2).shelf)), 0))
		c.Revoke(nil)
		err = errors.Join(err, expect("cancels for a revocation", counter.cancels-1, len(c.partners)))
		return errors.Join(err, expectError(WaitAll(ctx, requests...), ErrRevoked))
	})
	require.NoError(t, errors.Join(errs...))
}

func TestAFloodOfRequestsIsGivenBack(t *testing.T) {
	const flood = 60000
	ctx, world := alone(t, Config{CQ: unlocked})
	before := testenv.LiveHeap()
	requests, err := startReceives(world, flood, 0)
	require.NoError(t, err)
	full := testenv.LiveHeap() - before
	for tag := range flood {
		require.NoError(t, Send[byte](ctx, world, nil, 0, tag))
	}
	require.NoError(t, WaitAll(ctx, requests...))
	require.Less(t, testenv.LiveHeap()-before, full/4)
}
