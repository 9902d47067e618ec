package comm

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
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
