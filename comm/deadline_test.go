package comm

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// expires runs a call that cannot end before its deadline.
func expires(ctx context.Context, what string, call func(context.Context) error) error {
	const deadline, slack = 20 * time.Millisecond, 400 * time.Millisecond // for a busy machine
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	start := time.Now()
	err := expectError(call(ctx), context.DeadlineExceeded)
	if took := time.Since(start); took > deadline+slack || err != nil {
		return errors.Join(fmt.Errorf("%s took %v", what, took), err)
	}
	return nil
}

func TestDeadlinesHoldWhileAPeerIsPaused(t *testing.T) {
	for _, provider := range []string{"sockets", "shm", "released"} {
		paused, resumed := make(chan struct{}), make(chan struct{})
		errs := launch(t, Config{Provider: provider, CQ: unlocked}, 2, func(ctx context.Context, world *Comm) error {
			c, err := world.Split(ctx, 0, 0)
			if err != nil {
				return err
			}
			buf := make([]byte, large)
			if world.Rank() == 1 {
				close(paused)
				<-resumed
				status, err := Recv(ctx, world, buf, 0, AnyTag)
				return errors.Join(err, expect("the first tag", status.Tag, 1))
			}
			<-paused
			err = errors.Join(
				expires(ctx, "Send", func(ctx context.Context) error { return Send(ctx, world, buf, 1, 0) }),
				expires(ctx, "Recv", func(ctx context.Context) error {
					_, err := Recv[byte](ctx, world, nil, 1, 0)
					return err
				}),
				expires(ctx, "WaitAll", func(ctx context.Context) error {
					requests := make([]Request, 100)
					for i := range requests {
						requests[i], _ = StartSend(world, buf, 1, 0)
					}
					var joined interface{ Unwrap() []error }
					if err := WaitAll(ctx, requests...); !errors.As(err, &joined) {
						return err
					}
					return joined.Unwrap()[len(requests)-1]
				}),
				expires(ctx, "Allreduce", func(ctx context.Context) error { return Allreduce(ctx, c, buf, buf, Sum) }),
			)
			close(resumed)
			return errors.Join(err, Send(ctx, world, buf, 1, 1))
		})
		require.NoError(t, errors.Join(errs...), provider)
	}
}

// A slowRequest calls before ahead of each Wait, in which a cancel may take a while.
type slowRequest struct {
	fabric.Request
	before func()
}

func (r slowRequest) Wait(ctx context.Context) ([]fabric.Completion, error) {
	r.before()
	return r.Request.Wait(ctx)
}

func TestWaitAllCancelsAllBeforeItWaitsForAny(t *testing.T) {
	ctx, world := alone(t, Config{CQ: unlocked})
	requests, err := startReceives(world, 3, 0)
	require.NoError(t, err)
	lastEnded := false
	requests[0].t.request = slowRequest{requests[0].t.request, func() { lastEnded = requests[2].Done() }}
	require.NoError(t, expires(ctx, "WaitAll", func(ctx context.Context) error { return WaitAll(ctx, requests...) }))
	require.True(t, lastEnded)
}

// The paused rank has no link yet, so the news of the revocation cannot leave.
func TestARevocationDoesNotOutlastADeadline(t *testing.T) {
	resumed := make(chan struct{})
	errs := launch(t, Config{CQ: unlocked}, 2, func(ctx context.Context, c *Comm) error {
		if c.Rank() == 1 {
			<-resumed
			return expectError(Barrier(ctx, c), ErrRevoked)
		}
		defer close(resumed)
		r, err := StartBarrier(c)
		return errors.Join(err, expires(ctx, "Wait", func(ctx context.Context) error { return WaitAll(ctx, r) }))
	})
	require.NoError(t, errors.Join(errs...))
}
